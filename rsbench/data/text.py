"""A CSV file of texts as a `Dataset`. A text is its encoder's token numbers [1, 1, L], then `PADDING`."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.data.dataset import Columns, Dataset, Split, View, without_labels
from rsbench.data.table_files import TableFile, read_table_file, table_name

log = logging.getLogger(__name__)
PADDING = -1
MAX_TOKENS = 2**28  # of a whole file
_AT_ONCE = 1024


def from_hub(kind: str, name: str, **arguments: Any) -> Any:
    """``transformers.KIND.from_pretrained`` of a repository or a folder, whose own code is never run."""
    transformers = import_extra("transformers", "hf")
    hub = transformers.logging
    level, had_bars = hub.get_verbosity(), hub.is_progress_bar_enabled()
    hub.set_verbosity_error()  # or it lists the unused weights of the pretraining head, for every network
    hub.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **arguments)
    except Exception as error:  # the hub client's errors share no base class with those of transformers
        raise InputError(
            f"Cannot load hf:{name} ({summary(error)}). Check the name. If the download failed, "
            f"run 'hf download {name}' on a machine with a network and copy ~/.cache/huggingface here."
        ) from error
    finally:
        hub.set_verbosity(level)
        if had_bars:
            hub.enable_progress_bar()


def load_text(file: TableFile, columns: Columns, view: View) -> Dataset:
    """A text that comes again is dropped before the split, or the test would hold training texts."""
    target, column = file.name_of(columns.target, "--target"), file.name_of(str(columns.text), "--text")
    if target == column:
        raise InputError(f"--text and --target both name the column {column!r}.")
    texts, (labels, class_names) = _texts(file, column), file.labels(target)
    tokenizer = from_hub("AutoTokenizer", columns.encoder)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"hf:{columns.encoder} has no vocabulary. Save its tokenizer beside it.")
    positions = getattr(from_hub("AutoConfig", columns.encoder), "max_position_embeddings", columns.max_tokens)
    if columns.max_tokens > (most := min(tokenizer.model_max_length, positions)):
        raise InputError(f"hf:{columns.encoder} reads at most {most} tokens. Lower --max-tokens.")

    def encode(file: Path) -> Split:
        other = read_table_file(file)
        name = other.cells.columns[0] if other.cells.shape[1] == 1 else other.name_of(column, "--text")
        return without_labels(_tokens(tokenizer, _texts(other, name), columns.max_tokens))

    tokens = _tokens(tokenizer, texts, columns.max_tokens)
    if full := int((tokens[:, 0, 0, -1] != PADDING).sum()):
        log.info("%d texts reach --max-tokens (%d), and are read only that far.", full, columns.max_tokens)
    firsts = np.sort(np.unique(tokens.flatten(1).numpy(), axis=0, return_index=True)[1])
    if again := len(tokens) - len(firsts):
        log.info("%d texts of %s repeat earlier ones as far as they are read, and are dropped.", again, file.path.name)
    everything = Split(np.arange(len(labels)), labels, lambda rows: tokens[rows])[firsts]
    name = table_name(file.path)
    dataset = Dataset(name, everything.shuffled(), declared_classes=class_names, kind="text", encode=encode)
    return dataset.with_test_held_out(view)


def _texts(file: TableFile, column: str) -> pd.Series:
    return file.filled(column).str.split().str.join(" ")


def _tokens(tokenizer: Any, texts: pd.Series, length: int) -> Tensor:
    """As float32, like every other input. That is exact for a vocabulary of up to 16 million."""
    if len(texts) * length > MAX_TOKENS:
        raise InputError(f"{len(texts)} texts of {length} tokens pass the limit of {MAX_TOKENS:,}. Lower --max-tokens.")
    tokens = np.full((len(texts), length), PADDING, dtype=np.float32)
    for start in range(0, len(texts), _AT_ONCE):
        part = tokenizer(texts.iloc[start : start + _AT_ONCE].tolist(), truncation=True, max_length=length)
        for row, numbers in enumerate(part["input_ids"], start):
            tokens[row, : len(numbers)] = numbers
    return torch.from_numpy(tokens)[:, None, None]
