"""Modules that are no textbook classifiers. Each is a linear model in disguise, so its true figure is known."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Around, correct, exact_distance, linear_problem

import rsbench
from rsbench import InputError
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

EPS = 0.02
BRIEF = {"queries": 10, "effort": "quick"}


def truth(model, x, y):
    return [int((exact_distance(model, x, y, "linf") > EPS).sum())]


def attacked(model, x, y, attack="pgd", **settings):
    return rsbench.evaluate(model, x, y, EPS, attack=attack, **BRIEF | settings)


class Checkpointed(Around):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=True)


class WithTrainingLoop(Around):
    def train(self, loader, epochs):
        raise AssertionError("this would start training")


class BackwardThatFails(torch.autograd.Function):
    @staticmethod
    def forward(context, x, only_with_cudnn):
        context.fails = torch.backends.cudnn.enabled or not only_with_cudnn
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if context.fails:
            raise RuntimeError("no kernel can go backward here")
        return gradient, None


def under_cudnn_flags(x):
    with torch.backends.cudnn.flags(enabled=False):
        return x


DISGUISES = {
    "re-entrant checkpoint": lambda net, x: Checkpointed(net),
    "cuDNN RNN": lambda net, x: Around(net, before=lambda x: BackwardThatFails.apply(x, True)),
    "cudnn.flags": lambda net, x: Around(net, before=under_cudnn_flags),
    "train() of its own": lambda net, x: WithTrainingLoop(nn.Sequential(nn.Dropout(0.9), net)),
    "squeeze": lambda net, x: Around(net, after=torch.squeeze),
    "batches of one": lambda net, x: Around(net, before=lambda x: x.view(1, 36)),
    "exported": lambda net, x: torch.export.export(net, (x[:1],)).module(),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", DISGUISES)
def test_pgd_gets_the_gradient_that_exists(name):
    net, x, y = linear_problem(2, n=30)
    assert 3 < truth(net, x, y)[0] < 27
    assert correct(attacked(DISGUISES[name](net, x), x, y)) == truth(net, x, y)


def test_pytorchs_own_error_is_shown_and_the_model_is_not_called_masked():
    net, x, y = linear_problem(2)
    model = Around(net, before=lambda x: BackwardThatFails.apply(x, False))
    assert "no kernel can go backward here" in " ".join(attacked(model, x, y).notes)
    row = rsbench.audit(model, x, y, EPS, **BRIEF).verdicts.iloc[0]
    assert row["verdict"] == "inconclusive" and "no kernel can go backward here" in row["explanation"]


def test_the_logarithm_of_a_saturated_softmax_is_repaired():
    net, x, y = linear_problem(4)
    model = Around(net, after=lambda z: (500 * z).softmax(1).log())
    assert correct(attacked(model, x, y, "adaptive")) == truth(net, x, y)


def test_features_beside_one_logit_are_not_taken_for_class_scores():
    net, x, y = linear_problem(2)
    model = Around(net, after=lambda z: (z[:, 1] - z[:, 0], z.repeat(1, 4)))
    with pytest.raises(InputError, match="`output_key`"):
        attacked(model, x, y)
    assert correct(attacked(model, x, y, output_key="0")) == truth(net, x, y)


def test_a_guess_from_the_first_images_is_held_against_all():
    x = torch.linspace(0.3, 0.7, 40).view(-1, 1, 1, 1).expand(-1, 1, 2, 2).clone()
    x[-1] = 0
    model = Around(nn.Flatten(), after=lambda v: v.amax(1, keepdim=True) * 1.2 - 0.2)
    y = (model(x)[:, 0] > 0).long()
    with pytest.raises(InputError, match="`output=logits`"):
        attacked(model, x, y)
    assert attacked(model, x, y, output="logits").clean["correct"][0] == 40


@pytest.mark.parametrize("scale", [lambda x: x / x.max(), lambda x: x - x.mean(0) * 0.2 + 0.1], ids=["max", "mean"])
def test_a_model_that_depends_on_its_batch_has_one_figure_at_any_batch_size(scale):
    net, x, y = linear_problem(2, n=20)
    x[0, 0, 0, 0] = 1
    model = Around(net, before=scale)
    y = torch.cat([model(one) for one in x.split(1)]).argmax(1)
    for results in (attacked(model, x, y, "fgsm", batch_size=size) for size in (1, 128)):
        assert results.clean["correct"][0] == 20
        assert "depend on the rest of the batch" in " ".join(results.notes)


def test_dropout_that_was_left_on_stays_on_and_that_of_a_new_model_is_switched_off():
    net, x, y = linear_problem(2, n=10)
    model = nn.Sequential(nn.Dropout(0.1), net)
    assert not any("random" in note for note in attacked(model, x, y, "fgsm").notes)
    model.eval()[0].train()
    notes = " ".join(attacked(model, x, y, "fgsm", draws=2).notes)
    assert "(Dropout) came in training mode and stays so" in notes and "it is random" in notes


def test_state_between_calls_is_named_reset_and_not_taken_for_randomness():
    class Drifting(Around):
        def forward(self, x):
            self.calls += 1
            return self.net(x) + torch.stack([0 * self.calls, self.calls - 1])

    net, x, y = linear_problem(2)
    model = Drifting(net)
    model.register_buffer("calls", torch.zeros(()))
    results = attacked(model, x, y)
    assert correct(results) == truth(net, x, y) and model.calls == 0
    assert "keeps state between calls (calls)" in " ".join(results.notes) and "random" not in " ".join(results.notes)


def test_a_good_model_on_lopsided_labels_is_not_collapsed():
    y = (torch.arange(200) % 20 == 0).long()
    x = (0.3 + 0.4 * y).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)
    x[1:14] = 0.7  # false alarms, which put it below the constant answer
    model = Around(nn.Flatten(), after=lambda v: torch.stack([0.5 - v.mean(1), v.mean(1) - 0.5], 1))
    results = attacked(model, x, y, "fgsm")
    assert results.clean["accuracy"][0] < 0.95 and "collapsed" not in " ".join(results.notes)


def test_a_lost_class_gets_a_note(net, digits):
    lost = Around(net, after=lambda z: z - 100 * (torch.arange(10) == 8))
    assert "has lost the class 8 (0 of" in " ".join(attacked(lost, *digits, "fgsm").notes)
    assert "has lost" not in " ".join(attacked(net, *digits, "fgsm").notes)


def test_a_side_head_changes_no_mahalanobis_score(net, digits):
    class TwoHeads(Around):
        def forward(self, x):
            logits = self.net(x)
            return {"logits": logits, "rotation": self.side(logits[:, :2])}

    (x, y), model = digits, TwoHeads(net)
    model.side = nn.Linear(2, 12)
    settings = {"ood": x[:30].roll(1, 3), "train": (x[30:], y[30:]), "score": "mahalanobis"}
    plain, both = (rsbench.uncertainty(one, x[:30], y[:30], 0, **settings).ood["auroc"] for one in (net, model))
    np.testing.assert_array_equal(both, plain)


NOISES = {
    "independent": (lambda x: x + 0.1 * torch.randn_like(x), 6),
    "independent, from NumPy": (lambda x: x + torch.tensor(np.random.normal(0, 0.1, x.shape)).float(), 6),
    "shared": (lambda x: x + 0.1 * torch.randn(x.shape[1:]), 16),
    "both": (lambda x: x + 0.1 * torch.randn(x.shape[1:]) + 0.1 * torch.randn_like(x), 16 * 6),
    "of the neighbours": (lambda x: x + 0.1 * torch.randn_like(x) * x.std(), 16 * 6),
}


@pytest.mark.parametrize("kind", NOISES)
def test_draws_are_batched_only_where_no_neighbour_decides_an_answer(kind):
    (noisy, expected), (net, x, _) = NOISES[kind], linear_problem(3, n=6)
    model, calls = examine(Around(net, before=noisy), ModelSpec(), x[:4], 3).model, []
    net.register_forward_hook(lambda *_: calls.append(1))
    together = model.predict(x)
    assert len(calls) == expected
    torch.testing.assert_close(
        torch.cat([model.predict(one).raw for one in x.split(1)]), together.raw, atol=1e-4, rtol=0
    )
    assert len(together.raw[0].unique(dim=0)) == 16


def test_a_run_that_was_judged_draw_by_draw_still_verifies(monkeypatch):
    net, x, y = linear_problem(3, n=30)
    model = Around(net, before=lambda x: x + 0.3 * torch.randn_like(x))
    with monkeypatch.context() as patch:
        patch.setattr("rsbench.models.external.wrapper.noise_of", lambda *_: "entangled")
        attacked(model, x, y, out="out", save_adversarial=True)
    assert rsbench.verify("out", model).ok
