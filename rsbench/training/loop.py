"""The training loop, with mixed precision on CUDA, resumable at each epoch."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rsbench.core.choices import Augmentation, OptimiserName
from rsbench.core.compute import Batcher, repeatable_kernels
from rsbench.core.course import Batch, Course, by_element
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.core.seeds import derive_seed, make_generator, seeded
from rsbench.data.dataset import MAX_SPLIT_BYTES, Split, as_pixels
from rsbench.models.backbones import Backbone
from rsbench.models.competitor import Competitor, Validation
from rsbench.training import best_epoch
from rsbench.training.augment import augment
from rsbench.training.optimisers import build_optimisers

log = logging.getLogger(__name__)
_DEVICE_MEMORY_SHARE = 0.25  # data larger than this share of a GPU's free memory stays on the host
_STATISTICS_VALUES = 2**24


@dataclass(frozen=True)
class Recipe:
    """How every network of one comparison is trained."""

    epochs: int
    batch_size: int
    learning_rate: float
    cooldown: float
    """The last share of the steps, over which the learning rate falls linearly to zero."""
    weight_decay: float
    augmentation: Augmentation
    optimiser: OptimiserName = "adam"
    bfloat16: bool | None = None
    """Whether to train in mixed precision. By default CUDA does."""
    noise: float = 0.0
    """The σ of Gaussian noise on the inputs, which is not clipped."""


class Trainer:
    """Trains ``model`` where it lies. An epoch depends only on the seed, its number and the `state` before it."""

    def __init__(
        self,
        model: Competitor,
        train: Split,
        recipe: Recipe,
        seed: int,
        batcher: Batcher,
        domain: Domain,
        outliers: Split | None = None,
        validation: Split | None = None,
    ) -> None:
        self.model, self.recipe, self.seed, self.batcher = model, recipe, seed, batcher
        self.device = next(model.parameters()).device
        self.train, self.labels = _Placed(train, self.device), train.labels.to(self.device)
        self.outliers = _Placed(outliers, self.device) if outliers else None
        self.validation = model.validation() if validation else None
        if validation and self.validation:
            self.held_out = _Placed(best_epoch.validation_part(validation, train), self.device)
        self.course = Course(self.labels, recipe.epochs, domain, self._survey)
        _fit_standardisation(model, train)
        model.to(memory_format=torch.channels_last)
        self.optimisers = build_optimisers(recipe.optimiser, model, recipe.learning_rate, recipe.weight_decay)
        cuda = self.device.type == "cuda"
        mixed = cuda if recipe.bfloat16 is None else recipe.bfloat16
        half = torch.float16 if cuda and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        self.autocast = partial(torch.autocast, self.device.type, half, enabled=mixed)
        self.scaler = torch.GradScaler("cuda", enabled=mixed and half == torch.float16)

    def epochs(self, description: str) -> Iterator[None]:
        """Train to the end, pausing after each epoch so that the caller can save the `state`."""
        course, n = self.course, len(self.labels)
        with progress_bar(description, n * course.epochs, done=n * course.epoch) as bar:
            while course.epoch < course.epochs:
                self._consult()
                generator, chosen = make_generator(self.seed, "order", course.epoch), course.rows
                order = chosen[torch.randperm(len(chosen), generator=generator).to(self.device)]
                # Batches differ in size by at most one, so batch norm never meets a lone last sample.
                steps = max(1, min(math.ceil(len(order) / self.recipe.batch_size), len(order) // 2))
                self.model.train()
                with seeded(derive_seed(self.seed, "noise", course.epoch), self.device), repeatable_kernels():
                    for step, rows in enumerate(order.tensor_split(steps), start=steps * course.epoch):
                        self.step(rows, step / (steps * course.epochs), generator)
                        bar.update(len(rows))
                bar.update(n - len(order))
                self.model.eval()
                course.epoch += 1
                if not all(weights.isfinite().all() for weights in self.model.parameters()):
                    raise InputError(f"{description} diverged in epoch {course.epoch}. Lower --learning-rate.")
                if self.validation:
                    accuracy, metric = self._validate(self.validation), self.validation.metric.replace("_", " ")
                    bar.set_description_str(f"{description}, {metric} {accuracy:.1%}", refresh=False)
                yield
        self._consult()
        if self.validation:
            epoch, accuracy = best_epoch.keep_best(self.model, course)
            metric = self.validation.metric.replace("_", " ")
            log.info("%s kept epoch %d, whose %s is %.1f%%.", description, epoch, metric, 100 * accuracy)

    @torch.no_grad()
    def _validate(self, validation: Validation) -> float:
        """At the full ε, and with the same random numbers after every epoch."""
        generator, labels = make_generator(self.seed, "validation"), self.held_out.split.labels.to(self.device)

        def is_right(rows: Tensor) -> tuple[Tensor]:
            x, ones = self.held_out.pixels(rows), torch.ones_like(rows, dtype=torch.float32)
            targets = self.held_out.targets(rows) if self.held_out.split.read_targets else labels[rows]
            return (
                validation.is_right(by_element(Batch(x, targets, ones, None, 1.0, self.course, generator, self._run))),
            )

        with repeatable_kernels():
            (right,) = self.batcher.map(is_right, torch.arange(len(labels), device=self.device))
        accuracy = int(right.sum()) / len(right)
        best_epoch.record(self.model, self.course, validation, accuracy)
        return accuracy

    @torch.no_grad()
    def _consult(self) -> None:
        self._views = make_generator(self.seed, "views", self.course.epoch)
        with seeded(derive_seed(self.seed, "between", self.course.epoch), self.device), repeatable_kernels():
            self.model.eval().between_epochs(self.course)

    def _survey(self, augmented: bool) -> Tensor:
        """Augmented images are at least shifted, even if training leaves them as they are."""
        kind = self.recipe.augmentation if self.recipe.augmentation != "none" else "shift"

        def outputs(rows: Tensor) -> tuple[Tensor]:
            return (self._run(augment(self.train.pixels(rows), kind if augmented else "none", self._views)),)

        return self.batcher.map(outputs, torch.arange(len(self.labels), device=self.device))[0]

    def _run(self, x: Tensor, draws: Sequence[int] = ()) -> Tensor:
        with self.autocast():
            return self.model(x.contiguous(memory_format=torch.channels_last), draws).float()

    def step(self, rows: Tensor, progress: float, generator: torch.Generator) -> None:
        x, outliers = self.train.pixels(rows), None
        labels = self.train.targets(rows) if self.train.split.read_targets else self.labels[rows]
        if labels.ndim == 3:  # a mask moves with its image
            both = augment(torch.cat([x, labels[:, None].to(x)], 1), self.recipe.augmentation, generator)
            x, labels = both[:, :-1], both[:, -1].long()
        else:
            x = augment(x, self.recipe.augmentation, generator)
        if self.recipe.noise:
            x = x + self.recipe.noise * torch.randn_like(x)
        if self.outliers:
            drawn = torch.randint(len(self.outliers.split), rows.shape, generator=generator)
            outliers = augment(self.outliers.pixels(drawn), self.recipe.augmentation, generator)
        batch = Batch(x, labels, self.course.weights_of(rows), outliers, progress, self.course, generator, self._run)
        self.batcher.retry(lambda: self._accumulate_gradient(batch))
        cooling = min(1.0, (1 - progress) / self.recipe.cooldown) if self.recipe.cooldown else 1.0
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = self.recipe.learning_rate * cooling
            self.scaler.step(optimiser)
        self.scaler.update()

    def _accumulate_gradient(self, batch: Batch) -> None:
        self.model.zero_grad()
        passes = math.ceil(len(batch.x) / self.batcher.size)
        parts = {name: value.tensor_split(passes) for name, value in vars(batch).items() if isinstance(value, Tensor)}
        for values in zip(*parts.values(), strict=True):
            part = replace(batch, **dict(zip(parts, values, strict=True)))
            if part.labels.ndim > 1 and (part.labels < 0).all():
                continue
            self.scaler.scale(self.model.training_loss(by_element(part)) * len(part.x) / len(batch.x)).backward()

    def state(self) -> dict[str, Tensor]:
        """All that `resume` needs, as flat named tensors."""
        state = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        state |= {f"course/{name}": value for name, value in self.course.memory.items()}
        for index, (_, moments) in enumerate(self._moments()):
            state |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        state |= {f"scaler/{name}": torch.tensor(value) for name, value in self.scaler.state_dict().items()}
        return state | {"epoch": torch.tensor(self.course.epoch)}

    def _moments(self) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter, with what its optimiser remembers of it."""
        return [(weights, o.state[weights]) for o in self.optimisers for weights in o.param_groups[0]["params"]]

    def resume(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): state[key].to(self.device) for key in state if key.startswith(prefix)}

        self.course.epoch, self.course.memory = int(state["epoch"]), under("course/")
        self.model.load_state_dict(under("model/"))
        if scaler := under("scaler/"):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        for index, (weights, moments) in enumerate(self._moments()):
            # Fused Adam walks raw memory, so the moments must be laid out as the weights are.
            moments |= {
                name: value if name == "step" else torch.empty_like(weights).copy_(value)
                for name, value in under(f"optimiser/{index}/").items()
            }


class _Placed:
    """The images lie on a GPU, if they fit. Otherwise each step reads its batch from the source, or from its cache."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.split, self._device, self._images = split, device, None
        if device.type == "cuda" and split.nbytes <= min(
            MAX_SPLIT_BYTES, _DEVICE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self._images = split.images().to(device)

    def targets(self, rows: Tensor) -> Tensor:
        return self.split[rows.cpu().numpy()].targets().to(self._device)

    def pixels(self, rows: Tensor) -> Tensor:
        images = self.split[rows.cpu().numpy()].images() if self._images is None else self._images[rows]
        return as_pixels(images, self._device)


def _fit_standardisation(model: Competitor, train: Split) -> None:
    """From evenly spaced training samples."""
    spaced = train[:: math.ceil(len(train) * train[:1].images().numel() / _STATISTICS_VALUES)]
    x = as_pixels(spaced.images())
    for module in model.modules():
        if isinstance(module, Backbone):
            module.fit_standardisation(x)
