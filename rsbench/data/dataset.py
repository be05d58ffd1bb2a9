"""Labelled samples, in splits that decode only the rows that are asked for.

A table's row or a text is held as an image of one channel and one line, so that all stages serve those too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from rsbench.core.choices import Interpolation, Kind
from rsbench.core.compute import Batcher
from rsbench.core.digest import digest
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError
from rsbench.core.lexicon import Lexicon
from rsbench.core.progress import progress_bar
from rsbench.data.given_values import GivenValues
from rsbench.data.layout import Layout
from rsbench.data.pictures import Decoder, Framing, PixelFormat, decoder_to
from rsbench.data.scale import FeatureScale

MAX_SPLIT_BYTES = 16 * 2**30
HASHED_AT_ONCE = 1024  # images; another number would change every key
MAX_CLASSES = 50_000
VALIDATION_SHARE = 0.1
TEST_SHARE = 0.2
_BLOCKS, _NO_CHANCE = 8, 1e-9
_ORDER_SEED = 0  # NumPy's RandomState keeps its stream across versions, so splits never move


def as_pixels(images: Tensor, device: torch.device | None = None) -> Tensor:
    """Stored images as float32 in [0, 1]."""
    images = images.to(device)
    if images.dtype != torch.uint8:
        return images
    # By a plain number, CUDA multiplies with the reciprocal. Pixels would then differ from the CPU's, which L0 counts.
    return images.float().div_(images.new_full((), 255))


@dataclass(frozen=True)
class Split:
    """Some rows of a source. ``split[a:b]`` is again a split, and costs nothing."""

    index: np.ndarray
    """[n]: each sample's row in its source."""
    labels: Tensor
    """[n] int64."""
    read: Callable[[np.ndarray], Tensor]
    """Rows of the source to images [n, C, H, W]: uint8, or float32 if they fall between grey levels."""
    paths: Sequence[str] | None = None
    """Of each row of a source that is a folder."""
    given: Callable[[np.ndarray], Any] | None = None
    """Rows of a source that is no images to the user's own values: an array, or a data frame."""
    hashed_as: Callable[[Tensor], Tensor] = lambda images: images
    """Training texts are hashed as their tokens, so that a checkpoint's key covers the tokeniser too."""
    read_targets: Callable[[np.ndarray], Tensor] | None = None
    """Rows of the source to masks [n, H, W] or labels [n, L], with −1 for what is not scored. `labels` are then 0."""

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | np.ndarray) -> "Split":
        return replace(self, index=self.index[rows], labels=self.labels[rows])

    def images(self) -> Tensor:
        return self.read(self.index)

    def targets(self) -> Tensor:
        return self.read_targets(self.index) if self.read_targets else self.labels

    @property
    def nbytes(self) -> int:
        return len(self) * self[:1].images().nbytes

    def map(self, function: Callable[[Tensor], Tensor], device: torch.device, batcher: Batcher) -> Tensor:
        """``function`` of the pixels, of which only one batch is in memory at a time."""
        return batcher.map(
            lambda rows: (function(as_pixels(self[rows.numpy()].images(), device)),), torch.arange(len(self))
        )[0]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels and labels. Computing it decodes, and so checks, every image."""
        if self.read_targets:
            return digest([digest([self[k : k + 1].images(), self[k : k + 1].targets()]) for k in range(len(self))])
        chunks = []
        with progress_bar("Reading images", len(self)) as bar:
            for start in range(0, len(self), HASHED_AT_ONCE):
                chunks.append(digest(self.hashed_as(images := self[start : start + HASHED_AT_ONCE].images())))
                bar.update(len(images))
        return digest([self.labels, *chunks])

    def shuffled(self) -> "Split":
        return self[np.random.RandomState(_ORDER_SEED).permutation(len(self))]

    def rank_in_class(self, seed: int = _ORDER_SEED) -> np.ndarray:
        """[n]: each sample's place, from 0, in a fixed random order of its class."""
        labels = self.labels.numpy()
        # Lots go by the row in the source. By place, they would undo `shuffled`, which draws the same permutation.
        lots = np.random.RandomState(seed).permutation(len(self))[self.index.argsort().argsort()]
        order = np.lexsort((lots, labels))
        ranks = np.empty(len(self), dtype=np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(labels[order], labels[order])
        return ranks

    def hold_out(self, share: float, seed: int = _ORDER_SEED) -> tuple["Split", "Split"]:
        """(the rest, a fixed ``share`` of each class). A class of two or more appears on both sides."""
        labels = self.labels.numpy()
        counts = np.bincount(labels)
        held = np.minimum(np.maximum(np.round(counts * share), 1), counts - 1)
        is_held = self.rank_in_class(seed) < held[labels]
        return self[np.flatnonzero(~is_held)], self[np.flatnonzero(is_held)]


def make_split(labels: Tensor, read: Callable[[np.ndarray], Tensor]) -> Split:
    return shuffled_if_grouped(Split(np.arange(len(labels)), labels, read))


def without_labels(inputs: Tensor, given: Any = None) -> Split:
    labels = torch.zeros(len(inputs), dtype=torch.long)
    return Split(np.arange(len(inputs)), labels, lambda rows: inputs[rows].contiguous(), given=rows_of(given))


def rows_of(given: Any) -> Callable[[np.ndarray], Any] | None:
    """`Split.given`, for an array or a data frame."""
    return None if given is None else getattr(given, "iloc", given).__getitem__


def shuffled_if_grouped(split: Split) -> Split:
    """Rows keep their order, unless the first N would then hold the classes unfairly. Masks are not read for that."""
    has_masks = split[:1].targets().ndim > 2
    return split.shuffled() if not has_masks and is_grouped(split.targets().numpy()) else split


def is_grouped(labels: np.ndarray) -> bool:
    """Whether the classes come in runs, or their shares drift, beyond all chance. Of [n, L], whether any label's do."""
    if labels.ndim == 2:
        return any(is_grouped(column) for column in labels.T)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    n, changes = len(labels), np.count_nonzero(np.diff(labels))
    if not 1 < len(counts) < n:
        return False
    by_chance = (n - 1) - (counts * (counts - 1)).sum() / n
    if changes == len(counts) - 1 or (
        changes < by_chance / 2 and scipy.stats.poisson.cdf(changes, by_chance) < _NO_CHANCE
    ):
        return True
    table = np.zeros((min(_BLOCKS, n), len(counts)))
    np.add.at(table, (np.arange(n) * len(table) // n, classes), 1)
    return bool(scipy.stats.chi2_contingency(table).pvalue < _NO_CHANCE)


@dataclass(frozen=True)
class Columns:
    """What to take from a table's file."""

    target: str
    text: str | None = None
    ignore: tuple[str, ...] = ()
    decimal: str | None = None
    encoder: str = ""
    max_tokens: int = 0
    keep: tuple[str, ...] = ()


@dataclass(frozen=True)
class RowRules:
    """What the user says of a table's possible rows. These are the settings of the same names."""

    swaps: int = 0
    one_hot: tuple[tuple[str, ...], ...] = ()
    categorical: tuple[str, ...] = ()
    only_up: tuple[str, ...] = ()
    only_down: tuple[str, ...] = ()
    real: tuple[str, ...] = ()
    valid: str | Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class View:
    """How a source is to be read."""

    framing: Framing | None = None
    interpolation: Interpolation | None = None
    classes: str | None = None
    samples: str | None = None
    cache: Path | None = None
    columns: Columns | None = None
    split: int = 0
    test_share: float | None = None
    """These two divide a source that has no splits."""
    bounds: str | None = None
    """With these, the values are taken as they were saved."""
    fixed: tuple[str, ...] = ()
    pixels: PixelFormat = field(default_factory=PixelFormat)
    rules: RowRules = RowRules()
    lexicon: Lexicon | None = None
    unknown: tuple[str, ...] = ()
    task: str | None = None
    ignore_label: int | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    test: Split
    train: Split | None = None
    validation: Split | None = None
    declared_classes: tuple[str, ...] | None = None
    """The class names, if the source gives them. Otherwise the labels seen may be only some of the classes."""
    kind: Kind = "image"
    decoder: Decoder | None = None
    """Of a source that is image files."""
    note: str = ""
    """What the tables must say of how it was read."""
    encode: Callable[[Path], Split] | None = None
    """Of a table or texts: makes the rows of another file like its own."""
    was_unsplit: bool = False
    given_domain: Domain | None = None
    layout: Layout | None = None
    """Of a table."""
    scale: FeatureScale | None = None
    """Of a table whose ε is a share of each feature's range."""
    given_values: GivenValues | None = None
    """Of all its splits, and of other samples that were read like them."""
    assumes_order: bool = False
    """Whether the numbers of its classes come from sorting their names."""
    unknown: Split | None = None
    """The test samples of the classes that are left out."""
    label_names: tuple[str, ...] = ()
    """Of several labels a sample. The classes are then "no" and "yes"."""
    is_training_data: bool = False
    """Whether the test split is taken from a folder called train."""
    pixels: PixelFormat = field(default_factory=PixelFormat)

    @property
    def domain(self) -> Domain:
        return self.given_domain or Domain.of(self.kind)

    @property
    def file_decoder(self) -> Decoder:
        """Makes any image file like the data's own images."""
        return self.decoder or decoder_to(self.shape, self.pixels)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W), unless the kind is ``array``."""
        return self.decoder.shape if self.decoder else tuple(self.test[:1].images().shape[1:])

    def fits(self, split: Split) -> bool:
        """Whether its samples have the shape of the data's. Texts may have any length."""
        return self.kind == "text" or tuple(split[:1].images().shape[1:]) == self.shape

    @cached_property
    def target_shape(self) -> tuple[int, ...]:
        """Of one sample's: empty for a class, (H, W) for a mask, and (L,) for several labels."""
        return tuple(self.test[:1].targets().shape[1:])

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        splits = [split for split in (self.test, self.train, self.validation) if split]
        largest = max(int(split.labels.max()) for split in splits)
        return self.declared_classes or tuple(str(k) for k in range(largest + 1))

    @property
    def n_classes(self) -> int:
        return len(self.class_names)

    def for_training(self, limit: int | None = None) -> tuple[Split, Split]:
        """(the first ``limit`` training samples, the validation split, which nothing trains on)."""
        if self.kind == "array":
            raise InputError(
                "The competitors train on images, tables and texts, where ε is on pixels in [0, 1] or a share of each "
                f"feature's range. With --bounds, or inputs of shape {self.shape}, ε would mean something else. "
                "Attack a trained model of your own by itself."
            )
        if self.train is None:
            raise InputError(
                f"{self.name} has only a test split, and competitors need training data. Add x_train and "
                "y_train (or a train/ folder), or attack a trained model with --model FILE.py:factory."
            )
        splits = filter(None, (self.train, self.validation, self.test))
        absent = sorted({*range(self.n_classes)}.difference(*(split.labels.unique().tolist() for split in splits)))
        if absent and not self.declared_classes:
            raise InputError(
                f"No sample of {self.name} has the label {absent[0]}, so the competitors would get a class that does "
                "not exist. Number the labels from 0 without gaps; if it does exist, name every class in class_names."
            )
        train, validation = (self.train, self.validation) if self.validation else self.train.hold_out(VALIDATION_SHARE)
        train = train[:limit]
        if (len(train.labels.unique()) < 2 and not self.target_shape) or not validation:
            raise InputError(
                f"Training needs two or more classes and some samples to hold out, but {self.name} gives "
                f"{len(train)} training samples of {len(train.labels.unique())} classes. Use more samples."
            )
        for name, split in (("training", train), ("validation", validation)):
            if (shape := tuple(split[:1].images().shape[1:])) != self.shape:
                raise InputError(
                    f"The {name} images of {self.name} have shape {shape} (C, H, W), but the test images "
                    f"have {self.shape}. Save all splits at one size."
                )
        return train, validation

    def with_test_held_out(self, view: View) -> "Dataset":
        """For a source that has no splits: most of it to train on, and the rest as the test split."""
        train, test = self.test.hold_out(view.test_share or TEST_SHARE, view.split)
        if not test:
            raise InputError(f"{self.name} has one sample a class, which is too few to train on. Add more.")
        return replace(self, train=train, test=test, was_unsplit=True)
