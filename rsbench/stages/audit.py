"""``rsbench audit``. Its attacks go through the store, so they enter the ledger."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.ledger import WORST_CASE, AttackRecord
from rsbench.attacks.oracle import EOT_DRAWS
from rsbench.attacks.registry import ATTACKS
from rsbench.core.deadline import TimeUp
from rsbench.core.errors import InputError, summary
from rsbench.core.seeds import make_generator
from rsbench.execution.throughput import Workload
from rsbench.execution.units import Unit
from rsbench.masking.ablation import SAMPLES, Ablation
from rsbench.masking.checks import SIMPLER
from rsbench.masking.control import CONTROL
from rsbench.masking.evidence import CONVENTIONAL, Attacked, Evidence, most_wrong
from rsbench.masking.examination import PATHS, Examiner
from rsbench.masking.verdict import collapsed, cut_short, failure, inconclusive, verdict_on, with_proofs
from rsbench.models.external.examine import Unfit
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.preflight import check_accuracy, warning_notes
from rsbench.pipeline.stage import EvaluationStage
from rsbench.report.audit import TO_TRAIN, Audit, ModelAudit, tabulate_audit
from rsbench.report.audit_figure import audit_figure
from rsbench.report.notes import unfinished
from rsbench.report.statistics import is_collapsed
from rsbench.report.tables import CERTIFIED, read_table
from rsbench.runners.advice import robust_training_command
from rsbench.runners.attacks import AttackRunner
from rsbench.stages.attack import estimate_attacks

log = logging.getLogger(__name__)
AUDIT_ATTACKS = [*(ATTACKS[name] for name in (*CONVENTIONAL, *SIMPLER, "adaptive")), CONTROL]
DEFAULT_IMAGES = 500
_CHECK_PASSES, _PLANTED_PASSES = 25, 6000  # for each sample; for the planted-example test


class AuditStage(EvaluationStage):
    """Unless it is given others, it takes the run's own grid and shards, so that the stored attacks serve it too."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        settings, alone, earlier = self.settings, command.name == name, command.refreshed
        given = self.grid.eps if settings.eps or not alone or "attack" in command.request.folder.stages else ()
        asked = settings.grid(settings.audit_eps).eps if settings.audit_eps else given
        self.grid = self.grid.at(
            Fraction(0), *map(Fraction, earlier.get("eps") or asked or [self.grid.norm.default_eps])
        )
        whole_shards = math.ceil(DEFAULT_IMAGES / settings.shard_size) * settings.shard_size
        self.limit = settings.audit_limit or min(whole_shards, settings.limit or whole_shards)
        if alone and not self.grid.is_ball:
            raise InputError(f"The audit examines gradient attacks, and --norm {settings.norm} has none. Use attack.")
        if alone or self.applies:
            self.require(AUDIT_ATTACKS, self.grid)
        if alone and not self.grid.eps[-1]:
            raise InputError("The audit needs an ε above 0. Give one, such as --eps 8/255.")

    def needs(self) -> Needs:
        is_alone = self.command.name == self.name or self.command.refreshed
        return replace(super().needs(), skipped_errors=(InputError,) if is_alone else (Unfit,))

    @property
    def applies(self) -> bool:
        return self.grid.eps[-1] > 0 and self.grid.is_ball

    def units_of(self, name: str, seed: int, needs: Sequence[Unit]) -> Iterator[Unit]:
        """After the model's attacks, some of which it shares."""
        attacks = [unit for unit in self.context.planned if unit.label.startswith(f"attack {name} (seed {seed}),")]
        return super().units_of(name, seed, [*needs, *attacks])

    def runner(self, name: str, seed: int) -> AttackRunner:
        """Against a random model that may mask gradients, Square finds little, so its queries count as passes."""
        runner = super().runner(name, seed)
        if runner.model.random and not runner.model.trusted_gradients:
            runner.config = replace(runner.config, queries=math.ceil(runner.config.queries / EOT_DRAWS))
        return runner

    def measure(self, runner: AttackRunner) -> ModelAudit:
        """Whatever a user's model throws becomes its verdict, so that the other models are still audited."""
        model = runner.model
        log.info("Auditing %s (seed %d).", model.name, model.seed)
        try:
            return self._advised(_audit(runner, self.command.name == self.name))
        except TimeUp:
            return ModelAudit(model.name, model.seed, cut_short(runner.read([]), self.grid.eps[-1]))
        except Exception as error:
            if model.is_competitor or isinstance(error, OSError | InputError):
                raise
            log.debug("The audit of %s failed.", model.name, exc_info=True)
            return ModelAudit(model.name, model.seed, failure(f"It stopped with {summary(error)}"))

    def _advised(self, audit: ModelAudit) -> ModelAudit:
        if (
            not audit.evidence
            or audit.model not in self.context.competitors
            or self.context.registry[audit.model].methods
        ):
            return audit
        eps, options = self.grid.eps[audit.evidence.attacked.level], self.context.checkpoints.options
        remedy = (
            f"{audit.verdict.remedy} {TO_TRAIN} {robust_training_command(self.settings, options, audit.model, eps)}"
        )
        return replace(audit, verdict=replace(audit.verdict, remedy=remedy))

    def estimate(self, runner: AttackRunner, workload: Workload) -> str:
        runs = *_further_runs(runner, -1), (runner, AUDIT_ATTACKS)
        count = sum(estimate_attacks(one, self.context.seen, attacks, workload) for one, attacks in runs)
        workload.add(_CHECK_PASSES, len(runner.test))
        workload.passes += _PLANTED_PASSES
        return f"{count} attacks of a shard, the checks"

    def tabulate(self, values: Sequence[ModelAudit]) -> Audit:
        failed = [(name, failure(str(error))) for name, error in self.context.failures.items()]
        self._audits = [*values, *(ModelAudit(name, seed, why) for name, why in failed for seed in self.settings.seeds)]
        n = len(self.dataset.test[: self.limit])
        records = [audit.evidence.attacked.record for audit in values if audit.evidence]
        notes = warning_notes(self.context)[len(failed) :] + [
            f"{one.model}: {note}" for one in records for note in unfinished([one])
        ]
        return tabulate_audit(
            self.dataset.name, self.settings.norm, self.grid.eps, n, self._audits, notes, self.settings.claimed
        )

    def refresh(self) -> Any:
        """Its verdicts rest on the ledger and the proofs, so it runs again if those change. Its attacks are stored."""
        table = read_table(self.context.folder.path / "audit" / "accuracy.csv")
        for (name, seed), rows in table[table["attack"] == WORST_CASE].groupby(["model", "seed"]):
            record = self.runner(name, seed).read([])
            proved, left = record.certified(self.grid.eps), (~record.ledger.broken(self.grid.eps)).sum(0)
            if [*left] != [*rows["correct"]] or not (
                proved is None or np.allclose(proved, rows.get(CERTIFIED, np.nan))
            ):
                return self.run()
        return None

    def figures(self, result: Audit) -> dict[str, bytes]:
        return audit_figure(self._audits, self.grid.eps, self.settings.norm)

    def record(self, result: Audit) -> dict[str, Any]:
        models = [self.runner(audit.model, audit.seed).listed() for audit in self._audits if audit.evidence]
        return super().record(result) | {
            "models": models,
            "test": models[0]["test"] if models else None,
            "notes": result.notes,
        }


def _further_runs(runner: AttackRunner, level: int) -> list[tuple[AttackRunner, list[Attack]]]:
    """Those that serve only the checks: PGD with twice the steps, and at twice ε and with no bound on ε."""
    grid, eps = runner.grid, runner.grid.eps[level]
    widest = Fraction(math.ceil(runner.positive.widest(runner.dataset.shape)))
    longer = replace(runner, grid=grid.at(eps), config=replace(runner.config, steps=2 * runner.config.steps))
    wider = replace(runner, grid=grid.at(min(2 * eps, widest), widest))
    return [(longer, [ATTACKS["pgd"]]), (wider, [ATTACKS[name] for name in CONVENTIONAL])]


def _attacked(runner: AttackRunner) -> tuple[Attacked, list[AttackRecord]]:
    """At the ε where the reported figure is most wrong, and the further runs there. Those may move that ε."""
    grid, level = runner.grid.eps, None
    attacked = most_wrong(runner.record(AUDIT_ATTACKS), grid)
    while attacked.level != level:
        further = _further_runs(runner, level := attacked.level)
        longer, wider = (other.record(attacks).attacks for other, attacks in further)
        attacked = most_wrong(runner.record(AUDIT_ATTACKS), grid)
    can_double = grid[attacked.level] < further[1][0].grid.eps[-1]
    doubled = {name: ~wider[name].broken[:, 0] for name in CONVENTIONAL if can_double}
    unbounded = {name: ~wider[name].broken[:, -1] for name in CONVENTIONAL}
    attacked = replace(attacked, longer=~longer["pgd"].broken[:, 0], doubled=doubled, unbounded=unbounded)
    return attacked, [*longer.values(), *wider.values()]


def _audit(runner: AttackRunner, is_alone: bool) -> ModelAudit:
    model, clean = runner.model, runner.clean()
    check_accuracy(runner, clean.wrong)
    if is_collapsed(clean.predictions, clean.labels):
        return ModelAudit(model.name, model.seed, collapsed(clean))
    if runner.settings.time_limit:
        runner.record([CONTROL])  # the cheapest attack that masking does not stop
    attacked, runs = _attacked(runner)
    earlier = model.calls.forwards if is_alone else 0
    eps = runner.grid.eps[attacked.level]

    def images(chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        for shard in runner.shards:
            if len(rows := np.flatnonzero(chosen[shard.rows])):
                yield shard.rows.start + rows, *runner.pixels(shard.split[rows])

    started, counter = time.perf_counter(), QueryCounter(0, runner.workspace.device)
    generator = make_generator(model.seed, "audit")
    examiner = Examiner(runner.deployed, attacked, runner.positive.at(eps), runner.config, generator, counter)
    symptoms, planted = examiner.symptoms(images(attacked.right)), examiner.planted(*next(images(attacked.right))[1:])
    shown = next(rows for rows in (attacked.missed, attacked.right & ~attacked.unbroken, attacked.right) if rows.any())
    path, loaded = examiner.path(*(part[:PATHS] for part in next(images(shown))[1:])), runner.deployed.model
    traits = loaded.gives_probabilities, loaded.random, loaded.depends_on_batch and not loaded.random
    found = examiner.selection and examiner.selection.proposals
    evidence = Evidence(
        attacked, symptoms, planted, path, *traits, bool(found and found.inner_steps), bool(found and found.votes)
    )

    def ablation() -> Ablation:
        _, x, labels = zip(*images(attacked.missed & (attacked.missed.cumsum() <= SAMPLES)), strict=True)
        return examiner.ablation(torch.cat(x), torch.cat(labels))

    verdict = verdict_on(evidence, ablation)
    cost = (
        earlier + counter.forwards + sum(run.forwards for run in runs),
        counter.backwards + sum(run.backwards for run in runs),
        time.perf_counter() - started + sum(run.seconds for run in runs),
    )
    if error := model.examined and model.examined[1].gradient_error:  # no fault of the model's gradients
        why = f"PyTorch fails to give the model's gradient ({error}), so PGD stands still."
        cause = inconclusive("no usable gradient", why, "Mend that, or try --device cpu, and audit it again.")
        verdict = replace(cause, reported=verdict.reported, corrected=verdict.corrected, checks=verdict.checks)
    if (proved := attacked.record.certified([eps])) is not None:
        verdict = with_proofs(verdict, float(proved[0]))
    return ModelAudit(model.name, model.seed, verdict, evidence, cost)
