"""The models of a run, ours and the user's, each with the key under which its results are filed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rsbench.core.classifier import Classifier
from rsbench.core.code_digest import code_digest
from rsbench.core.errors import InputError
from rsbench.data.dataset import Dataset, Split, as_pixels
from rsbench.data.lists import IMAGENET_CLASSES, in_imagenet_order
from rsbench.models.external.adapters import FromEstimator
from rsbench.models.external.elements import examine_elements
from rsbench.models.external.examine import Examined, examine
from rsbench.models.external.spec import Calls, ModelSpec
from rsbench.models.external.wrapper import Wrapped
from rsbench.storage import keys

log = logging.getLogger(__name__)
_PROBE_IMAGES, _PROBE_ROWS, _LARGE = 4, 8, 2**20


@dataclass(frozen=True)
class ModelHandle:
    name: str
    seed: int
    key: str
    """A hash of all that decides the model's outputs."""
    random: bool
    about: dict[str, Any]
    """What the manifest says of it."""
    load: Callable[[], Classifier] = field(repr=False)
    dataset: Dataset
    """The data as this model's preprocessing and order of classes make it."""
    surrogate: "ModelHandle | None" = None
    expected: float | None = None
    """Its clean accuracy, as the user states it."""
    knows_normalisation: bool = False
    notes: Sequence[tuple[int, str, float]] = ()
    """From its training: (epochs done, metric, value)."""
    warnings: tuple[str, ...] = ()
    examined: tuple[str, Examined] | None = field(default=None, repr=False)
    """Of a user's model: (a hash of its code, what was found out about it)."""
    clean_inputs: Callable[[Any, Split], Split] | None = field(default=None, repr=False)
    """Of a competitor with a frozen backbone: gives stored features in place of images, if the model can take them."""

    @property
    def is_competitor(self) -> bool:
        return "checkpoint" in self.about

    @property
    def trusted_gradients(self) -> bool:
        return self.examined[1].model.trusted_gradients if self.examined else "file" not in self.about

    @property
    def differentiable(self) -> bool:
        return not self.examined or self.examined[1].model.differentiable

    @property
    def calls(self) -> Calls:
        """Of a user's module, beyond those that attacks account for."""
        model = self.examined and self.examined[1].model
        return model.adapter.calls if isinstance(model, Wrapped) else Calls()

    @property
    def abstains(self) -> bool:
        return bool(self.examined and self.examined[1].model.reject_rule)

    @property
    def answers(self) -> list[int]:
        """The classes that it can answer with. It may have more than the data."""
        if not self.examined:
            return [*range(self.dataset.n_classes)]
        model = self.examined[1].model
        return [k for k in range(model.n_classes) if not model.reject_rule or k != model.reject_rule.reject_class]

    @property
    def listed(self) -> dict[str, Any]:
        return {"name": self.name, "seed": self.seed, "key": self.key, **self.about}


def probe_images(dataset: Dataset, device: torch.device) -> Tensor:
    return as_pixels(dataset.test[:_PROBE_IMAGES].images(), device)


def from_module(
    name: str, module: nn.Module, spec: ModelSpec, source: str, dataset: Dataset, device: torch.device
) -> ModelHandle:
    if isinstance(module, FromEstimator):
        source += code_digest(module.own_predict or module.function)  # its threshold shows in no probability
    if dataset.target_shape:
        return _of_elements(name, module, spec, source, dataset, device)
    seen = examine(module, spec, probe_images(dataset, device), dataset.n_classes, dataset.domain)
    if seen.model.n_classes == IMAGENET_CLASSES:
        dataset = in_imagenet_order(dataset)
    rejects = seen.model.reject_rule and seen.model.reject_rule.reject_class
    if rejects is not None and (dataset.test.labels == rejects).any():
        raise InputError(f"--reject-class {rejects} is a class of {dataset.name}. Label k must mean output k.")
    is_last = rejects == seen.model.n_classes - 1 == dataset.n_classes
    if getattr(seen.model, "n_outputs", 0) == 1 and dataset.n_classes > 2:
        raise InputError(
            f"{name} returns one value for each sample, such as a label, and {dataset.name} has {dataset.n_classes} "
            "classes. Return a score or a probability for each class; one-hot rows will do."
        )
    _check_classes(name, seen.model.n_classes - is_last, dataset)
    images = dataset.decoder and dataset.decoder.framing.words
    log.info("Reading %s as: %s%s.", name, f"images {images}; " if images else "", _in_words(seen.found))
    key = keys.external_model(source, seen)
    about = {"weights": seen.weights, "read_as": seen.found} | ({"images": images} if images else {})
    return ModelHandle(
        name,
        0,
        key,
        seen.model.random,
        about,
        lambda: seen.model,
        dataset,
        warnings=seen.notes,
        examined=(source, seen),
    )


def _of_elements(
    name: str, module: nn.Module, spec: ModelSpec, source: str, dataset: Dataset, device: torch.device
) -> ModelHandle:
    sample = as_pixels(
        dataset.test[: _PROBE_IMAGES if len(dataset.target_shape) == 2 else _PROBE_ROWS].images(), device
    )
    seen = examine_elements(module, spec, sample[:2] if sample.numel() > _LARGE else sample, dataset.target_shape)
    if seen.model.n_classes < dataset.n_classes:
        raise InputError(
            f"{name} knows {seen.model.n_classes} classes, and the masks have values up to {dataset.n_classes - 1}. "
            "Save each pixel's class as 0, 1, 2 and so on, and not as a shade of grey. A value that marks pixels "
            "that are not scored goes into --ignore-label."
        )
    log.info("Reading %s as: %s.", name, _in_words(seen.found))
    about = {"weights": seen.weights, "read_as": seen.found}
    return ModelHandle(
        name, 0, keys.external_model(source, seen), seen.model.random, about, lambda: seen.model, dataset
    )


def _check_classes(name: str, outputs: int, dataset: Dataset) -> None:
    n = len(dataset.test)
    shapes = f"{name} gives outputs of shape {(n, outputs)}, but {dataset.name} needs {(n, dataset.n_classes)}"
    if outputs < dataset.n_classes:
        raise InputError(
            f"{shapes}. Check that the model was trained on these classes, and that the labels count from 0."
        )
    if outputs > dataset.n_classes and dataset.declared_classes:
        raise InputError(
            f"{shapes}. Name the class of each output in a file, and give it as --classes. If the outputs are of "
            "sets of classes, give --output belief or mass."
        )


def _in_words(found: dict[str, Any]) -> str:
    scaled = f"standardised by mean {found['mean'] or 0} and std {found['std'] or 1}"
    parts = [
        *([f"resized inside the model to {'×'.join(map(str, found['input_size']))}"] if "input_size" in found else []),
        *(["grey repeated as RGB"] if "grey_to_rgb" in found else []),
        f"{'texts' if 'is_text' in found else 'values' if 'is_array' in found else 'pixels in [0, 1]'} "
        + (scaled if found["mean"] or found["std"] else "as they are")
        + (", with ε a share of each feature's range" if "scale" in found else ""),
        f"{found['classes']} {found['outputs']}"
        + (f" from output {found['output_key']}" if found["output_key"] else ""),
        *(["its own predict decides"] if "decides_by" in found else []),
        "random" if found["random"] else "deterministic",
        *([f"output {found['reject_class']} abstains"] if "reject_class" in found else []),
        *([f"it abstains above a score of {found['reject_above']:g}"] if "reject_above" in found else []),
        *([f"its own loss is {found['loss']}"] if "loss" in found else []),
        *(
            ["depends on the rest of the batch, so it is judged one image at a time"]
            if found.get("depends_on_batch", 0)
            else []
        ),
    ]
    return "; ".join(parts)
