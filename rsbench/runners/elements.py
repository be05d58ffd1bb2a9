"""One model of masks or of several labels through the store: clean and attacked, a few samples at a time."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial

import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.compute import Batcher
from rsbench.core.digest import digest
from rsbench.core.errors import unknown
from rsbench.core.rejection import scores_to_reject_by
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split, as_pixels
from rsbench.dense.attacks import REFERRAL
from rsbench.dense.goal import WRONG, WRONG_AND_ACCEPTED, Referral, deployed_answers, harm
from rsbench.inputs.handles import ModelHandle
from rsbench.runners.workspace import Workspace
from rsbench.storage import keys
from rsbench.storage.store import Card, Entry
from rsbench.tasks import ElementTask
from rsbench.threats import ThreatGrid
from rsbench.uq.metrics import threshold
from rsbench.uq.scores import USUAL_HEADLINE

_BATCH_PIXELS = {"cpu": 2**16, "mps": 2**19, "cuda": 2**21}
_SHARD_PIXELS, _FITTED_ELEMENTS, _FITTED_SAMPLES = 2**18, 2**20, 1000


class ElementRunner:
    def __init__(self, workspace: Workspace, model: ModelHandle, task: ElementTask, validation: Split | None) -> None:
        self.workspace, self.model, self.task, self.validation = workspace, model, task, validation
        self.settings, self.dataset = workspace.settings, model.dataset
        self.test, self._pixels = self.dataset.test[: self.settings.limit], math.prod(self.dataset.shape[-2:])
        size = min(self.settings.shard_size, max(1, _SHARD_PIXELS // self._pixels))
        spans = ((start, min(start + size, len(self.test))) for start in range(0, len(self.test), size))
        self.shards = [workspace.test_part(self.dataset, *span) for span in spans]

    @cached_property
    def deployed(self) -> DeployedModel:
        device = self.workspace.device
        fitting = min(self.workspace.batcher.size, max(1, _BATCH_PIXELS[device.type] // self._pixels))
        probe = as_pixels(self.test[:1].images(), device) if self.model.is_competitor else None
        return DeployedModel(
            self.model.load(), self.settings.draws, Batcher(self.settings.batch_size or fitting), probe
        )

    def _namespace(self, split: Split) -> str:
        draws, domain = self.settings.draws if self.model.random else None, self.dataset.domain.recorded()
        return keys.of_elements(keys.subject(self.model.key, split.fingerprint, draws, domain), self.model.seed)

    @cached_property
    def score(self) -> str:
        """That of ``--headline-score`` if the model has it, else the first of ``--score`` that it has."""
        x = as_pixels(self.test[:1].images(), self.workspace.device)
        offered = scores_to_reject_by(self.deployed.model, self.deployed.outputs(x)[:1])
        asked = [
            self.settings.headline_score,
            *(self.settings.score or [self.deployed.model.headline_score, USUAL_HEADLINE]),
        ]
        if not (usable := [name for name in asked if name in offered]):
            raise unknown(f"score for the {self.task.elements} of {self.model.name}", str(asked[-1]), offered)
        return str(usable[0])

    @cached_property
    def referral(self) -> Referral | None:
        """It accepts the share ``--accept`` of the validation split's scored elements."""
        if not self.validation:
            return None
        split = self.validation[:_FITTED_SAMPLES]

        def fit() -> tuple[Card, dict[str, Tensor]]:
            scores, generator = [], make_generator("referral")
            for sample in (split[row : row + 1] for row in range(len(split))):
                x = as_pixels(sample.images(), self.workspace.device)
                own = deployed_answers(self.deployed, x, Referral(self.score, 0)).uncertainty.cpu()[0]
                own = own[sample.targets().flatten() >= 0]
                share = _FITTED_ELEMENTS / (len(split) * math.prod(self.dataset.target_shape))
                scores.append(own[torch.rand(len(own), generator=generator) < share])
            return {}, {
                "threshold": torch.tensor(
                    threshold(torch.cat(scores).numpy(), self.settings.accept), dtype=torch.float64
                )
            }

        entry = self.workspace.store.get_or_put(self._namespace(split), digest([self.score, self.settings.accept]), fit)
        return Referral(self.score, float(entry.tensors["threshold"]))

    def result(self, number: int, attack: Attack | None, grid: ThreatGrid, eps: Fraction) -> Entry:
        """Of one shard. With no ``attack`` it is clean. Its tensors are those of `_measured`."""
        grid = replace(grid, domain=self.dataset.domain).at(eps)
        about = keys.attack(attack, grid, self.settings.attack_config, number, None) if attack else None
        key = digest([about, attack and self.settings.norm, self.referral and [*self.referral], number == 0])
        work = partial(self._attacked, number, attack, grid)
        return self.workspace.store.get_or_put(self._namespace(self.shards[number]), key, work)

    def _attacked(self, number: int, attack: Attack | None, grid: ThreatGrid) -> tuple[Card, dict[str, Tensor]]:
        shard, device, model = self.shards[number], self.workspace.device, self.deployed
        x, labels = as_pixels(shard.images(), device), shard.targets().flatten(1).to(device)
        if not attack:
            model.model.check_clean(x[:1], model.outputs(x[: model.batcher.size]))
            return {}, self._measured(x, labels, number)
        aimed = WRONG_AND_ACCEPTED if attack.name == REFERRAL.name else WRONG
        goal = replace(self.task.goal(model, x, labels), referral=self.referral, aimed=aimed)
        generator = make_generator(self.model.seed, attack.name, self.settings.norm, number)
        arguments = grid, self.settings.attack_config, generator, None, self.workspace.deadline.check
        result = run_attack(replace(attack, goal=goal), model, x, labels, *arguments)
        flags = {name: int(raised.sum()) for name, raised in result.judge.counter.flags.items()}
        return result.cost | {"flags": flags}, self._measured(result.judge.witnesses[:, aimed], labels, number)

    def _measured(self, x: Tensor, labels: Tensor, number: int) -> dict[str, Tensor]:
        """``counts`` are the task's, and ``totals`` [n, 4] of the wrong, the wrong and accepted, the referred and the
        scored elements. The first sample of the first shard is kept whole, for the report.
        """
        answers, n_classes = deployed_answers(self.deployed, x, self.referral), self.deployed.model.n_classes
        labels = labels.to(answers.classes.device)
        counts = torch.stack([self.task.counts(*pair, n_classes) for pair in zip(answers.classes, labels, strict=True)])
        totals = torch.stack([(answers.referred & (labels >= 0)).sum(1), (labels >= 0).sum(1)], 1)
        found = {"counts": counts, "totals": torch.cat([harm(answers, labels), totals], 1)}
        if number == 0 and len(self.dataset.target_shape) == 2:
            maps = torch.stack([labels, answers.classes, answers.referred], 1)[:1].short()
            found |= {"images": x[:1].half(), "maps": maps.unflatten(2, self.dataset.target_shape)}
        return {name: tensor.cpu() for name, tensor in found.items()}
