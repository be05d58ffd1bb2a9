"""``rsbench regress``. A unit is one model on one split."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.digest import digest
from rsbench.core.domain import Domain
from rsbench.core.errors import unknown
from rsbench.core.seeds import derive_seed, make_generator, seeded
from rsbench.data.regression import RegressionSplit, RegressionTable, load_regression
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.units import Unit
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.stage import Stage
from rsbench.regression.attack import RUNS, deviate
from rsbench.regression.competitors import REGRESSORS, Regressor
from rsbench.regression.training import RegressionRecipe, fit
from rsbench.report.regression import Regression, regression_figures
from rsbench.runners.options import CompetitorOptions
from rsbench.storage import keys
from rsbench.storage.store import Card
from rsbench.tasks import REGRESSION

log = logging.getLogger(__name__)
_TIMED_STEPS = 50
_ROWS_LIKE_A_STEP = 1000  # below this many, a pass takes as long as the calls that make it


class RegressStage(Stage):
    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        settings = self.settings
        self.names = settings.regress_model or [*REGRESSORS]
        if strange := set(self.names) - REGRESSORS.keys():
            raise unknown("regression model", min(strange), REGRESSORS)
        self.options = CompetitorOptions(settings.regress_options, REGRESSORS)
        self.grid = replace(grid := settings.grid(), domain=Domain.of("table")).at(*filter(None, grid.eps))
        epochs = settings.epochs if "epochs" in settings.model_fields_set else None
        self.recipe = RegressionRecipe(epochs, settings.train_batch_size, settings.learning_rate)
        self.split = lru_cache(1)(lambda number: self.table.split(number, settings.test_share or 0))

    def needs(self) -> Needs:
        return Needs(competitors=())

    @cached_property
    def table(self) -> RegressionTable:
        settings = self.settings
        table = load_regression(settings.data, settings.target, settings.ignore, settings.decimal, settings.keep)
        return table.with_whole_numbers(settings.real)

    def check(self) -> None:
        for number in range(self.settings.regress_splits):
            self.split(number)
        self.grid.check(tuple(self.split(0).x_test.shape[1:]), "table", self.grid.domain)

    def units(self) -> Iterator[Unit]:
        for slot in ((name, number) for number in range(self.settings.regress_splits) for name in self.names):
            is_stored, cost = partial(self._is_stored, *slot), partial(self._estimate, *slot)
            yield Unit("regress {} (split {})".format(*slot), partial(self._measure, *slot), (), is_stored, cost)

    def _keys(self, name: str, number: int) -> tuple[str, str]:
        """Of the weights, and of what is measured of them."""
        split, options = self.split(number), self.options.of(name).model_dump()
        weights = keys.regressor(name, options, asdict(self.recipe), number, [split.x_train, split.y_train])
        attack = self.settings.norm, [*map(str, self.grid.eps)], self.settings.steps
        return weights, keys.regression_result(weights, [split.x_test, split.y_test], attack, split.domain.recorded())

    def _is_stored(self, name: str, number: int) -> bool:
        return self.context.store.get(keys.REGRESSION, self._keys(name, number)[1]) is not None

    def _untrained(self, name: str, split: RegressionSplit) -> Regressor:
        return REGRESSORS[name](split.x_train.shape[1], self.options.of(name)).to(self.context.device)

    def _train(self, name: str, number: int) -> tuple[Card, dict[str, Tensor]]:
        log.info("Training %s on split %d.", name, number)
        split, device = self.split(number), self.context.device
        with seeded(derive_seed("regress", name, number), device):
            model = self._untrained(name, split)
            held_out = fit(model, split.x_train.to(device), split.y_train.float().to(device), self.recipe)
        return {"model": name, "split": number, "held_out_nll": held_out}, model.state_dict()

    def _test(self, name: str, number: int) -> tuple[Card, dict[str, Tensor]]:
        """In standardised units. ``worst`` is [n, 1 + E, 2], the columns of `Deviation` from ε = 0 up."""
        split, context = self.split(number), self.context
        entry = context.store.get_or_put(
            keys.REGRESSORS, self._keys(name, number)[0], partial(self._train, name, number)
        )
        with seeded(0):
            model = self._untrained(name, split)
        model.load_state_dict(entry.tensors)
        deployed, x = (
            DeployedModel(model.eval().requires_grad_(False), 1, context.batcher),
            split.x_test.to(context.device),
        )
        targets = split.y_test.to(x.device, torch.float32 if x.is_mps else torch.float64)
        goal = REGRESSION.goal(deployed, x, targets)
        arguments = (
            replace(self.grid, domain=split.domain),
            self.settings.attack_config,
            make_generator("regress", number),
        )
        attacked = run_attack(Attack("deviate", deviate, goal=goal), deployed, x, targets, *arguments).values
        found = model.predictive(context.batcher.map(lambda part: (deployed.outputs(part),), x)[0])
        assert goal.start is not None
        tensors = {"mean": found.mean, "half_width": found.half_width(), "nll": found.nll(split.y_test)}
        tensors |= {"aleatoric": found.aleatoric, "epistemic": found.epistemic}
        return {}, tensors | {"worst": torch.cat([goal.start[:, None], attacked], dim=1)}

    def _measure(self, name: str, number: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        key, split = self._keys(name, number)[1], self.split(number)
        found = self.context.store.get_or_put(keys.REGRESSION, key, partial(self._test, name, number)).tensors
        unit, mean, half = split.unit, split.centre + split.unit * found["mean"], split.unit * found["half_width"]
        rows = {"index": split.test_rows, "target": self.table.targets[split.test_rows], "mean": mean}
        rows |= {"low95": mean - half, "high95": mean + half}
        rows |= {f"{kind}_std": unit * found[kind].sqrt() for kind in ("aleatoric", "epistemic")}
        metrics = [(0.0, "nll", found["nll"].mean() + math.log(unit)), (0.0, "width95", 2 * half.mean())]
        for eps, worst in zip([0.0, *map(float, self.grid.eps)], found["worst"].unbind(1), strict=True):
            measures = REGRESSION.metrics(worst * torch.tensor([unit, 1.0], dtype=worst.dtype))
            metrics += [(eps, name, value) for name, value in measures.items()]
        about = {"dataset": self.table.name, "model": name, "split": number}
        measured = [about | {"eps": eps, "metric": metric, "value": float(value)} for eps, metric, value in metrics]
        return pd.DataFrame(measured), pd.DataFrame(about | rows)

    def _estimate(self, name: str, number: int) -> Iterator[CostEstimate]:
        """Of all splits at once. A step of the attack is taken to cost what one of training does, for each batch."""
        left = 0 if number else sum(not self._is_stored(name, k) for k in range(self.settings.regress_splits))
        if left:
            split, device, size = self.split(0), self.context.device, self.recipe.batch_size
            x, y = split.x_train.to(device), split.y_train.float().to(device)
            with seeded(0, device):
                for steps in (1, _TIMED_STEPS):  # the first call of Adam imports much
                    model, started = self._untrained(name, split), time.perf_counter()
                    fit(model, x[:size], y[:size], replace(self.recipe, epochs=steps))
            each, weights = (
                (time.perf_counter() - started) / _TIMED_STEPS,
                4 * sum(map(torch.numel, model.parameters())),
            )
            queries, rows = 2 * len(self.grid) * self.settings.steps, RUNS * len(split.x_test)
            steps = self.recipe.steps(len(x))
            passes, calls = 2 * (steps * size + queries * rows), steps + queries * (1 + rows // _ROWS_LIKE_A_STEP)
            yield CostEstimate(
                self.name, name, None, f"{left} splits", left * passes, left * calls * each, 2**24, left * weights
            )

    def tabulate(self, values: Sequence[tuple[pd.DataFrame, pd.DataFrame]]) -> Regression:
        measured, rows = (pd.concat(tables) for tables in zip(*values, strict=True))
        measured = measured.sort_values(["model", "split", "eps", "metric"], ignore_index=True)
        return Regression(
            measured, rows.sort_values(["model", "split"], kind="stable", ignore_index=True), self.settings.norm
        )

    def figures(self, result: Regression) -> dict[str, bytes]:
        return regression_figures(result)

    def about_data(self) -> dict[str, Any]:
        table = self.table
        content = digest([torch.tensor(table.values), torch.tensor(table.targets)])
        return {
            "name": table.name,
            "kind": "table",
            "features": table.features,
            "rows": len(table.targets),
            "hash": content,
        }
