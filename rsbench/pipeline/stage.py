"""The one description of a stage, which local runs, workers, Slurm and ``--dry-run`` all read."""

import logging
import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar

import torch

from rsbench.attacks.attack import Attack
from rsbench.config.fields import Section
from rsbench.config.settings import ADDED_SECTIONS
from rsbench.core.errors import InputError
from rsbench.data.dataset import Dataset
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.throughput import Workload, measure_throughput
from rsbench.execution.units import Unit
from rsbench.inputs.handles import ModelHandle
from rsbench.models.competitor import Role
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.context import Context
from rsbench.pipeline.preflight import check_inputs, check_threat
from rsbench.pipeline.prerequisites import training_unit
from rsbench.pipeline.registry import STAGES
from rsbench.report.tables import eps_label
from rsbench.runners.attacks import AttackRunner
from rsbench.runners.stored_attacks import shards_of
from rsbench.storage.folder import RunFolder
from rsbench.threats import ThreatGrid

log = logging.getLogger(__name__)


class Stage(ABC):
    """Making one reads the settings, and loads nothing."""

    context: Context
    """The planner gives it, once it has the `needs` of all stages."""
    section: ClassVar[type[Section] | None] = None
    """Settings of its own, beyond those of `rsbench.config.sections`."""

    def __init_subclass__(cls) -> None:
        ADDED_SECTIONS.extend(filter(None, [vars(cls).get("section")]))

    def __init__(self, name: str, command: Command) -> None:
        self.name, self.command, self.settings = name, command, command.request.settings
        self.earlier = command.request.folder.stages.get(name, {})
        """Its record in the manifest."""

    def needs(self) -> Needs:
        return Needs()

    @property
    def applies(self) -> bool:
        """Whether ``rsbench run`` includes it with these settings."""
        return True

    def check(self) -> None:
        """Refuses bad input, and writes nothing."""
        if self.context.to_train:
            _ = self.context.checkpoints

    @abstractmethod
    def units(self) -> Iterator[Unit]:
        """The work, with what each piece needs and is likely to cost."""

    @abstractmethod
    def tabulate(self, values: Sequence[Any]) -> Any:
        """The result, from what each unit's work gave."""

    def files(self, result: Any) -> dict[str, bytes]:
        """Its tables, by their place in the run folder."""
        return result.files()

    def figures(self, result: Any) -> dict[str, bytes]:
        """They are drawn only when the tables or the record have changed."""
        return {}

    def record(self, result: Any) -> dict[str, Any]:
        """What the manifest says of it, beside the settings, the data and the device."""
        return {}

    @staticmethod
    def describe(result: Any, folder: RunFolder) -> str:
        """What the command prints."""
        return f"{result}\n\nTables and figures are in {folder.path}"

    def run(self) -> Any:
        result = self.tabulate([value for unit in [*self.units()] if (value := unit.work()) is not None])
        if self.context.folder.is_on_disk:
            self.publish(result)
        return result

    def refresh(self) -> Any:
        """Brings its published files up to date with the ledger, which other stages add to. It attacks nothing."""
        return None

    def publish(self, result: Any) -> None:
        record, files, folder = self.record(result), self.files(result), self.context.folder
        changed = None if folder.holds(self.name, record, files) else files | self.figures(result)
        folder.publish(self.name, self._provenance() | record, changed)

    @property
    def dataset(self) -> Dataset:
        return self.context.data

    def about_data(self) -> dict[str, Any]:
        """What the manifest says of it."""
        context, dataset = self.context, self.dataset
        data = {"name": dataset.name, "shape": dataset.shape, "classes": dataset.n_classes}
        data |= {"kind": dataset.kind} if dataset.kind != "image" else {}
        data |= {"domain": domain} if (domain := dataset.domain.recorded()) else {}
        data |= {"features": layout.features, "layout": layout.recorded()} if (layout := dataset.layout) else {}
        data |= {"scale": dataset.scale.record} if dataset.scale else {}
        data |= {"images": dataset.decoder.framing.words} if dataset.decoder else {}
        if context.trains:
            data |= {"train": context.checkpoints.train.fingerprint, "train_samples": len(context.checkpoints.train)}
        return data

    def _provenance(self) -> dict[str, Any]:
        context = self.context
        name = torch.cuda.get_device_name(context.device) if context.device.type == "cuda" else None
        device: dict[str, Any] = {"type": context.device.type, "name": name, "threads": torch.get_num_threads()}
        device |= {"batch_size": context.batcher.size, "batch_shrunk_from": context.batcher.shrunk_from}
        return {"settings": context.settings.recorded(), "data": self.about_data(), "device": device}


class EvaluationStage(Stage):
    """Measures each model on the first ``limit`` test samples. By default a unit is one model under one seed."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        self.grid, self.limit, self.transfers = self.settings.grid(), self.settings.limit, False

    def needs(self) -> Needs:
        return Needs(surrogate=self.transfers, samples=self.limit or math.inf)

    @abstractmethod
    def measure(self, runner: AttackRunner) -> Any:
        """What is found of ``runner.model``. Long work should go through ``runner.store``, so that it resumes."""

    def estimate(self, runner: AttackRunner, workload: Workload) -> str:
        """Adds the passes that are still to do, and says what they are for. By default, one for each sample."""
        workload.add(1, len(runner.test))
        return self.name

    def check_data(self, dataset: Dataset) -> None:
        """Refuses what is wrong with the data of one of the models."""

    def require(self, attacks: Sequence[Attack], grid: ThreatGrid) -> None:
        """Refuses a grid that has no meaning for the data, and asks for the attacks' surrogate."""
        settings = self.settings
        if settings.bounds and grid.eps[-1] and not (settings.eps or getattr(settings, f"{self.name}_eps", None)):
            raise InputError("With --bounds, ε is in the data's own units, and has no default. Give --eps.")
        self.transfers |= grid.eps[-1] > 0 and any(attack.needs_surrogate for attack in attacks)

    def check(self) -> None:
        context = self.context
        datasets = dict.fromkeys(context.datasets().values())
        super().check()
        for dataset in datasets:
            for shard in shards_of(context, dataset, self.limit, self.settings.shard_size):
                _ = shard.split.fingerprint  # which decodes, and so checks, every image
            self.check_data(dataset)
            check_threat(dataset, self.grid, self.limit)
        _ = context.external_surrogate
        check_inputs(context)
        for model in filter(None, (*context.externals, context.external_surrogate)):
            self.guarded(model.name, partial(context.identify, model))

    @property
    def dataset(self) -> Dataset:
        return next(iter(self.context.datasets().values()))

    def models(self) -> list[ModelHandle]:
        return [self.context.model(*slot) for slot in self.context.datasets()]

    def runner(self, name: str, seed: int) -> AttackRunner:
        model, settings = self.context.model(name, seed), self.settings
        return AttackRunner(self.context, model, self.grid, self.limit, settings.attack_config, settings.shard_size)

    def units(self) -> Iterator[Unit]:
        for name, seed in self.context.datasets():
            roles = ([Role(name, name)] if name in self.context.competitors else []) + [
                self.context.surrogate_role(name)
            ]
            yield from self.units_of(name, seed, [training_unit(self.context, role, seed) for role in roles if role])

    def units_of(self, name: str, seed: int, needs: Sequence[Unit]) -> Iterator[Unit]:
        label, estimate = f"{self.name} {name} (seed {seed})", partial(self._estimate, name, seed)
        yield Unit(
            label, partial(self.guarded, name, lambda: self.measure(self.runner(name, seed))), needs, estimate=estimate
        )

    def guarded(self, name: str, work: Callable[[], Any]) -> Any:
        """None if this model fails, now or earlier, while others go on."""
        try:
            return None if name in self.context.failures else work()
        except Exception as error:
            return self.context.leave_out(name, error)

    def _estimate(self, name: str, seed: int) -> Iterator[CostEstimate]:
        runner = self.runner(name, seed)
        grid = runner.positive if runner.grid.is_ball else None
        throughput = measure_throughput(runner.deployed, runner.test, grid, bool(runner.model.key))
        workload = Workload(throughput, runner.deployed, runner.shards[0].split)
        work = self.estimate(runner, workload)
        if workload.passes:
            yield CostEstimate(self.name, name, seed, work, *workload.totals(), [runner.test])

    def record(self, result: Any) -> dict[str, Any]:
        return {"eps": [*map(str, self.grid.eps)], "models": [model.listed for model in self.models()]}

    def publish(self, result: Any) -> None:
        earlier = self.context.folder.stages.get(self.name)
        super().publish(result)
        if earlier and "eps" in earlier and earlier["data"]["name"] == self.dataset.name:
            self._warn_of_what_has_left(earlier)

    def _warn_of_what_has_left(self, earlier: dict[str, Any]) -> None:
        """The tables show the last command alone."""
        then, slots = earlier["settings"], self.context.datasets()
        listed = [model["name"].removesuffix("+smoothing") for model in earlier["models"]]
        gone, back = [], {}
        if names := set(listed) - {name for name, _ in slots} - self.context.failures.keys():
            gone.append(", ".join(sorted(names)))
            back["--model"] = then["model"] or dict.fromkeys(listed)
        if seeds := {model["seed"] for model in earlier["models"]} - {seed for _, seed in slots}:
            gone.append(f"seeds {', '.join(map(str, sorted(seeds)))}")
            back["--seeds"] = then["seeds"]
        if then["norm"] != self.settings.norm:
            gone.append(f"the norm {then['norm']}")
            back["--norm"] = [then["norm"]]
        if eps := {*map(Fraction, earlier["eps"])} - set(self.grid.eps):
            gone.append(f"ε = {', '.join(map(eps_label, sorted(eps)))}")
            back["--eps"] = earlier["eps"]
        if gone:
            flags = shlex.join(part for flag, values in back.items() for part in (flag, ",".join(map(str, values))))
            warning = "No longer in the tables: %s. Those results stay stored; to list them again, %s with %s."
            log.warning(warning, "; ".join(gone), self.name if self.name in STAGES else self.command.name, flags)

    def run(self) -> Any:
        self.models()  # all training comes first
        return super().run()
