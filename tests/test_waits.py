"""What would slow a GPU down: waits for the host, uploads, and small batches. The pretend GPU counts them."""

import shutil
from collections import Counter

import pytest
import torch
from pretend import pretend
from toys import digits_cnn

import rsbench
from rsbench.attacks.oracle import ModelOracle
from rsbench.attacks.registry import ATTACKS
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits

STEPPED = [name for name in ATTACKS if name not in ("fgsm", "greedy")]  # one asks once, and one takes texts


class Steps:
    """What happened between each query of an attack and the next. The start of a run counts as a step too."""

    def __init__(self, gpu, monkeypatch):
        self.gpu, self.events, self.passes, self._before = gpu, [], Counter(), None
        query = ModelOracle.query

        def counted(oracle, x, rows, loss=None, *rest, **keywords):
            now = Counter(gpu.events)
            if self._before and self._before[0] is oracle.generator:
                self.events.append(now - self._before[1])
            self._before = oracle.generator, now
            self.passes[len(x) >= 128] += len(x) * (2 if loss else 1)
            return query(oracle, x, rows, loss, *rest, **keywords)

        monkeypatch.setattr(ModelOracle, "query", counted)

    def check(self):
        """On average, and in three steps of four. The others begin or end a run."""
        uploads = torch.tensor([sum(n for (kind, _), n in one.items() if kind == "upload") for one in self.events])
        waits = torch.tensor([one.total() for one in self.events]) - uploads
        where = sum(self.events, Counter()).most_common(12), len(waits), waits.float().mean(), uploads.float().mean()
        assert waits.float().quantile(0.75) <= 2 and waits.float().mean() <= 2, where
        assert uploads.float().quantile(0.75) == 0 and uploads.float().mean() < 0.15, where


@pytest.fixture(scope="module")
def five_hundred():
    data = load_digits()
    parts = data.test, data.train[: 500 - len(data.test)]
    return torch.cat([as_pixels(part.images()) for part in parts]), torch.cat([part.labels for part in parts])


@pytest.mark.parametrize("attack", STEPPED)
def test_an_attack_waits_at_most_twice_in_a_step_and_uploads_nothing(attack, five_hundred, monkeypatch):
    with pretend() as gpu:
        steps, net = Steps(gpu, monkeypatch), digits_cnn().to(gpu.device)
        rsbench.evaluate(net, *five_hundred, "0.1", attack=attack, surrogate=net, queries=40)
    steps.check()
    assert attack != "adaptive" or steps.passes[True] > 0.8 * steps.passes.total()


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("l2", "0.5"), ("l1", "1"), ("l0", "1"), ("patch", "1")])
@pytest.mark.parametrize("attack", ["pgd", "square", "noise", "adaptive"])
def test_so_in_every_other_threat(attack, norm, eps, five_hundred, monkeypatch):
    with pretend() as gpu:
        steps, net = Steps(gpu, monkeypatch), digits_cnn().to(gpu.device)
        rsbench.evaluate(net, *five_hundred, eps, norm=norm, attack=attack, queries=40, effort="quick")
    steps.check()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bnn", "mc-dropout", "epinet", "lb-bnn", "rsnn", "edl"])
def test_so_on_the_competitors(model, monkeypatch):
    settings = {"model": model, "backbone": "mlp", "epochs": 5, "learning_rate": 0.01, "method": "confusion"}
    rsbench.train(**settings, out="run")
    with pretend() as gpu:
        steps = Steps(gpu, monkeypatch)
        rsbench.attack(out="run", device="cuda", attack="pgd,square", eps="0.1", limit=250, steps=40, queries=40)
    steps.check()


@pytest.mark.parametrize("model", ["cnn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bnn", "rsnn"))])
def test_so_in_the_uncertainty_stage(model, trained_run, monkeypatch):
    shutil.copytree(trained_run, "run")
    with pretend() as gpu:
        steps = Steps(gpu, monkeypatch)
        rsbench.uncertainty(out="run", model=model, device="cuda", uncertainty_eps="0.1", effort="quick")
    steps.check()
