"""A table's constraints, from the kinds of its columns and from what the user says of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.core.code_digest import code_digest
from rsbench.core.constraints import Categories, Constraint, EmptyCells, OneWay, Rule, WholeNumbers
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError, listed, unknown
from rsbench.core.user_code import load_function, users_code
from rsbench.data.dataset import Dataset, RowRules
from rsbench.data.layout import EVERY_COLUMN, Column, Layout
from rsbench.data.units import OwnUnits

_FEWEST_ROWS = 20  # that show columns to be one-hot


def users_rule(valid: str | Callable[[Any], Any], units: OwnUnits, shape: tuple[int, ...]) -> Rule:
    """``valid`` gets the rows in the form in which the user gave them."""
    function = load_function(valid, "valid")[0] if isinstance(valid, str) else valid

    def accepts(points: Tensor) -> Tensor:
        assert units.layout
        rows = units.layout.rows(units(points.cpu().view(-1, *shape), torch.float64))
        with users_code("Calling --valid with a table of rows"):
            answers = np.asarray(function(rows))
        if answers.shape != (len(rows),) or answers.dtype != bool:
            raise InputError(
                f"--valid must return True or False for each of the {len(rows)} rows that it is given, and it returns "
                f"{answers.dtype} of shape {answers.shape}."
            )
        return torch.tensor(answers)

    return Rule(code_digest(function), accepts)


@dataclass
class PossibleRows:
    dataset: Dataset
    layout: Layout
    rules: RowRules

    def __post_init__(self) -> None:
        scale, layout = self.dataset.scale, self.layout
        kept = scale.varies if scale else np.ones(len(layout.features), bool)
        self.columns = dict(zip(layout.names, layout.columns, strict=True))
        places = kept.cumsum() - 1
        self.places = {
            name: [int(places[k]) for k in own if kept[k]]
            for name, own in zip(layout.names, layout.places, strict=True)
        }
        """Of each column's features in a sample, which lacks the constant ones."""
        self.steps = 1 / np.array(scale.record[1])[kept] if scale else np.ones(len(kept))
        self._check_rules()

    def _named(self, names: Sequence[str], flag: str) -> list[Column]:
        if strange := [name for name in names if name not in self.columns]:
            raise unknown(f"column in {flag}", strange[0], self.columns)
        return [self.columns[name] for name in names]

    def features_of(self, names: Sequence[str], flag: str) -> set[int]:
        return {place for column in self._named(names, flag) for place in self.places[column.name]}

    def _check_rules(self) -> None:
        rules, grouped = self.rules, [name for group in self.rules.one_hot for name in group]
        real = [name for name in rules.real if name != EVERY_COLUMN]
        self._named(grouped, "--one-hot")
        self._named(rules.categorical, "--categorical")
        for flag, names in {"--only-up": rules.only_up, "--only-down": rules.only_down, "--real": real}.items():
            if wrong := [one.name for one in self._named(names, flag) if not one.is_number or one.name in grouped]:
                raise InputError(f"{flag} takes columns of numbers, and {wrong[0]!r} is a category. Leave it out.")
        if both := sorted({*rules.only_up} & {*rules.only_down}):
            raise InputError(f"{both[0]!r} is in both --only-up and --only-down. To keep it as it is, give --fixed.")
        if twice := [name for name in grouped if grouped.count(name) > 1]:
            raise InputError(f"{twice[0]!r} comes twice in --one-hot. A column belongs to one category.")

    @cached_property
    def _rows(self) -> Tensor:
        splits = filter(None, (self.dataset.test, self.dataset.train, self.dataset.validation))
        return torch.cat([split.images().flatten(1) for split in splits])

    @cached_property
    def _units(self) -> OwnUnits:
        return OwnUnits(
            self.dataset.scale.record if self.dataset.scale else None, self.dataset.given_values, self.layout
        )

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        return dict(zip(self.columns, self._units(self._rows, torch.float64).numpy().T, strict=True))

    def _is_binary(self, name: str) -> bool:
        return not self.columns[name].values and bool(np.isin(self._numbers[name], (0, 1)).all())

    def _total(self, names: Sequence[str]) -> np.ndarray:
        return np.sum([self._numbers[name] for name in names], axis=0)

    def _evident_groups(self) -> Iterator[tuple[str, ...]]:
        """Neighbouring 0/1 columns of which exactly one is 1 in every row, as `pandas.get_dummies` makes them."""
        rules, run = self.rules, list[str]()
        taken = {*rules.only_up, *rules.only_down, *(name for group in rules.one_hot for name in group)}
        for name, column in self.columns.items() if len(self._rows) >= _FEWEST_ROWS else ():
            is_whole = column.is_whole or column.is_boolean
            run = [*run, name] if is_whole and name not in taken and self._is_binary(name) else []
            while run and self._total(run).max() > 1:
                run.pop(0)
            if len(run) > 1 and self._total(run).min() == 1:
                yield tuple(run)
                run = []

    @cached_property
    def _categories(self) -> dict[tuple[str, ...], bool]:
        """The columns of each, and whether it is a value that all its features are 0."""
        groups: dict[tuple[str, ...], bool] = {}
        for group in (*self.rules.one_hot, *self._evident_groups()):
            if wrong := [name for name in group if not self._is_binary(name)]:
                raise InputError(
                    f"--one-hot takes columns of 0 and 1, and {wrong[0]!r} holds other values. For one column of "
                    "codes, give --categorical."
                )
            total = self._total(group)
            if total.max() > 1:
                raise InputError(
                    f"{listed(group)} are no one-hot category: {(total > 1).sum()} rows have a 1 in several of them. "
                    "Give each category as a list of its own in --one-hot."
                )
            groups[group] = bool(total.min() == 0)
        grouped = {name for group in groups for name in group}
        alone = [one for name, one in self.columns.items() if not one.is_number and name not in grouped]
        return groups | {(one.name,): one.is_boolean and bool(self._numbers[one.name].min() == 0) for one in alone}

    @property
    def are_constrained(self) -> bool:
        return not self.layout.is_plain or any(value for name, value in vars(self.rules).items() if name != "real")

    def constrained(self, domain: Domain) -> tuple[Domain, str]:
        """And a note of what may move."""
        rules, frozen, occurs = self.rules, set(domain.fixed), (self._rows > 0.5).any(0).tolist()
        features = {names: [k for name in names for k in self.places[name]] for names in self._categories}
        groups = {names: tuple(k for k in own if occurs[k]) for names, own in features.items() if not frozen & {*own}}
        groups = {names: own for names, own in groups.items() if rules.swaps and len(own) + self._categories[names] > 1}
        if rules.swaps and not groups:
            raise InputError(
                f"--swaps changes categories, and {self.dataset.name} has none that may change. Name columns of codes "
                "in --categorical, and 0/1 columns that belong together in --one-hot."
            )
        frozen.update(*features.values())
        gaps = [self.places[name] for name, column in self.columns.items() if column.filler is not None]
        frozen.update(own[-1] for own in gaps)
        moving = {name: own[0] for name, own in self.places.items() if own and own[0] not in frozen}
        whole = tuple(place for name, place in moving.items() if self.columns[name].is_whole)
        up, down = (
            tuple(moving[name] for name in names if name in moving) for names in (rules.only_up, rules.only_down)
        )
        pairs = [own for own in gaps if len(own) > 1]
        baselines = tuple(self._categories[names] for names in groups)
        constraints: list[Constraint] = [Categories(tuple(groups.values()), baselines, rules.swaps)]
        if up or down:
            constraints.append(OneWay(up, down))
        if pairs:
            constraints.append(EmptyCells(*zip(*pairs, strict=True)))
        if whole:
            constraints.append(WholeNumbers(whole, tuple(self.steps[[*whole]].tolist())))
        if rules.valid:
            constraints.append(self._rule(rules.valid))
        return replace(domain, fixed=tuple(sorted(frozen)), constraints=(*constraints,)), self._note(moving, [*groups])

    def _rule(self, valid: str | Callable[[Any], Any]) -> Rule:
        rule, test = users_rule(valid, self._units, self.dataset.shape), self.dataset.test
        assert rule.accepts
        if len(wrong := test.index[~rule.accepts(test.images()).numpy()]):
            raise InputError(
                f"--valid rejects {len(wrong)} rows of {self.dataset.name} as they are, such as row {wrong.min()}. "
                "Mend the rule, or remove those rows."
            )
        return rule

    def _note(self, moving: dict[str, int], groups: list[tuple[str, ...]]) -> str:
        rules, swapped = self.rules, [name for names in groups for name in names]
        parts = {
            "These columns may move by whole numbers": [name for name in moving if self.columns[name].is_whole],
            "These columns may move by any amount": [name for name in moving if not self.columns[name].is_whole],
            "These may only rise": rules.only_up,
            "These may only fall": rules.only_down,
            f"Up to {rules.swaps} of these categories may change": ["|".join(names) for names in groups],
            "These features never move": [name for name in self.columns if name not in (*moving, *swapped)],
        }
        notes = [f"{words}: {listed(names)}." for words, names in parts.items() if names]
        if any(np.isnan(numbers).any() for numbers in self._numbers.values()):
            notes.append("Empty cells stay empty.")
        if rules.valid:
            notes.append("Only rows that your own rule accepts count.")
        return " ".join(notes)
