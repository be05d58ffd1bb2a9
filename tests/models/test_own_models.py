"""`evaluate` on models and data as strangers hand them over."""

import copy
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import Around, broken_at, correct, exact_distance, linear_problem, passes

import rsbench
from rsbench import InputError

FAST = {"attack": "pgd,margin"}
Named = namedtuple("Named", ["features", "scores"])


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: (z, z[:, :3]),
        lambda z: {"loss": z.sum(), "out": z},
        lambda z: Named(z.repeat(1, 2), z),
        lambda z: SimpleNamespace(logits=z, hidden=-z),
    ],
    ids=["probabilities", "log-probabilities", "tuple", "dict", "named tuple", "object"],
)
def test_every_form_of_output_gives_the_worst_case_of_logits(net, digits, after):
    expected = rsbench.evaluate(net, *digits, "0:0.2", **FAST)
    assert correct(rsbench.evaluate(Around(net, after=after), *digits, "0:0.2", **FAST)) == correct(expected)


def test_ambiguous_outputs_need_a_key(net, digits):
    model = Around(net, after=lambda z: {"aux": -z, "main": z})
    with pytest.raises(InputError, match="`output_key`"):
        rsbench.evaluate(model, *digits, 0)
    assert correct(rsbench.evaluate(model, *digits, 0, output_key="main"))[0] > 90


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_global_generators_are_left_as_found(net, digits, fails):
    expected = correct(rsbench.evaluate(net, *digits, "0.1", **FAST))

    def after(z):
        if fails and len(z) > 50 and z.requires_grad:
            raise KeyError("halfway")
        return z

    model = Around(net, after=after).train()
    net[2].eval()
    net[0].weight.grad = torch.ones_like(net[0].weight)
    state, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    if fails:
        with pytest.raises(KeyError):
            rsbench.evaluate(model, *digits, "0.1", **FAST)
    else:
        assert correct(rsbench.evaluate(model, *digits, "0.1", **FAST)) == expected
    assert [part.training for part in net] == [True, True, False, True, True]
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert (net[0].weight.grad == 1).all()
    assert net[4].weight.grad is None
    assert net[4].weight.requires_grad
    assert torch.equal(generators[0], torch.get_rng_state())
    assert generators[1] == random.getstate()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_masks_nothing(net, digits, mode):
    expected = correct(rsbench.evaluate(net, *digits, "0.1", **FAST))
    with mode():
        assert correct(rsbench.evaluate(net, digits[0].clone(), digits[1].clone(), "0.1", **FAST)) == expected


def test_eps_zero_is_clean_accuracy_and_calls_no_attack(net, digits):
    x, y = digits
    results = rsbench.evaluate(net, x, y, 0)
    assert set(results.accuracy["correct"]) == {int((net(x).argmax(1) == y).sum())}
    assert results.cost.query("attack != 'checks'")[["forwards", "backwards"]].to_numpy().sum() == 0


def test_samples_wrong_when_clean_are_never_robust():
    model, x, y = linear_problem(2)
    labels = torch.cat([1 - y[:10], y[10:]])
    results = rsbench.evaluate(model, x, labels, "0.01,0.2", attack="fgsm,pgd")
    for name in ("fgsm", "pgd", "worst-case"):
        assert (broken_at(results, name)[:10] == 0).all()
        assert correct(results, name)[-1] == 0


def test_no_sample_right():
    model, x, y = linear_problem(2)
    results = rsbench.evaluate(model, x, 1 - y, "0:0.1")
    assert results.accuracy["correct"].sum() == 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("classes", "shape", "n"),
    [(2, (1, 1, 1), 5), (3, (3, 2, 9), 65), (1000, (1, 7, 4), 6), (4, (2, 5, 5), 1)],
)
def test_odd_sizes_work_and_keep_their_order(classes, shape, n, norm):
    model, x, y = linear_problem(classes, shape, n)
    distance = exact_distance(model, x, y, norm)
    eps = round(min(0.29, 0.99 * float(distance.max())), 6)  # at least one survivor
    results = rsbench.evaluate(model, x, y, eps, norm=norm, batch_size=64, queries=20, surrogate=model)
    assert torch.equal(broken_at(results).isfinite(), distance < eps)
    assert results.samples["label"].tolist()[:n] == y.tolist()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: ((x - 0.31) / 0.35, y), "from -0.8857 to 1.971.*`mean`"),
        (lambda x, y: (x * 255, y), "from 0 to 255.*Divide by 255"),
        (lambda x, y: (x, y + 1), r"\(100, 10\).*\(100, 11\)"),
        (lambda x, y: (x.repeat(1, 3, 1, 1), y), r"\(3, 8, 8\).*\[6, 1, 3, 3\]"),
        (lambda x, y: (x[..., :6], y), r"\(1, 8, 6\).*216"),
        (lambda x, y: (x, y[:50]), "100 samples, and y 50"),
    ],
)
def test_data_that_does_not_fit_is_refused(net, digits, change, cause):
    with pytest.raises(InputError, match=cause):
        rsbench.evaluate(net, *change(*digits), "0.1")


def test_rounding_below_zero_and_uint8_arrays_are_the_same_images(net, digits):
    x, y = digits
    expected = correct(rsbench.evaluate(net, x, y, "0.1", **FAST))
    assert correct(rsbench.evaluate(net, x - 3e-8, y, "0.1", **FAST)) == expected
    pixels = (x * 255).round().numpy().astype(np.uint8)
    assert correct(rsbench.evaluate(net, pixels, y.numpy(), "0.1", **FAST)) == expected


def test_mean_and_std_apply_inside_the_threat(net, digits):
    expected = correct(rsbench.evaluate(net, *digits, "0.1", **FAST))
    standardised = Around(net, before=lambda x: x * 0.25 + 0.5)
    assert correct(rsbench.evaluate(standardised, *digits, "0.1", mean=0.5, std=0.25, **FAST)) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_attacked_in_float32(net, digits, tmp_path, dtype):
    expected = correct(rsbench.evaluate(net, *digits, "0.1", **FAST))[0]
    results = rsbench.evaluate(net.to(dtype), *digits, "0.1", out=tmp_path, save_adversarial=True, **FAST)
    assert abs(correct(results)[0] - expected) <= 3
    assert rsbench.verify(tmp_path, net).ok


def test_nan_gradients_are_flagged_and_the_rest_of_the_gradient_is_used(net, digits):
    results = rsbench.evaluate(Around(net, before=lambda x: x.sqrt() ** 2), *digits, "0,0.3", attack="fgsm,adaptive")
    assert correct(results)[-1] == 0
    assert "nan_gradient" in set(results.flags["flag"])
    assert "gradient held NaN" in " ".join(results.notes)


def test_nan_and_ties_are_never_right_answers(net, digits):
    x, y = digits
    for after in (lambda z: z * torch.nan, lambda z: z * 0):
        assert correct(rsbench.evaluate(Around(net, after=after), x, y * 0, "0,0.1")) == [0, 0]
    fragile = Around(net, before=lambda x: x + 0 * (0.01 - x[:, :, :1, :1]).log())  # that corner is always blank
    results = rsbench.evaluate(fragile, x, y, "0,0.02", attack="noise")
    assert correct(results)[0] > 90 > 5 > correct(results)[1]
    assert "nan_output" in set(results.flags["flag"])


def test_a_random_model_is_detected_and_judged_alike_in_any_batch(net, digits, tmp_path):
    noisy = Around(net, before=lambda x: x + 0.2 * torch.randn_like(x))
    settings = {"attack": "pgd,adaptive", "limit": 16, "draws": 8, "effort": "quick"}
    results = rsbench.evaluate(noisy, *digits, "0,0.3", out=tmp_path, save_adversarial=True, **settings)
    other = rsbench.evaluate(noisy, *digits, 0, batch_size=5, **settings)
    assert "it is random" in " ".join(results.notes)
    assert results.samples["prediction"].tolist() == other.samples["prediction"].tolist()
    assert correct(results, "adaptive")[0] >= 14
    assert correct(results, "adaptive")[1] == 0
    assert passes(results, "pgd") > 14 * (2 * 4 + 8)
    assert rsbench.verify(tmp_path, noisy, batch_size=3).ok


def test_a_model_without_gradients_is_still_attacked_and_the_notes_warn(net, digits):
    results = rsbench.evaluate(Around(net, before=torch.Tensor.detach), *digits, "0.3", attack="fgsm,square", limit=20)
    assert correct(results, "fgsm")[0] > 15
    assert correct(results)[0] == 0
    assert "gives no gradient" in " ".join(results.notes)


def test_a_constant_model_is_reported_as_collapsed(digits):
    constant = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    nn.init.zeros_(constant[1].weight)
    results = rsbench.evaluate(constant, *digits, "0,0.5", **FAST)
    assert set(results.comparison["note"]) == {"collapsed"}
    assert "(collapsed)" in str(results)


def test_an_unknown_keyword_is_refused(net, digits):
    with pytest.raises(InputError, match="Did you mean 'effort'"):
        rsbench.evaluate(net, *digits, "0.1", efort="quick")
