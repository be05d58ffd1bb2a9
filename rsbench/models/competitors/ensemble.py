"""``ensemble``: the mean probability of independently trained ``cnn``s. It is deterministic."""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import Field
from torch import Tensor, nn

from rsbench.core.classifier import SampledClassifier
from rsbench.core.compute import Batcher
from rsbench.data.dataset import Split
from rsbench.models.competitor import Blueprint, Competitor, Options, Role
from rsbench.models.competitors.cnn import CNN


class EnsembleOptions(Options):
    members: int = Field(5, ge=1, le=100)


class Ensemble(Competitor, SampledClassifier):
    name = "ensemble"
    classifies_elements = True
    summary = "The mean probability of independently trained cnns"
    options_type = EnsembleOptions

    def __init__(self, blueprint: Blueprint, options: EnsembleOptions) -> None:
        super().__init__(blueprint, options)
        self.members = nn.ModuleList(CNN(blueprint, Options()) for _ in range(options.members))

    @classmethod
    def parts(cls, options: EnsembleOptions) -> list[Role]:
        return [Role(CNN.name, Ensemble.name, member) for member in range(options.members)]

    def assemble(self, parts: Sequence[Competitor], train: Split, validation: Split, batcher: Batcher) -> None:
        for member, part in zip(self.members, parts, strict=True):
            member.load_state_dict(part.state_dict())

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        x = cast(CNN, self.members[0]).backbone.frozen_part(x)
        return torch.stack([member(x) for member in self.members], dim=1)
