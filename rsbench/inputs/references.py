"""The data beside the test split that uncertainty needs: OoD sets, and what thresholds and Gaussians are fitted on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rsbench.config.settings import Settings
from rsbench.core.errors import InputError
from rsbench.data.dataset import Dataset, Split, View
from rsbench.data.load import data_name, load_dataset
from rsbench.data.named import DOWNLOADS
from rsbench.data.overlap import copied_share
from rsbench.data.protocols import UNKNOWN
from rsbench.data.unlabelled import STAND_IN, OODSet, load_ood

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class References:
    train: Split | None
    validation: Split | None


def ood_sets(
    settings: Settings, dataset: Dataset, limit: int | None, cache: Path | None, given: Sequence[OODSet] = ()
) -> list[OODSet]:
    """Checked, cut to the limit, and rid of their labels, which name none of the model's classes."""
    sources = settings.ood or ((STAND_IN,) if settings.data == "digits" and not dataset.unknown else ())
    given = [*given, OODSet(UNKNOWN, dataset.unknown)] if dataset.unknown else given
    sets = [*given, *(load_ood(source, Path(settings.data_root), dataset, cache) for source in sources)]
    for name, count in Counter(found.name for found in sets).items():
        if count > 1:
            raise InputError(f"Two OoD sets would share the name {name!r}. Rename one.")
    checked = []
    for found in sets:
        split, note = found.split[:limit], found.note
        split = replace(split, labels=split.labels.new_zeros(len(split)))
        if note:
            log.info("%s", note)
        if shared := copied_share(split, dataset.test, limit):
            raise InputError(
                f"{found.name} is not out of distribution: {shared:.0%} of it or of the test samples are in both. Give "
                "other samples."
            )
        checked.append(replace(found, split=split, note=note))
    return checked


def check_apart(settings: Settings, outliers: Split | None, sets: Sequence[OODSet]) -> None:
    assert outliers is not None
    for found in sets:
        if found.name == data_name(str(settings.outliers)) or copied_share(outliers, found.split):
            raise InputError(
                f"The OoD set {found.name} is among the --outliers, which are trained on, so it would flatter that "
                "model. Give other data to one of the two."
            )


def own_validation(settings: Settings, dataset: Dataset, limit: int | None, cache: Path | None) -> Split | None:
    """That of ``--validation``, else the data's own. Either is refused if it is the test split again."""
    split = dataset.validation
    if settings.validation:
        is_folder = dataset.decoder and Path(settings.validation).is_dir()
        framing = dataset.decoder.framing if dataset.decoder and is_folder else None
        view = View(framing, classes=settings.classes, cache=cache, bounds=settings.bounds, pixels=dataset.pixels)
        other = load_dataset(
            settings.validation, Path(settings.data_root), False, replace(view, unknown=settings.unknown)
        )
        names = other.declared_classes, dataset.declared_classes
        if all(names) and names[0] != names[1]:
            raise InputError(f"{other.name} has other classes than {dataset.name}. Give --validation the same ones.")
        split = other.validation or other.test
    if split is not None:
        check_shape("validation", split, dataset)
        if shared := copied_share(split, dataset.test, limit):
            raise InputError(
                f"{shared:.0%} of the validation samples or of the test samples are in both, and thresholds are never "
                "fitted on test data. Give other samples."
            )
    return split


def check_shape(role: str, split: Split, dataset: Dataset) -> None:
    if not dataset.fits(split):
        shape = tuple(split[:1].images().shape[1:])
        raise InputError(f"The {role} images have shape {shape}, but the test images {dataset.shape} (C, H, W).")


def training_split(settings: Settings, dataset: Dataset) -> Split | None:
    """For a user's model. That of a named data set is downloaded only now."""
    if dataset.train is None and settings.data in DOWNLOADS:
        try:
            view = View(classes=settings.classes, unknown=settings.unknown)
            return load_dataset(settings.data, Path(settings.data_root), view=view).train
        except InputError as error:
            log.warning("The scores that are fitted on training data are left out. %s", error)
    return dataset.train
