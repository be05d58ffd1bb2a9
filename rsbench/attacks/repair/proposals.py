"""The repairs worth trying on a model, from one watched forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rsbench.attacks.repair.bypass import Entries, fit_bypass
from rsbench.attacks.repair.calls import frozen
from rsbench.attacks.repair.quantised import Dequantised
from rsbench.attacks.repair.repaired import Repair, Scores
from rsbench.attacks.repair.skips import InnerLoop, WithoutMasks
from rsbench.attacks.repair.steps import Passage, StraightThrough
from rsbench.attacks.repair.taps import Tap, Taps
from rsbench.core.classifier import Classifier
from rsbench.core.compute import Batcher

_AGREEMENT = 0.75  # of the answers; a rough or random tail overturns some
_ALIKE = 1 - 1e-12  # cosine; float32 rounding stays within this
_MOST_SCORES = 5
_ITERATES = (0, 1 / 3, 2 / 3, 1)  # of an inner optimisation, over which a repair averages
_WIDEST = 10_000  # outputs of a layer that are matched to classes, at one pass each


@dataclass(frozen=True)
class Proposals:
    scores: list[Scores]
    """The likeliest first."""
    unsquashed: bool
    """Whether the outputs have the margins of the likeliest scores, so that those can help only the gradient."""
    gradients: list[Repair]
    inner_steps: int
    """How many gradients the model takes in its own pass."""
    votes: bool
    """Whether several members give class scores, and the model takes their hard answers."""
    has_jumps: bool
    """Whether it rounds, detaches or compares a value that has a gradient, or takes one to NumPy."""


def propose(
    model: Classifier,
    x: Tensor,
    draws: Sequence[int],
    batcher: Batcher,
    count: Callable[[int], None],
    opened: tuple[Passage, ...] = (),
) -> Proposals:
    """``draws`` has one seed if the model is random. ``count`` is told the forward passes.

    With the passage of steps ``opened`` it sees what lies behind them too, but not all code stands that.
    """
    x = x[: batcher.size].clone().requires_grad_()
    count(len(x))
    with (
        frozen(model),
        StraightThrough(opened) as passer,
        Dequantised() as quantised,
        Entries(x) as entries,
        WithoutMasks(active=False) as masks,
        InnerLoop() as loop,
        Taps(len(x)) as taps,
    ):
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
    passages += [("steps",)] if "steps" in passer.met else []
    passages += [("steps", more) for more in ("gates", "bridges") if more in passer.met]
    gradients = [Repair(passages=some, dequantised=quantised.met) for some in passages]
    if bypass := fit_bypass(x, entries):
        gradients += [Repair(passages=some, bypass=bypass) for some in dict.fromkeys([(), *passages])]
    gradients += [Repair(passages=("steps",), skips_masks=True)] if masks.met else []
    if bypass and (model.random or loop.count or not model.differentiable):
        gradients.append(Repair(passages=(), bypass=bypass, skips_input=True))
    if loop.count:
        gradients.append(Repair(passages=("steps",), unrolled=True))
        around = Repair(passages=(), bypass=bypass) if bypass else Repair(passages=("steps",))
        iterates = tuple(dict.fromkeys(round(loop.count * share) for share in _ITERATES))
        gradients += [replace(around, inner_steps=steps) for steps in ((0,), iterates)]
    votes = bool(distinct) and len(distinct[0].taps) > 1 and taps.counts_answers and not loop.count
    return Proposals(distinct[:_MOST_SCORES], unsquashed, gradients, loop.count, votes, passer.has_jumps)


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
    """Every table that ranks the classes as the model does, the earliest first. An ensemble's mean leads them.

    Its members may be the calls of one layer, of which only the last decides.
    """
    tables = {tap: Scores((tap,)).of(taps.results) for tap in taps.results if tap.width > 1 or tap in taps.layers}
    agreeing = [tap for tap, table in tables.items() if table.shape == outputs.shape and _agrees(table, outputs)]
    members = tuple(tap for tap in agreeing if tap in taps.layers)
    return [Scores(taps) for taps in (members, members[-1:]) if taps] + [
        Scores((tap,)) for tap in agreeing if tap not in members
    ]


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
    return [scores] if _agrees(scores.of(taps.results), outputs) else []
