"""What a model must add to `Classifier` to be trained and compared by rsbench."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from rsbench.core.choices import Kind
from rsbench.core.classifier import DEFAULT_DRAWS, Classifier, Prediction
from rsbench.core.compute import Batcher, device_of
from rsbench.core.course import Batch, Course
from rsbench.core.errors import InputError
from rsbench.core.focal_sets import FocalSets
from rsbench.core.texts import checked_texts, encoded
from rsbench.data.dataset import Split
from rsbench.models.backbones import Backbone
from rsbench.models.intervals import Box, NoIntervals, worst_scores


class Options(BaseModel):
    """A competitor's own settings: the table ``[options.NAME]`` of a settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Blueprint:
    """All that fixes the shapes of a competitor's weights, besides its options."""

    backbone: str
    shape: tuple[int, ...]
    """Of a sample. For texts it is (1, 1, the tokens that are read)."""
    n_classes: int
    focal_sets: FocalSets | None = None
    size: int | None = None
    pretrained: bool = False
    kind: Kind = "image"
    frozen: bool = False
    dense: Sequence[int] = ()
    labels: int = 0
    """How many a multi-label model has. Each is then a choice between two classes."""

    def build_backbone(self) -> Backbone:
        return Backbone(self.backbone, self.shape, self.size, self.pretrained, self.frozen, self.dense, self.labels)


class Role(NamedTuple):
    """One trained network of a run. Its seed derives from the run's seed, ``name`` and ``member``."""

    competitor: str
    name: str
    member: int = 0
    options: tuple[tuple[str, Any], ...] = ()
    """These replace the competitor's own."""


class Validation(NamedTuple):
    """A measure of each epoch. The best epoch is kept."""

    metric: str
    is_right: Callable[[Batch], Tensor]
    """[B] bool, for a batch of validation samples."""
    start: float
    """The share of the training before which no epoch is kept."""


class Competitor(Classifier):
    """Either goes through the training loop, or is assembled from the trained networks that `parts` names."""

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    """Its line in ``rsbench list``."""
    options_type: ClassVar[type[Options]] = Options
    uses_focal_sets: ClassVar[bool] = False
    uses_outliers: ClassVar[bool] = False
    takes_outliers: ClassVar[bool] = False
    """Whether it trains on outliers if the run has some, without needing them."""
    classifies_elements: ClassVar[bool] = False
    """Whether it can be trained on masks and on several labels, where its loss gets a row for each scored element."""
    methods: ClassVar[tuple[str, ...]] = ()
    """The training methods in its name."""
    version: ClassVar[int | str] = 1
    """Raise this when a change of code makes stored weights or results stale. For a user's, it hashes the code."""
    file: ClassVar[str | None] = None
    """Where a user's competitor is defined."""
    restored_structure: Sequence[object] = ()

    def __init__(self, blueprint: Blueprint, options: Any) -> None:
        super().__init__()
        self.n_classes = blueprint.n_classes
        self.blueprint, self.options = blueprint, options
        self.differentiable = blueprint.kind != "text"
        self.trusted_gradients = not self.file

    def predict(self, x: Any, draws: int = DEFAULT_DRAWS) -> Prediction:
        """``x`` is a tensor, or for a model of texts a list of strings."""
        if self.blueprint.kind == "text":
            x = encoded(checked_texts(x, "The input of a text model")).to(device_of(self))
        elif not isinstance(x, Tensor):
            shape = ", ".join(map(str, self.blueprint.shape))
            raise InputError(f"{self.name} takes a tensor [n, {shape}], not a {type(x).__name__}.")
        return super().predict(x, draws)

    def structure(self) -> list[object]:
        """It changes if a layer is replaced or hooked."""
        return [
            (name, type(part), len(part._forward_hooks), len(part._forward_pre_hooks), "forward" in vars(part))
            for name, part in self.named_modules()
        ]

    @classmethod
    def why_unsupported(cls, kind: Kind, options: Any) -> str:
        """Why it cannot be trained on this kind of data, if it cannot."""
        return ""

    def why_untrainable(self) -> str:
        """Why its training methods do not fit it, if they do not."""
        return ""

    @property
    def trains_on_pixels(self) -> bool:
        """Whether its training changes the images, so that a frozen backbone's stored features cannot serve it."""
        return bool(self.file)  # a user's may

    @classmethod
    def parts(cls, options: Any) -> list[Role]:
        return []

    def assemble(self, parts: Sequence["Competitor"], train: Split, validation: Split, batcher: Batcher) -> None:
        """Take the weights of the trained ``parts``, and fit what remains."""
        raise NotImplementedError

    def between_epochs(self, course: Course) -> None:
        """Called before each epoch and after the last, without gradients, to weigh or choose the samples."""

    def training_loss(self, batch: Batch) -> Tensor:
        """The scalar to minimise."""
        return (batch.weights * self.loss(batch.run(batch.x), batch.labels)).mean()

    def validation(self) -> Validation | None:
        return None

    def divergence(self, clean: Tensor, raw: Tensor) -> Tensor:
        """[B], for ``+trades``: how far the prediction for ``raw`` lies from that for ``clean``."""
        p, q = self.log_probs(clean), self.log_probs(raw)
        return (p.exp() * (p - q)).sum(1)

    def confidence(self, raw: Tensor) -> Tensor:
        """[B], for the attack of ``+acet``: it rises with `outlier_loss`, and does not saturate."""
        scores = self.class_scores(raw)
        return scores.amax(1) - scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf).logsumexp(1)

    def outlier_loss(self, raw: Tensor) -> Tensor:
        """[B], for ``+acet``: it is least where the model is least sure."""
        return self.log_probs(raw).amax(1)


class HeadOnBackbone(Competitor):
    """One backbone and one head, which is linear with an output for each class unless `build_head` differs."""

    def __init__(self, blueprint: Blueprint, options: Any) -> None:
        super().__init__(blueprint, options)
        self.backbone = blueprint.build_backbone()
        self.head = self.build_head(self.backbone.width, blueprint)

    def build_head(self, width: int, blueprint: Blueprint) -> Any:
        return nn.Linear(width, blueprint.n_classes)

    def forward(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        return self.head(self.backbone(x))

    def worst_outputs(self, features: Box, labels: Tensor) -> Tensor:
        """For ``+ibp``: the raw outputs that are worst for the true class, given bounds on the features."""
        if type(self.head) is not nn.Linear or type(self).class_scores is not Classifier.class_scores:
            raise NoIntervals("intervals need a linear head whose outputs are the class scores")
        return worst_scores(self.head, features, labels)
