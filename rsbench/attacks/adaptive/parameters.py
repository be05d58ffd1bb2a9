"""``adaptive`` for a threat of a few parameters: random draws, then a local search from the best of them.

The loss has many local maxima there, so gradients are a poor guide (Engstrom et al. 2019).
"""

import torch

from rsbench.attacks.context import AttackContext
from rsbench.core.choices import Effort
from rsbench.core.classifier import margin_against

_AT_ONCE = 8  # trials of a sample, and the local searches that it starts with
ROUNDS: dict[Effort, int] = {"quick": 8, "standard": 31, "thorough": 250}
_DRAWING = 0.4  # of the rounds
_FIRST_SCALE, _LAST_SCALE = 0.5, 0.08  # of ε


def search_parameters(context: AttackContext) -> None:
    """Down the grid. A sample that survives an ε is not tried at smaller ones."""
    rows = context.rows
    for level in reversed(range(len(context.grid))):
        _search(context, rows, level, ROUNDS[context.config.effort])
        context.flush(final=True)
        rows = (context.judge.level == level).nonzero()[:, 0]


def _search(context: AttackContext, rows: torch.Tensor, level: int, rounds: int) -> None:
    """Each sample keeps its best few parameters, best first. Ever fewer of those are refined, by ever smaller steps."""
    drawing, draws = round(_DRAWING * rounds), context.oracle.fresh_draws()
    kept = context.grid.norm.identity(context.x[rows])[:, None].repeat_interleave(_AT_ONCE, 1)
    values = torch.full(kept.shape[:2], -torch.inf, device=kept.device)
    for number in range(rounds):
        if not len(rows):
            return
        these, each = rows.repeat_interleave(_AT_ONCE), torch.arange(len(rows), device=rows.device)[:, None]
        threat, progress = context.grid.threat(context.x[these], level), (number - drawing) / (rounds - drawing)
        refined = _AT_ONCE >> int(3 * max(0, progress))
        if progress < 0:
            z = threat.sample(context.generator)
        else:
            starts = kept[:, :refined].repeat(1, _AT_ONCE // refined, *[1] * (kept.ndim - 2)).flatten(0, 1)
            z = threat.neighbour(starts, _FIRST_SCALE * (_LAST_SCALE / _FIRST_SCALE) ** progress, context.generator)
        response = context.oracle.query(threat.apply(threat.origin, z), these, draws=draws)
        found = margin_against(response.scores, context.labels[these]).nan_to_num(torch.inf, torch.inf).to(values)
        z, found, margin = (one.unflatten(0, (len(rows), _AT_ONCE)) for one in (z, found, response.margin))
        top = margin.max(1, keepdim=True)
        left = context.offer(rows, z[each, top.indices][:, 0], torch.full_like(rows, level), top.values[:, 0])
        kept, values = torch.cat([kept, z], 1), torch.cat([values, found], 1)
        if progress >= 0:  # each search keeps only its own best, so that they stay apart
            own = torch.cat([values[:, :refined], found], 1).unflatten(1, (-1, refined))
            is_beaten = (own < own.amax(1, keepdim=True)).flatten(1)
            values[:, :refined].masked_fill_(is_beaten[:, :refined], -torch.inf)
            values[:, _AT_ONCE:].masked_fill_(is_beaten[:, refined:], -torch.inf)
        values, order = (one[:, :_AT_ONCE] for one in values.sort(descending=True, stable=True))
        kept = kept[each, order]
        if left is not None:
            rows, kept, values = rows[left], kept[left], values[left]
