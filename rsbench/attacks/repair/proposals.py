"""The repairs worth trying on a model, from one watched forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.bypass import Entries, fit_bypass
from rsbench.attacks.repair.calls import frozen
from rsbench.attacks.repair.repaired import Repair, Scores
from rsbench.attacks.repair.steps import Passage, StraightThrough
from rsbench.attacks.repair.taps import Tap, Taps
from rsbench.core.classifier import Classifier
from rsbench.core.compute import Batcher

_AGREEMENT = 0.75  # of the answers; a rough or random tail overturns some
_ALIKE = 1 - 1e-12  # cosine; float32 rounding stays within this
_MOST_SCORES = 4
_WIDEST = 10_000  # outputs of a layer that are matched to classes, at one pass each


@dataclass(frozen=True)
class Proposals:
    scores: list[Scores]
    """The likeliest first."""
    unsquashed: bool
    """Whether the outputs have the margins of the likeliest scores, so that those can help only the gradient."""
    gradients: list[Repair]


def propose(
    model: Classifier, x: Tensor, draws: Sequence[int], batcher: Batcher, count: Callable[[int], None]
) -> Proposals:
    """``draws`` has one seed if the model is random. ``count`` is told the forward passes."""
    x = x[: batcher.size].clone().requires_grad_()
    count(len(x))
    with frozen(model), StraightThrough() as passer, Entries(x) as entries, Taps(len(x)) as taps:
        raw = model(x, draws)
    outputs = _answers(model, raw.detach())
    found = _tables(taps, outputs)
    if taps.layers and not any(scores.taps[0] in taps.layers for scores in found):
        found = [*_wide_readout(model, x.detach(), draws, taps, outputs, batcher, count), *found]
    distinct: list[Scores] = []
    for scores in found:
        if not any(_alike(scores.of(taps.results), other.of(taps.results)) for other in distinct):
            distinct.append(scores)
    unsquashed = bool(distinct) and _same_margins(distinct[0].of(taps.results).to(outputs), outputs)

    passages: list[tuple[Passage, ...]] = [] if model.differentiable else [()]
    if "steps" in passer.met:
        passages.append(("steps",))
    if "gates" in passer.met:
        passages.append(("steps", "gates"))
    gradients = [Repair(passages=opened) for opened in passages]
    if bypass := fit_bypass(x, entries.seen):
        gradients += [Repair(passages=opened, bypass=bypass) for opened in dict.fromkeys([(), *passages])]
    return Proposals(distinct[:_MOST_SCORES], unsquashed, gradients)


def _answers(model: Classifier, raw: Tensor) -> Tensor:
    """[B, N]: the outputs as they are, if there is one for each class."""
    return raw.flatten(1) if raw.shape[-1] == model.n_classes else model.log_probs(raw).exp()


def _agrees(scores: Tensor, outputs: Tensor) -> bool:
    """Whether the scores' first class is also first, alone or in a tie, among the outputs."""
    chosen = outputs.gather(1, scores.argmax(1, keepdim=True).to(outputs.device))[:, 0]
    return bool((chosen == outputs.amax(1)).float().mean() >= _AGREEMENT)


def _same_margins(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first - first[:, :1], second - second[:, :1], rtol=1e-4, atol=1e-5)


def _alike(first: Tensor, second: Tensor) -> bool:
    """The same but for a scale, and a shift of each row."""
    first, second = ((table - table.mean(1, keepdim=True)).flatten().cpu().double() for table in (first, second))
    return bool(F.cosine_similarity(first, second, dim=0) >= _ALIKE)


def _tables(taps: Taps, outputs: Tensor) -> list[Scores]:
    """Every table that ranks the classes as the model does, the earliest first. An ensemble's mean leads them."""
    tables = {tap: Scores((tap,)).of(taps.results) for tap in taps.results if tap.width > 1 or tap in taps.layers}
    agreeing = [tap for tap, table in tables.items() if table.shape == outputs.shape and _agrees(table, outputs)]
    members = tuple(tap for tap in agreeing if tap in taps.layers)
    return [Scores(members)] * bool(members) + [Scores((tap,)) for tap in agreeing if tap not in members]


def _wide_readout(
    model: Classifier,
    x: Tensor,
    draws: Sequence[int],
    taps: Taps,
    outputs: Tensor,
    batcher: Batcher,
    count: Callable[[int], None],
) -> list[Scores]:
    """The last layer may have an output for each set of classes, or list the classes in another order.

    Its outputs are switched on one at a time, and each class takes the one that puts it furthest ahead.
    """
    tap = taps.layers[-1]
    if not model.n_classes <= tap.width <= _WIDEST:
        return []
    low, high = taps.results[tap].detach().aminmax()

    def switch_on(columns: Tensor) -> tuple[Tensor]:
        def swap(_: Tap, result: Tensor) -> Tensor:
            return torch.where(F.one_hot(columns, tap.width).bool(), high, low).to(result)

        with torch.no_grad(), Taps(len(columns), [tap], swap):
            raw = model(x[:1].repeat_interleave(len(columns), 0), draws)
        top, classes = _answers(model, raw).nan_to_num(0.0).topk(2)
        return (F.one_hot(classes[:, 0], model.n_classes) * (top[:, :1] - top[:, 1:]),)

    count(tap.width)
    ahead = batcher.map(switch_on, torch.arange(tap.width, device=x.device))[0]
    scores = Scores((tap,), tuple(ahead.argmax(0).tolist()))
    return [scores] * _agrees(scores.of(taps.results), outputs)
