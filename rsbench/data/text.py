"""A file of texts, or a list of them, as a `Dataset`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rsbench.core.errors import InputError
from rsbench.core.texts import ROOM, checked_texts, decoded, encoded
from rsbench.data.dataset import Columns, Dataset, Split, View, shuffled_if_grouped
from rsbench.data.table_files import TableFile, read_table_file, table_name
from rsbench.data.tokens import PADDING, Tokeniser, from_hub

log = logging.getLogger(__name__)
MAX_TOKENS = 2**28  # of a whole file
_AT_ONCE = 1024


def text_split(given: Any, name: str) -> Split:
    texts = checked_texts(given, name)
    width, labels = max(map(len, texts)) + ROOM, torch.zeros(len(texts), dtype=torch.long)
    return Split(np.arange(len(texts)), labels, lambda rows: encoded([texts[row] for row in rows], width))


def load_text(file: TableFile, columns: Columns, view: View, for_training: bool) -> Dataset:
    """If nothing is trained and no split is asked for, every row is a test row."""
    target, column = file.name_of(columns.target, "--target"), file.name_of(str(columns.text), "--text")
    if target == column:
        raise InputError(f"--text and --target both name the column {column!r}.")

    def texts_of(source: TableFile, name: str) -> list[str]:
        cells = source.filled(name)
        return (cells.str.split().str.join(" ") if for_training else cells).tolist()

    def encode(path: Path) -> Split:
        other = read_table_file(path)
        name = other.cells.columns[0] if other.cells.shape[1] == 1 else other.name_of(column, "--text")
        return text_split(texts_of(other, name), path.name)

    texts, (labels, class_names) = texts_of(file, column), file.labels(target)
    everything, name = replace(text_split(texts, file.path.name), labels=labels), table_name(file.path)
    dataset = Dataset(name, everything, declared_classes=class_names, kind="text", encode=encode, assumes_order=True)
    if for_training:
        return _split_for_training(dataset, texts, columns, view)
    if view.split or view.test_share:
        return replace(dataset, test=everything.shuffled()).with_test_held_out(view)
    return replace(dataset, test=shuffled_if_grouped(everything))


def _split_for_training(dataset: Dataset, texts: Sequence[str], columns: Columns, view: View) -> Dataset:
    """A text that comes again is dropped before the split, or the test would hold training texts."""
    length, hub = columns.max_tokens, [from_hub(kind, columns.encoder) for kind in ("AutoTokenizer", "AutoConfig")]
    tokeniser = Tokeniser.of(hub[0], hub[1], length)
    if len(texts) * length > MAX_TOKENS:
        raise InputError(f"{len(texts)} texts of {length} tokens pass the limit of {MAX_TOKENS:,}. Lower --max-tokens.")
    parts = (texts[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE))
    tokens = torch.cat([tokeniser.padded(part, length).int() for part in parts])
    if full := int((tokens[:, -1] != PADDING).sum()):
        log.info("%d texts reach --max-tokens (%d), and are read only that far.", full, length)
    firsts = np.sort(np.unique(tokens.numpy(), axis=0, return_index=True)[1])
    if again := len(tokens) - len(firsts):
        log.info("%d texts of %s repeat earlier ones as far as they are read, and are dropped.", again, dataset.name)
    dataset = replace(dataset, test=dataset.test[firsts].shuffled()).with_test_held_out(view)
    assert dataset.train

    def as_tokens(x: Tensor) -> Tensor:
        return tokeniser.padded(decoded(x), length).float()[:, None, None]

    return replace(dataset, train=replace(dataset.train, hashed_as=as_tokens))
