"""What the training loop shows a competitor: the whole course before each epoch, and one batch at each step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rsbench.core.domain import Domain

_NOTES = "notes/"


@dataclass
class Course:
    """Tensors are [n], over the training samples. Whatever is in ``memory`` survives a kill and a resume."""

    labels: Tensor
    epochs: int
    domain: Domain
    survey: Callable[[bool], Tensor]
    """The raw outputs for every sample, in eval mode; given True, for freshly augmented ones."""
    epoch: int = 0
    memory: dict[str, Tensor] = field(default_factory=dict)

    def set_weights(self, weights: Tensor, chosen: Tensor | None = None) -> None:
        """From now on batches carry these weights, and hold only the ``chosen`` samples, a mask."""
        self.memory["weights"] = weights.float()
        self.memory["chosen"] = torch.ones_like(weights, dtype=torch.bool) if chosen is None else chosen

    def weights_of(self, rows: Tensor) -> Tensor:
        return self.memory["weights"][rows] if "weights" in self.memory else torch.ones_like(rows, dtype=torch.float32)

    @property
    def rows(self) -> Tensor:
        """Those that this epoch trains on."""
        return self.memory.get("chosen", torch.ones_like(self.labels)).nonzero()[:, 0]

    def note(self, metric: str, value: float | Tensor) -> None:
        """A row of ``training.csv``."""
        empty = torch.full((self.epochs + 1,), torch.nan)
        self.memory.setdefault(_NOTES + metric, empty)[self.epoch] = float(value)

    def notes(self) -> list[tuple[int, str, float]]:
        """(epochs done, metric, value)."""
        return sorted(
            (epoch, name.removeprefix(_NOTES), round(float(values[epoch]), 6))
            for name, values in self.memory.items()
            if name.startswith(_NOTES)
            for epoch in values.isfinite().nonzero()[:, 0].tolist()
        )


@dataclass(frozen=True)
class Batch:
    x: Tensor
    labels: Tensor
    weights: Tensor
    """[B]: 1, unless the competitor has set others."""
    outliers: Tensor | None
    """As many as there are samples, for a competitor that uses them."""
    progress: float
    """From 0 to 1 over the training."""
    course: Course
    generator: torch.Generator
    run: Callable[..., Tensor]
    """The model's raw outputs for (x, draws=()) in float32, by mixed precision where the device has it."""


def by_element(batch: Batch) -> Batch:
    """With masks or several labels, the labels, the weights and the outputs get a row for each scored element."""
    if batch.labels.ndim == 1:
        return batch
    labels = batch.labels.flatten()
    scored = (labels >= 0).nonzero()[:, 0]
    weights = batch.weights[scored // batch.labels[0].numel()]
    return replace(
        batch, labels=labels[scored], weights=weights, run=lambda *given: batch.run(*given).index_select(0, scored)
    )
