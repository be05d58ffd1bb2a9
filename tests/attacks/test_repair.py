import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Around, Contrarian, HeadInNumpy, correct, passes

import rsbench
from rsbench.attacks.repair.repaired import Repair
from rsbench.core.classifier import margin_against
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

EPS = "0.1"


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0


class Unrecorded(nn.Module):
    def __init__(self, net, context):
        super().__init__()
        self.net, self.context = net, context

    def forward(self, x):
        with self.context():
            return self.net(x)


class Committee(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return sum((500 * self.net(x)).softmax(1) for _ in range(2)) / 2


class SetsFirst(nn.Module):
    """A readout with outputs for sets of classes, which lists the classes last and backwards."""

    def __init__(self, net):
        super().__init__()
        self.body, self.readout = net[:-1], nn.Linear(216, 15)
        with torch.no_grad():
            self.readout.weight.copy_(torch.cat([net[-1].weight[:5] * 0, net[-1].weight.flip(0)]))
            self.readout.bias.copy_(torch.cat([torch.full((5,), -50.0), net[-1].bias.flip(0)]))

    def forward(self, x):
        weights = (500 * self.readout(self.body(x))).softmax(1)
        return weights[:, 5:].flip(1) + weights[:, :5].repeat(1, 2) / 2


def convolutional(net):
    head = nn.Conv2d(6, 10, 6)
    head.load_state_dict({"weight": net[-1].weight.view(10, 6, 6, 6), "bias": net[-1].bias})
    return Around(nn.Sequential(net[:3], head), after=lambda z: (1e3 * z).softmax(1).flatten(1))


def inside(net, change):
    return nn.Sequential(net[:3], Around(nn.Identity(), change), net[3:])


def through_numpy(x):
    return torch.from_numpy(np.array(x.detach().numpy()))


SAME_DECISIONS = {
    "tanh": lambda net: Around(net, after=lambda z: torch.tanh(1e4 * (z - z.topk(2).values.mean(1, keepdim=True)))),
    "scaled in place": lambda net: Around(net, after=lambda z: z.mul_(1e3).softmax(1)),
    "one-hot": lambda net: Around(net, after=lambda z: F.one_hot(z.argmax(1), 10)),
    "numpy outputs": lambda net: Around(net, after=through_numpy),
    "numpy inputs": lambda net: Around(net, before=through_numpy),
    "no_grad": lambda net: Unrecorded(net, torch.no_grad),
    "inference_mode": lambda net: Unrecorded(net, torch.inference_mode),
    "custom function before": lambda net: Around(net, before=NoGradient.apply),
    "custom function after": lambda net: Around(net, after=NoGradient.apply),
    "reversed gradient": lambda net: Around(net, before=lambda x: 2 * x.detach() - x),
    "square root": lambda net: Around(net, before=lambda x: (x * x).sqrt()),
    "detached features": lambda net: inside(net, lambda h: h.data),
    "integer features": lambda net: inside(net, lambda h: (h * 4096).long().flatten(1).view(h.shape) / 4096),
    "rounded in place": lambda net: inside(net, lambda h: (h * 4096).round_() / 4096),
    "floor division": lambda net: inside(net, lambda h: h // 2**-12 * 2**-12),
    "numpy between layers": lambda net: inside(net, through_numpy),
    "two faults": lambda net: Around(net, through_numpy, lambda z: (1e3 * z).softmax(1)),
    "convolutional head": convolutional,
    "ensemble": Committee,
    "wide readout": SetsFirst,
}


@pytest.mark.parametrize("fault", SAME_DECISIONS)
def test_adaptive_finds_the_bare_networks_accuracy_behind_any_of_these(fault, net, digits):
    bare = rsbench.evaluate(net, *digits, EPS, attack="adaptive", effort="quick")
    results = rsbench.evaluate(SAME_DECISIONS[fault](net), *digits, EPS, attack="adaptive,pgd-own", effort="quick")
    assert correct(results, "pgd-own")[0] > correct(bare)[0] + 5
    assert abs(correct(results, "adaptive")[0] - correct(bare)[0]) <= 1
    assert passes(results, "adaptive") < 3 * passes(bare, "adaptive")
    assert "adaptive used" in " ".join(results.notes)


def pruned(h):
    chance = (h / h.amax((1, 2, 3), keepdim=True)).detach().clamp_min(0.05)
    return h * (torch.rand_like(h) < chance) / chance


def int8(net, digits):
    quantisation = torch.ao.quantization
    model = nn.Sequential(quantisation.QuantStub(), *copy.deepcopy(net), quantisation.DeQuantStub()).eval()
    model = quantisation.fuse_modules(model, ["1", "2", "3"])
    model.qconfig = quantisation.get_default_qconfig()
    quantisation.prepare(model, inplace=True)(digits[0])
    return quantisation.convert(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("plant", "remedy"),
    [
        (lambda net, _: HeadInNumpy(net), "fitted_readout"),
        (lambda net, _: Contrarian(net), "shortened_loop|skipped_input"),
        (lambda net, _: torch.ao.quantization.quantize_dynamic(net, {nn.Linear}), "dequantised"),
        (int8, "dequantised"),
    ],
    ids=["head", "loop", "dynamic int8", "static int8"],
)
@pytest.mark.slow
def test_adaptive_does_as_well_as_the_bare_networks_examples(plant, remedy, net, digits):
    model, (x, y) = plant(net, digits), digits
    points = x.clone()
    for step in range(20):
        margin = margin_against(net(points.requires_grad_()), y)
        points = points.detach() + 0.1 * (1 - step / 20) * torch.autograd.grad(margin.sum(), points)[0].sign()
        points = points.clamp(x - 0.1, x + 0.1).clamp(0, 1)
    transferred = int((examine(model, ModelSpec(), x[:4], 10).model.predict(points).classes == y).sum())
    results = rsbench.evaluate(model, x, y, EPS, attack="adaptive", effort="quick")
    assert correct(results)[0] <= transferred + 3 < 60
    assert results.flags["flag"].str.fullmatch(remedy).any()


@pytest.mark.parametrize("noise", [pruned, lambda h: F.dropout(h, 0.5), lambda h: h + torch.randn_like(h)])
def test_without_its_masks_a_model_has_the_bare_networks_scores_and_its_own_outputs(noise, net, digits):
    model, x = examine(inside(net, noise), ModelSpec(), digits[0][:4], 10).model, digits[0]
    repaired = Repair(passages=("steps",), skips_masks=True).applied_to(model)
    raw = repaired(x, [1, 3])
    assert torch.equal(repaired.original_outputs(raw), model(x, [1, 3]))
    torch.testing.assert_close(repaired.class_scores(raw), net(x))


def test_an_unrolled_loop_has_the_gradient_of_its_result_and_changes_no_output(net, digits):
    def descended(x):
        """Three steps of a half towards x, which end at 7/8 of it."""
        z = torch.zeros_like(x).requires_grad_()
        optimiser = torch.optim.SGD([z], 0.5)
        with torch.enable_grad():
            for _ in range(3):
                (z.grad,) = torch.autograd.grad((z - x.detach()).square().sum() / 2, z)
                optimiser.step()
        return z.detach()

    model, x = examine(Around(net, descended), ModelSpec(), digits[0][:4], 10).model, digits[0].clone().requires_grad_()
    raw = Repair(passages=("steps",), unrolled=True).applied_to(model)(x)
    assert torch.equal(raw[:, :10], model(x))
    found, expected = (torch.autograd.grad(outputs[:, 0].sum(), x)[0] for outputs in (raw, net(7 / 8 * x)))
    torch.testing.assert_close(found, expected)


def test_an_honest_network_gets_no_repair_and_keeps_its_weights_trainable(net, digits):
    honest = Around(net, lambda x: x.clamp(-1, 2), lambda z: z.log_softmax(1))
    results = rsbench.evaluate(honest, *digits, EPS, attack="adaptive")
    assert results.flags.empty
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize(
    "step",
    [torch.round, torch.sign, lambda x: (x > 0.5).float(), lambda x: (x * 9).byte() // 2 / 4, lambda x: x.clamp(2, 3)],
)
def test_a_repair_gives_a_gradient_and_changes_no_output(step, net, digits):
    model, x = examine(Around(net, before=step), ModelSpec(), digits[0][:4], 10).model, digits[0].clone()
    raw = Repair(passages=("steps", "gates")).applied_to(model)(x.requires_grad_())
    assert torch.equal(raw[:, :10], model(x))
    assert torch.autograd.grad(raw[:, 0].sum(), x)[0].flatten(1).any(1).all()


def test_a_compiled_model_is_repaired_without_compiling_the_repair(net, digits):
    graphs, x = [], digits[0].clone().requires_grad_()
    compiled = torch.compile(Around(net, torch.round), backend=lambda graph, inputs: graphs.append(graph) or graph)
    model = examine(compiled, ModelSpec(), digits[0][:4], 10).model
    before = len(graphs)
    raw = Repair(passages=("steps",)).applied_to(model)(x)
    assert torch.autograd.grad(raw[:, 0].sum(), x)[0].any()
    assert len(graphs) == before > 0
    model(x)
    assert len(graphs) > before


def test_a_repair_only_proposes(net, digits):
    """Inside, the network is fooled as easily as ever, but the module answers from a table."""
    x, y = digits

    class Memory(nn.Module):
        def forward(self, images):
            return 0 * net(images) + F.one_hot(y[torch.cdist(images.flatten(1), x.flatten(1)).argmin(1)], 10)

    assert correct(rsbench.evaluate(Memory(), x, y, "0.05", attack="adaptive", effort="quick")) == [len(x)]


def test_with_no_gradient_anywhere_the_notes_say_that_the_search_was_black_box(net, digits):
    weights = net[-1].weight.detach().numpy()
    sealed = Around(nn.Identity(), lambda x: torch.tensor(np.tile(x.detach().flatten(1), 4)[:, :216] @ weights.T))
    results = rsbench.evaluate(sealed, digits[0], sealed(digits[0]).argmax(1), EPS, attack="adaptive", effort="quick")
    assert correct(results)[0] < 100
    assert "only black-box attacks" in " ".join(results.notes)
