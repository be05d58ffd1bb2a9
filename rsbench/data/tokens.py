"""Hugging Face's files, and a tokeniser that knows how much of a text its model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rsbench.core.errors import InputError, import_extra, summary

PADDING = -1
_NO_LIMIT = 2**20  # transformers writes a huge number for none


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


@dataclass(frozen=True)
class Tokeniser:
    """Attacks find it as the ``tokeniser`` of any part of a model."""

    backend: Any
    limit: int | None

    @classmethod
    def of(cls, backend: Any, config: Any, max_tokens: int | None) -> Self:
        """Without ``max_tokens``, it reads as much as the model can."""
        if len(backend) <= len(backend.all_special_ids):
            raise InputError(f"hf:{config.name_or_path} has no vocabulary. Save its tokenizer beside it.")
        positions = getattr(config, "max_position_embeddings", -1)
        most = min(backend.model_max_length, positions if positions > 0 else _NO_LIMIT)
        if max_tokens and max_tokens > most:
            raise InputError(f"hf:{config.name_or_path} reads at most {most} tokens. Lower --max-tokens.")
        return cls(backend, max_tokens or (most if most < _NO_LIMIT else None))

    def __call__(self, texts: Sequence[str], **options: Any) -> Any:
        return self.backend([*texts], truncation=bool(self.limit), max_length=self.limit, **options)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def padded(self, texts: Sequence[str], width: int | None = None) -> Tensor:
        """[n, ``width`` or the most tokens], filled up with `PADDING`."""
        rows = self(texts)["input_ids"]
        width = width or max(1, *map(len, rows))
        return torch.tensor([row + [PADDING] * (width - len(row)) for row in rows])

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return [*map(len, self(texts)["input_ids"])]

    def read_part(self, text: str) -> tuple[int, int]:
        """The characters from and up to which the model reads."""
        found = self([text], return_offsets_mapping=True) if getattr(self.backend, "is_fast", False) else None
        if not found or len(found["input_ids"][0]) != self.limit:
            return 0, len(text)
        starts, stops = zip(*(span for span in found["offset_mapping"][0] if span[1]), strict=True)
        return min(starts), max(stops)
