"""The exact answer for one row of a model that is made of trees."""

import contextlib
import math
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from rsbench.certification.prover import Proof, Refutes
from rsbench.certification.trace import NotCertifiable
from rsbench.certification.trees.cells import Cells, cells_of_category, cells_of_number, states_of
from rsbench.certification.trees.libraries import read_trees
from rsbench.certification.trees.program import Options, Program
from rsbench.core.constraints import Rule, WholeNumbers
from rsbench.core.deadline import Deadline, TimeUp
from rsbench.core.digest import digest
from rsbench.core.domain import TOLERANCE
from rsbench.core.seeds import make_generator
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.wrapper import Wrapped
from rsbench.threats import ThreatGrid

METHOD = "trees"
_CHECKED, _MOST_DIFFERENCE = 256, 1e-4  # rows at once, and in a probability
_MOST_ROWS, _REAL_VALUES = 20_000, 5  # that a user's rule is asked about at once; those tried of a real number's cell


@dataclass(frozen=True)
class _Move:
    """The options of one number or category. ``lows`` and ``highs`` span each one's values, or are its state."""

    place: int
    options: Options
    nearest: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


class TreeProver:
    """Making one refuses what is not made of trees. It serves the samples ``x``, up to the top of the ``grid``."""

    def __init__(self, model: Wrapped, x: Tensor, grid: ThreatGrid) -> None:
        assert isinstance(model.module, FromEstimator)
        self.model, self.module, self.grid, self.shape = model, model.module, grid, x.shape[1:]
        self.ensemble, self._own_inputs = read_trees(model.module.estimator)
        if not model.decides:
            raise NotCertifiable("it is not read by its own predict. Leave out --threshold")
        if model.adapter.size:
            raise NotCertifiable("--input-size mixes its inputs")
        self.x, self.device, self.categories = x.cpu(), x.device, grid.domain.swappable
        whole = grid.domain.constraint(WholeNumbers)
        self.steps = dict(zip(whole.places, whole.steps, strict=True)) if whole else {}
        self.key = digest([*map(torch.from_numpy, (self.ensemble.thresholds, self.ensemble.values))])
        self._clean: dict[bytes, np.ndarray] = {}
        for some in self.x.split(_CHECKED):
            self._clean |= zip((row.numpy().tobytes() for row in some), self._checked(some), strict=True)
        self.numbers, self.groups = self._cells_of_numbers(), self._cells_of_categories()

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(rows).view(-1, *self.shape).to(self.device)
        return self._own_inputs(self.module.table(self.model.adapter(x, self.model.input_dtype)))

    def _checked(self, x: Tensor) -> np.ndarray:
        """The trees' inputs. The trees must give the model's probabilities, there and at corners of the balls."""
        corners = self.grid.around(x).random_corner(make_generator("trees"))
        points = torch.cat([x, self.grid.domain.project(x, corners)])
        inputs = self._inputs(points.flatten(1).numpy())
        ours = np.stack([*map(self.ensemble.probabilities, inputs)])
        theirs = self.model.main(self.model(points.to(self.device))).cpu().numpy()
        if ours.shape != theirs.shape or not abs(ours - theirs).max() <= _MOST_DIFFERENCE:
            raise NotCertifiable("its probabilities differ from those of its trees as treelite reads them")
        return inputs[: len(x)]

    def _range(self, x: Tensor, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Each [n, F], in float64."""
        reach = math.inf if self.grid.norm.is_count else self.grid.reaches[level]
        low, high = (torch.as_tensor(limit).double() for limit in self.grid.ball.box(self.grid.domain, x))
        ends = (x.double() - reach).maximum(low), (x.double() + reach).minimum(high)
        return ends[0].flatten(1).numpy(), ends[1].flatten(1).numpy()

    def _cells_of_numbers(self) -> dict[int, Cells]:
        (low, high), rows, found = self._range(self.x, -1), self.x.flatten(1).numpy(), {}
        layout, scale = self.model.adapter.units.layout, self.model.adapter.units.scale
        names = np.array(layout.features)[np.array(scale[1]) > 0 if scale else slice(None)] if layout else None
        for place in np.flatnonzero((low < high).any(0)).tolist():
            moves = low[:, place] < high[:, place]
            seen = np.r_[rows[moves, place], low[moves, place].min(), high[moves, place].max()]
            name = f"feature {place}" if names is None else repr(str(names[place]))
            found[place] = cells_of_number(self.ensemble, self._inputs, rows[moves][0], place, seen, name)
        return found

    def _cells_of_categories(self) -> list[Cells]:
        found, base = [], self.x[:1].flatten(1)
        for group in range(len(self.categories.groups)) if self.categories else ():
            assert self.categories
            states = states_of(self.categories, group)
            every = self.categories.states(base).repeat(len(states), 1)
            every[:, group] = torch.from_numpy(states)
            rows = self.categories.with_states(base.expand(len(states), -1), every)
            found.append(cells_of_category(self.ensemble, self._inputs, rows.numpy(), states))
        return found

    def _number(self, place: int, own: float, low: float, high: float, level: int) -> _Move:
        cells, reach, order = self.numbers[place], self.grid.reaches[level], self.grid.norm.order
        starts = cells.starts.astype(float)
        ends = np.r_[np.nextafter(cells.starts[1:], np.float32(-np.inf)), np.inf]
        if step := self.steps.get(place):  # a cell's ends lie half a step beyond its first and last whole number
            slack = min(TOLERANCE / 10 / step, 0.25)
            first, last = np.ceil((low - own) / step - slack), np.floor((high - own) / step + slack)
            edges = np.r_[-np.inf, np.ceil((starts[1:] - own) / step), np.inf]
            lows, highs = own + step * np.maximum(edges[:-1], first), own + step * np.minimum(edges[1:] - 1, last)
        else:
            if order:  # without the judge's tolerance, which would cross a threshold that lies exactly ε away
                eps = np.float32(self.grid.eps[level])
                low, high = max(low, float(np.float32(own) - eps)), min(high, float(np.float32(own) + eps))
            lows, highs = np.maximum(np.r_[-np.inf, starts[1:]], low), np.minimum(ends, high)
        kept = lows <= highs
        nearest = np.clip(own, lows[kept], highs[kept])
        if not step and order in (0, math.inf):  # it costs no more, and is clearly outside every smaller ball
            nearest = np.where(nearest == own, own, ((lows + highs)[kept] / 2).astype(np.float32))
        shares = (nearest != own) / reach if order == 0 else (abs(nearest - own) / reach) ** (order or 0)
        costs = np.c_[shares * (order != math.inf), 0 * shares]
        return _Move(place, Options(cells.splits, cells.goes_left[kept], costs), nearest, lows[kept], highs[kept])

    def _moves(self, x: Tensor, level: int) -> tuple[list[_Move], list[_Move]]:
        """Those of the numbers, and of the categories."""
        (low, high), row = (part[0] for part in self._range(x, level)), x.flatten().tolist()
        numbers = [self._number(k, row[k], low[k], high[k], level) for k in self.numbers if low[k] < high[k]]
        if not self.categories:
            return numbers, []
        groups = []
        for k, (own, cells) in enumerate(
            zip(self.categories.states(x.flatten(1))[0].tolist(), self.groups, strict=True)
        ):
            if own in cells.starts:  # otherwise it is empty
                costs = np.c_[0 * cells.starts, (cells.starts != own) / self.categories.swaps]
                groups.append(_Move(k, Options(cells.splits, cells.goes_left, costs), *[cells.starts] * 3))
        return numbers, groups

    @torch.no_grad()
    def prove(self, x: Tensor, label: int, grid: ThreatGrid, levels: range, seconds: float, refutes: Refutes) -> Proof:
        """From the top, since the attack has usually found the smallest ε that breaks it."""
        x, deadline = x.cpu(), Deadline(seconds)
        left = self.ensemble.goes_left(self._clean[x.numpy().tobytes()][None], np.arange(len(self.ensemble.inputs)))[0]
        for level in reversed(levels):
            with contextlib.suppress(TimeUp):
                own = deadline.share(1 if level == levels[0] else 0.5)
                if self._holds(x, label, level, left, own, refutes):
                    return Proof(level, METHOD)
        return Proof()

    def _holds(self, x: Tensor, label: int, level: int, left: np.ndarray, deadline: Deadline, refutes: Refutes) -> bool:
        numbers, groups = self._moves(x, level)
        if not (moves := [*numbers, *groups]):
            return True
        program, is_exhaustive = Program(self.ensemble, left, [move.options for move in moves]), True
        leads = program.highest_leads(label)
        for other in (k for k in (-leads).argsort().tolist() if k != label and leads[k] >= -program.margin):
            while (chosen := program.solve(label, other, deadline)) is not None:
                rows = partial(self._rows, x, numbers, groups, chosen)
                nearest = [move.nearest[[k]] for move, k in zip(numbers, chosen, strict=False)]
                point, is_all = self._allowed(x, rows(nearest), level), False
                if point is None and self.grid.domain.constraint(Rule):
                    values, is_all = self._every_value(numbers, chosen)
                    point = self._allowed(x, rows(values), level)
                if point is None:
                    program.rule_out_options(chosen)
                    is_exhaustive &= is_all or program.is_over_budget(chosen)
                elif refutes(point, level):
                    return False
                else:
                    program.rule_out_leaves(chosen)
        return is_exhaustive

    def _rows(
        self, x: Tensor, numbers: list[_Move], groups: list[_Move], chosen: np.ndarray, values: list[np.ndarray]
    ) -> Tensor:
        """With the chosen categories, and each combination of the numbers' ``values``."""
        combinations = torch.tensor([*product(*values)], dtype=x.dtype)
        rows = x.flatten(1).repeat(len(combinations), 1)
        rows[:, [move.place for move in numbers]] = combinations
        if self.categories:
            states = self.categories.states(rows)
            for move, k in zip(groups, chosen[len(numbers) :], strict=True):
                states[:, move.place] = int(move.nearest[k])
            rows = self.categories.with_states(rows, states)
        return rows.view(-1, *self.shape)

    def _allowed(self, x: Tensor, rows: Tensor, level: int) -> Tensor | None:
        """The first that lies inside the threat. Rounding may have put a whole number just beyond its limit."""
        domain, x = self.grid.domain, x.expand_as(rows)
        rows = domain.with_categories_of(rows, rows.clamp(*self.grid.ball.box(domain, x)))
        inside = self.grid.contains(rows, x, level)
        return rows[inside][:1] if inside.any() else None

    def _every_value(self, numbers: list[_Move], chosen: np.ndarray) -> tuple[list[np.ndarray], bool]:
        """(values of each chosen cell for the user's rule to try, whether those are all that it has)."""
        spans = [
            (move.lows[k], move.highs[k], self.steps.get(move.place)) for move, k in zip(numbers, chosen, strict=False)
        ]
        counts = [round((high - low) / step) + 1 if step else math.inf for low, high, step in spans]
        if is_all := math.prod(counts) <= _MOST_ROWS:
            most = _MOST_ROWS
        else:
            most = max(1, min(_REAL_VALUES, int(_MOST_ROWS ** (1 / len(spans)))))
        sizes = [int(min(count, most)) for count in counts]
        values = [np.linspace(low, high, size) for (low, high, _), size in zip(spans, sizes, strict=True)]
        return [
            low + ((own - low) / step).round() * step if step else own
            for own, (low, _, step) in zip(values, spans, strict=True)
        ], is_all
