"""``rsbench attack``."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any

from rsbench.attacks.attack import Attack
from rsbench.attacks.ledger import CHECKS
from rsbench.attacks.libraries.own import VERSION_PREFIX
from rsbench.attacks.registry import ATTACKS, aimed, find_attack, find_attacks
from rsbench.attacks.targeted import NEXT, RANDOM, Toward, rule_for
from rsbench.core.deadline import TimeUp
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.data.dataset import Dataset
from rsbench.execution.throughput import Workload
from rsbench.execution.units import Unit
from rsbench.pipeline.command import Command
from rsbench.pipeline.preflight import check_accuracy, warning_notes
from rsbench.pipeline.stage import EvaluationStage
from rsbench.report.figures import accuracy_curves
from rsbench.report.long_tail import accuracy_by_frequency
from rsbench.report.notes import notes_on
from rsbench.report.results import Results, tabulate, with_claim
from rsbench.report.tables import read_table
from rsbench.runners.attacks import FEW_WITNESSES, AttackRunner
from rsbench.runners.examples import saved
from rsbench.runners.stored_attacks import shards_of

log = logging.getLogger(__name__)
_FALLBACK = ATTACKS["adaptive"]
_LEAST_SHARE = 0.25  # of an attack's full cost, which even samples that soon break take


class AttackStage(EvaluationStage):
    """A unit is one shard of one model."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(name, command)
        self.asked = self.settings.attack or [attack.name for attack in find_attacks(None, self.grid.norm)]
        self._untargeted: list[Attack] = []
        if command.refreshed:
            self.transfers = self.grid.eps[-1] > 0 and self.earlier["transfers"]
        else:
            self._untargeted = find_attacks(self.settings.attack, self.grid.norm, command.request.functions)
            if self.settings.toward and not any(attack.takes_target for attack in self._untargeted):
                able = ", ".join(name for name, attack in ATTACKS.items() if attack.takes_target)
                raise InputError(f"--toward can aim none of these attacks. Add one of {able} to --attack.")
        self.require(self._untargeted, self.grid)
        self._bar: Any = None
        self._checks: dict[str, Any] = {}
        self._latest = lru_cache(1)(self.runner)  # one model is in memory at a time

    @cached_property
    def attacks(self) -> list[Attack]:
        """The targeted ones come beside the others, without which the worst case would be far too high."""
        if not (self.settings.toward and self._untargeted):
            return self._untargeted
        rules = {rule_for(self.settings.toward, dataset.class_names) for dataset in self.context.datasets().values()}
        if len(rules) > 1:
            raise InputError(
                f"These models number the class {self.settings.toward!r} differently. Attack each by itself."
            )
        return self._untargeted + [aimed(one, *rules) for one in self._untargeted if one.takes_target]

    def check(self) -> None:
        super().check()
        rules = {attack.goal.rule for attack in self.attacks if isinstance(attack.goal, Toward)} - {NEXT, RANDOM}
        known = {model.name: model.answers for model in self.context.externals}
        known |= {name: [*range(self.context.data.n_classes)] for name in self.context.competitors}
        for (name, answers), rule in product(known.items(), rules):
            if int(rule) not in answers:
                raise InputError(f"{name} never answers with class {rule}. Give --toward one of 0 to {answers[-1]}.")

    def check_data(self, dataset: Dataset) -> None:
        if attack := next((one for one in self.attacks if one.channels not in (0, dataset.shape[0])), None):
            raise InputError(f"{attack.name} needs images of {attack.channels} channels. Choose another attack.")

    def units_of(self, name: str, seed: int, needs: Sequence[Unit]) -> Iterator[Unit]:
        def missing(number: int) -> list[Attack]:
            runner = self._latest(name, seed)
            return runner.missing(runner.shards[number], self.attacks)

        def work(number: int) -> None:
            if attacks := missing(number):
                runner, part = self._latest(name, seed), (f", shard {number}" if len(shards) > 1 else "")
                log.info("Attacking %s (seed %d)%s.", name, seed, part)
                bar = self._bar or progress_bar("Attacking", runner.weight(runner.shards[number], attacks))
                runner.attack(runner.shards[number], attacks, bar)

        shards = shards_of(self.context, self.context.datasets()[name, seed], self.limit, self.settings.shard_size)
        for k in range(len(shards)):
            label = f"{self.name} {name} (seed {seed}), shard {k}"
            estimate = tuple if k else partial(self._estimate, name, seed)
            yield Unit(
                label,
                partial(self.guarded, name, partial(work, k)),
                needs,
                partial(lambda k: not missing(k), k),
                estimate,
            )

    def estimate(self, runner: AttackRunner, workload: Workload) -> str:
        own = [attack for attack in self.attacks if attack.version.startswith(VERSION_PREFIX)]
        count = estimate_attacks(
            runner, self.context.seen, [attack for attack in self.attacks if attack not in own], workload
        )
        unknown = [attack.name for attack in own if any(runner.missing(shard, [attack]) for shard in runner.shards)]
        workload.add(len(unknown), len(runner.test))
        return f"{count} attack{'' if count == 1 else 's'} of a shard" + (
            f", and {', '.join(unknown)} at an unknown cost" if unknown else ""
        )

    def run(self) -> Results:
        def weight(name: str, seed: int) -> int:
            check_accuracy(runner := self._latest(name, seed), runner.clean().wrong)
            return sum(runner.weight(shard, runner.missing(shard, self.attacks)) for shard in runner.shards)

        total = sum(self.guarded(one.name, partial(weight, one.name, one.seed)) or 0 for one in self.models())
        with progress_bar("Attacking", total) as self._bar, contextlib.suppress(TimeUp):
            for slot in self.context.datasets() if self.settings.time_limit and total else ():
                self.guarded(slot[0], partial(self._first_look, *slot))
            for unit in [*self.units()]:
                unit.work()
            for slot in self.context.datasets():
                self.guarded(slot[0], partial(self._attack_if_untested, *slot))
        result = self.tabulate([])
        if self.context.folder.is_on_disk:
            self.publish(result)
        return result

    def _first_look(self, name: str, seed: int) -> None:
        """One cheap attack on every model and sample, so that none is left at its clean accuracy at the limit."""
        self._latest(name, seed).record([ATTACKS["margin" if self.grid.is_ball else "noise"]])

    def _is_untested(self, runner: AttackRunner) -> bool:
        """Whether the attacks that were asked for have all been skipped, or have all stood still."""
        asked = runner.applicable(self.attacks)
        if not self.attacks or not runner.positive or any(runner.missing(one, asked) for one in runner.shards):
            return False
        record = runner.read(asked)
        return 0 < record.untested == (~record.wrong).sum()

    def _attack_if_untested(self, name: str, seed: int) -> None:
        """Its worst case would otherwise be its clean accuracy."""
        if self._is_untested(runner := self._latest(name, seed)):
            log.info("No attack so far could move %s, so adaptive is added.", name)
            runner.record([_FALLBACK])

    def measure(self, runner: AttackRunner) -> Any:
        """The attacks that were asked for, and any other that the folder has finished with these settings."""
        model, asked = runner.model, runner.applicable(self.attacks)
        asked += [_FALLBACK] if self._is_untested(runner) else []
        shown = {attack.name: attack for attack in runner.finished(self._own(), self._published(model.name))}
        cut = {one.name: one for shard in runner.shards for one in runner.missing(shard, asked)}
        shown |= {attack.name: attack for attack in asked if attack.name not in cut}
        if self.command.refreshed:
            names = set(self.earlier.get("unfinished", {}).get(model.name, ())) - shown.keys()
            cut = {name: self._attack_called(name) for name in names}
        record = runner.read([*shown.values()])
        record.unfinished = sorted(cut)
        record.other_costs = {name: spent for name, one in cut.items() if any(spent := runner.spent_on(one))}
        if checks := self._checks_of(runner):
            record.other_costs[CHECKS] = *checks, math.nan
        return record

    def _attack_called(self, name: str) -> Attack:
        own = self._own()
        return Attack(name, print, version=own[name]) if name in own else find_attack(name, self.grid.norm)

    def _published(self, model: str) -> set[str]:
        """The attacks that a refresh must keep in the tables."""
        if not self.command.refreshed:
            return set()
        table = read_table(self.context.folder.path / "accuracy.csv")
        return set(table["attack"][table["model"] == model])

    def _checks_of(self, runner: AttackRunner) -> tuple[int, int] | None:
        """The passes through a user's model outside the attacks, in the command that first tabulated these samples."""
        model, calls = runner.model, runner.model.calls
        slot = f"{model.name}/{model.seed}/{model.key}/{runner.register()}"
        if slot not in self._checks and model.examined:
            now = None if self.command.refreshed else (calls.forwards, calls.backwards)
            self._checks[slot] = self.earlier.get("checks", {}).get(slot, now)
            calls.forwards = calls.backwards = 0  # the next seed may have the same model
        return self._checks.get(slot)

    def _own(self) -> dict[str, str]:
        versions = {attack.name: attack.version for attack in self.attacks if attack.version.startswith(VERSION_PREFIX)}
        return self.earlier.get("own_attacks", {}) | versions

    def tabulate(self, values: Sequence[Any]) -> Results:
        models, eps = self.models(), self.grid.eps
        records = [self.measure(self._latest(model.name, model.seed)) for model in models]
        read_as = {model.name: {"random": model.random, **model.about.get("read_as", {})} for model in models}
        notes = warning_notes(self.context) + notes_on(records, eps, self.asked, read_as, self.settings.draws)
        for name in dict.fromkeys(one.name for one in models if self._is_untested(self._latest(one.name, one.seed))):
            notes.append(f"{name}: the attacks that were asked for could move no sample, so adaptive was added.")
        self._cut = {record.model: record.unfinished for record in records if record.unfinished}
        found = with_claim(tabulate(self.dataset.name, self.settings.norm, eps, records, notes), self.settings.claimed)
        found = replace(found, long_tail=accuracy_by_frequency(records, eps)) if self.settings.imbalance else found
        return replace(
            found, examples=partial(saved, self.context.folder.path) if self.settings.save_adversarial else None
        )

    def figures(self, result: Results) -> dict[str, bytes]:
        return accuracy_curves(result.accuracy, result.clean)

    def record(self, result: Results) -> dict[str, Any]:
        models = [self.runner(*slot).listed() for slot in self.context.datasets()]
        found = {"models": models, "test": models[0]["test"], "notes": result.notes, "own_attacks": self._own()}
        found |= {"unfinished": self._cut} if self._cut else {}
        found |= {"checks": self._checks} if any(self._checks.values()) else {}
        return super().record(result) | found | {"transfers": self.context.needs.surrogate}

    def refresh(self) -> Any:
        self.publish(results := self.tabulate([]))
        return results

    def publish(self, result: Results) -> None:
        """Another stage's files go if they were made with other data, or other weights under the same name."""
        folder, keys = self.context.folder, {(model.name, model.seed): model.key for model in self.models()}
        for name, earlier in [item for item in folder.stages.items() if item[0] != self.name and "eps" in item[1]]:
            changed = any(keys.get((old["name"], old["seed"]), old["key"]) != old["key"] for old in earlier["models"])
            if changed or earlier["data"]["name"] != self.dataset.name:
                log.info("The earlier %s stage was of other weights or data, so its files are removed.", name)
                folder.withdraw(name)
        super().publish(result)


def estimate_attacks(runner: AttackRunner, counted: set[object], attacks: Sequence[Attack], workload: Workload) -> int:
    """Adds those that are neither stored nor counted by another stage. Gives their number, over all shards."""
    speed, count = workload.throughput, 0
    for shard in runner.shards if len(runner.positive) else ():
        for attack in runner.missing(shard, attacks):
            work = runner.model.name, runner.model.seed, str(shard.rows), runner.positive.eps, runner.config
            if (attack.name, *work) in counted:
                continue
            counted.add((attack.name, *work))
            stops_early = not (attack.stands_alone or attack.needs_surrogate or attack.name == "noise")
            unbroken = speed.unbroken_at_first if attack.descends else speed.unbroken
            share, n = max(unbroken, _LEAST_SHARE * speed.right) if stops_early else speed.right, len(shard.split)
            workload.add(attack.passes(runner.config, runner.positive), n, share)
            workload.witnesses += n * speed.right if runner.settings.save_adversarial else min(n, FEW_WITNESSES)
            count += 1
    return count
