"""The search over the places of a patch: a few steps at many places, and ever more at the best of them.

A *candidate* is a place with its content. Each sample has as many as any other, so they form tables [n, K, ...].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rsbench.attacks import losses
from rsbench.attacks.adaptive.state import SearchState
from rsbench.attacks.adaptive.tuning import tuning_of
from rsbench.attacks.ascent import cosine, projected_ascent
from rsbench.attacks.best import Best
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import Response
from rsbench.attacks.soft_relu import narrowing

_VALUES_AT_ONCE, _MOST_VALUES = 2**23, 2**25  # of all candidates; the second limits the places of a large image
_NEIGHBOURS = torch.cartesian_prod(*[torch.tensor([0, -1, 1])] * 2)
_FIRST_STEPS, _STEPS, _LAST_STEPS = 3, 6, 30


class _Candidates(NamedTuple):
    rows: Tensor
    """[n]; the others are [n, K, ...], with the best first."""
    places: Tensor
    points: Tensor

    def best(self, count: int, copies: int = 1) -> "_Candidates":
        return _Candidates(self.rows, *(part[:, :count].repeat_interleave(copies, 1) for part in self[1:]))


def search_places(state: SearchState, rows: Tensor, most: int) -> None:
    """``most`` is about the number of places that each sample starts from."""
    rows, most = state.unbroken(rows), min(most, math.ceil(_MOST_VALUES / state.point[0].numel()))
    for level in state.level[rows].unique().tolist() if most else ():
        own = rows[state.level[rows] == level]
        if (places := state.context.threat(own[:1], level).places(most)) is not None:
            for part in own.split(max(1, _VALUES_AT_ONCE // (len(places) * state.point[0].numel()))):
                _search(state, part, places, most)


def _search(state: SearchState, rows: Tensor, places: Tensor, most: int) -> None:
    x, second, later = state.context.x[rows], math.ceil(most**0.5 / 4), math.ceil(most**0.5 / 8)
    found = _Candidates(rows, places.expand(len(rows), -1, -1), x[:, None].expand(-1, len(places), *x.shape[1:]))
    found = _ascend(state, found, _FIRST_STEPS, afresh=True).best(second, len(_NEIGHBOURS))
    spacing = max(1, round(float(places.max()) / max(len(line.unique()) for line in places.T) / 2))
    shifts = spacing * _NEIGHBOURS.to(places).repeat(found.places.shape[1] // len(_NEIGHBOURS), 1)
    found = _ascend(state, found._replace(places=found.places + shifts), _STEPS)
    targets = state.promising_targets().T[found.rows]
    aimed = found.best(later, targets.shape[1])
    aimed = _ascend(state, aimed, _STEPS, targets.repeat(1, aimed.places.shape[1] // targets.shape[1]), afresh=True)
    left = torch.isin(found.rows, aimed.rows)
    both = (
        torch.cat([one[left], other], dim=1)
        for one, other in zip(found.best(later)[1:], aimed.best(later)[1:], strict=True)
    )
    _ascend(state, _Candidates(aimed.rows, *both), _LAST_STEPS)


def _ascend(
    state: SearchState, given: _Candidates, steps: int, targets: Tensor | None = None, afresh: bool = False
) -> _Candidates:
    """Gives each candidate at its best iterate, for the samples that stay unbroken."""
    context, (n, count) = state.context, given.places.shape[:2]
    if not n:
        return given
    samples = given.rows.repeat_interleave(count)
    oracle, threat = context.oracle.of(samples), context.threat(samples, state.level[samples])
    threat = threat.within(given.places.flatten(0, 1))
    points = threat.random_corner(context.generator) if afresh else threat.project(given.points.flatten(0, 1))
    best, firsts = Best(points), torch.arange(n, device=points.device) * count

    def observe(these: Tensor, iterates: Tensor, response: Response) -> Tensor | None:
        lead = state.margins_of(response, samples[these]).amax(1)
        best.update(these, lead, iterates)
        top = lead.view(-1, count).argmax(1) + firsts[: len(these) // count]
        rows, seen = samples[these[top]], Response(response.margin[top], response.scores[top], response.gradient[:0])
        state.record(rows, iterates[top], seen)
        left = context.offer(rows, iterates[top], state.level[rows], seen.margin)
        return None if left is None else (left[:, None] * count + torch.arange(count, device=left.device)).flatten()

    loss: losses.Loss = MISCLASSIFICATION.loss
    if targets is not None:
        loss = losses.towards(targets.flatten(), oracle.labels, state.margins.shape[1])
    plan = [
        *narrowing(cosine(loss, steps, 1.0 if steps < _LAST_STEPS else 0.5), tuning_of(type(threat)).softness),
        (None, 0.0),
    ]
    projected_ascent(oracle, threat, torch.arange(n * count, device=points.device), points, plan, observe)
    context.flush()
    left = state.is_unbroken(given.rows)
    order = (best.values.view(n, count).argsort(dim=1, descending=True, stable=True) + firsts[:, None])[left]
    return _Candidates(given.rows[left], given.places.flatten(0, 1)[order], best.tables[0][order])
