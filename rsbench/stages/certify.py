"""``rsbench certify``. It attacks first, and then tries to prove what is left."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from rsbench.attacks.ledger import Record
from rsbench.attacks.registry import ATTACKS
from rsbench.certification.choice import prover_for
from rsbench.certification.prover import METHODS
from rsbench.certification.smoothing import FAILURE, certified_radius
from rsbench.certification.trace import NotCertifiable
from rsbench.core.errors import InputError
from rsbench.execution.throughput import Workload
from rsbench.execution.units import Unit
from rsbench.models.competitor import Role
from rsbench.models.competitors.cnn import CNN
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.preflight import check_accuracy, warning_notes
from rsbench.pipeline.stage import EvaluationStage
from rsbench.report.certified import Bracket, Certification, bracket_figure, tabulate_certified
from rsbench.report.results import tabulate
from rsbench.runners.attacks import AttackRunner
from rsbench.runners.proofs import prove, smooth
from rsbench.stages.attack import estimate_attacks
from rsbench.threats import L2, NORMS, ThreatGrid

log = logging.getLogger(__name__)
_FIRST_ATTACKS = [ATTACKS["adaptive"]]
_CHECKED = 4  # samples, before any long work
_USUAL = ("cnn", "rsnn", "edl")
_SMOOTHING = "Randomised smoothing takes any model, and certifies a smoothed one: --norm l2 --smoothing 0.25."


class CertifyStage(EvaluationStage):
    """Unless it is given others, it takes the run's own grid and samples, so that the stored attacks serve it too."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        settings, self.sigma = self.settings, self.settings.smoothing
        self.grid, self.limit = settings.grid(settings.certify_eps), settings.certify_limit or settings.limit
        self.grid = self.grid.at(Fraction(0), *self.grid.eps)
        self.require(_FIRST_ATTACKS, self.grid)
        if self.sigma and self.grid.norm is not L2:
            raise InputError("Randomised smoothing certifies in L2 only. Add --norm l2, or give --smoothing 0.")
        if self.sigma and settings.swaps:
            raise InputError("Randomised smoothing proves nothing of swapped categories. Leave out --swaps.")
        if self.grid.norm.order is None and not self.grid.norm.takes_text:
            known = ", ".join(name for name, norm in NORMS.items() if norm.order is not None)
            raise InputError(f"rsbench has no bounds under {settings.norm}. --norm may be {known}.")
        if not self.grid.eps[-1]:
            raise InputError("Certifying needs an ε above 0. Give one, such as --eps 2/255.")

    def needs(self) -> Needs:
        names, registry = self.command.competitors, self.command.registry
        names = [one for one in names if self.settings.model or one in _USUAL or registry[one].file]
        noise = {"train_noise": self.sigma} if self.sigma and self.settings.train_noise is None and names else {}
        return replace(super().needs(), competitors=names, settings=noise)

    @cached_property
    def _refused(self) -> dict[str, str]:
        """Before any training. The models that can be bounded go on without those that cannot."""
        context, refused = self.context, {}
        for (name, seed), dataset in {} if self.sigma else context.datasets().items():
            if name in context.competitors:
                like = CNN.name if context.registry[name].uses_focal_sets else name  # its sets are not chosen yet
                model: Any = context.checkpoints.untrained(Role(like, like), seed).eval()
            else:
                model = next(one for one in context.externals if one.name == name).load()
            try:
                prover_for(model, dataset.test[:_CHECKED], replace(self.grid, domain=dataset.domain), context.device)
            except NotCertifiable as error:
                refused[name] = str(error)
        if refused.keys() == {name for name, _ in context.datasets()}:
            raise _refusal(refused, self.grid)
        for name, why in refused.items():
            context.failures[name] = InputError(f"It cannot be certified: {why}.")
            log.warning("%s is left out. %s", name, context.failures[name])
        return refused

    def units(self) -> Iterator[Unit]:
        _ = self._refused
        return super().units()

    def _row_name(self, name: str) -> str:
        return name + ("+smoothing" if self.sigma else "")

    def measure(self, runner: AttackRunner) -> tuple[Bracket, Record | None]:
        model, test = runner.model, runner.test
        who = self._row_name(model.name), model.seed, test.index, test.labels.numpy()
        if self.sigma:
            radius, broken = smooth(runner, self.sigma, self.settings.smoothing_draws)
            return Bracket(*who, radius, np.full(len(test), "smoothing"), broken, np.full(len(test), "pgd")), None
        if not self.command.refreshed:
            log.info("Attacking and then certifying %s (seed %d).", model.name, model.seed)
            check_accuracy(runner, runner.clean().wrong)
            runner.record(_FIRST_ATTACKS)
            try:
                prove(runner, self.settings.timeout)
            except NotCertifiable as error:
                raise _refusal({model.name: str(error)}, self.grid) from error
        record = runner.read(_FIRST_ATTACKS)
        proved = np.where(record.wrong, -1, record.proved), np.array(METHODS)[record.proved_by]
        return Bracket(*who, *proved, record.ledger.eps, record.ledger.by), record

    def estimate(self, runner: AttackRunner, workload: Workload) -> str:
        if self.sigma:
            workload.add(self.settings.smoothing_draws, len(runner.test))
            return "smoothing"
        count = estimate_attacks(runner, self.context.seen, _FIRST_ATTACKS, workload)
        workload.add(1, left := int(np.isnan(runner.read([]).proved).sum()) if runner.model.key else len(runner.test))
        return (
            f"{count} attacks of a shard; beyond this time, up to {self.settings.timeout:g} s for each of {left} proofs"
        )

    def tabulate(self, values: Sequence[tuple[Bracket, Record | None]]) -> Certification:
        settings, records = self.settings, [record for _, record in values if record]
        attacks = tabulate(self.dataset.name, settings.norm, self.grid.eps, records, ()) if records else None
        found = tabulate_certified(settings.norm, self.grid.eps, [one for one, _ in values], attacks)
        notes = warning_notes(self.context)
        if self.sigma:
            draws = settings.smoothing_draws
            notes.append(
                f"These are the smoothed models, with σ = {self.sigma:g}; nothing is proved of the models themselves. "
                f"Each certificate and each break may be false with a probability of {FAILURE:g}. {draws:,} draws "
                f"certify up to ε = {certified_radius(draws, draws, self.sigma):.3g}."
            )
        elif found.certified["undecided"].any():
            notes.append(
                f"Undecided samples were neither broken nor proved, in up to {settings.timeout:g} s each. A longer "
                "--timeout, or --effort thorough, may narrow the bracket."
            )
        return replace(found, notes=tuple(self.command.refreshed.get("notes") or notes))

    def refresh(self) -> Any:
        self.publish(result := self.tabulate([self.measure(self.runner(*slot)) for slot in self.context.datasets()]))
        return result

    def models(self) -> list[Any]:
        _ = self._refused
        return super().models()

    def figures(self, result: Certification) -> dict[str, bytes]:
        return bracket_figure(result.certified)

    def record(self, result: Certification) -> dict[str, Any]:
        models = [self.runner(*slot).listed() for slot in self.context.datasets()]
        models = [one | {"name": self._row_name(one["name"])} for one in models]
        found = {"models": models, "test": models[0]["test"], "notes": result.notes, "smoothing": self.sigma}
        return super().record(result) | found


def _refusal(refused: dict[str, str], grid: ThreatGrid) -> InputError:
    reasons = [f"{name} cannot be certified: {why}." for name, why in refused.items()]
    return InputError(" ".join(reasons if grid.norm.takes_text else [*reasons, _SMOOTHING]))
