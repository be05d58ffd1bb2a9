"""Models of texts. Each is called with a list of strings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from rsbench.core.compute import device_of
from rsbench.core.errors import InputError
from rsbench.data.tokens import Tokeniser


class FromTransformers(nn.Module):
    """A sequence classifier of transformers, with its tokeniser."""

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int | None = None) -> None:
        super().__init__()
        if model.config.problem_type in ("multi_label_classification", "regression"):
            raise InputError(f"This text model is for {model.config.problem_type}. rsbench needs one class a text.")
        self.model, self.tokeniser = model, Tokeniser.of(tokenizer, model.config, max_tokens)
        self.classes = np.array([name for _, name in sorted(model.config.id2label.items())])
        self.training = model.training

    @classmethod
    def of_pipeline(cls, pipeline: Any) -> "FromTransformers":
        options = dict(pipeline._preprocess_params)
        if others := options.keys() - {"max_length", "truncation", "padding"}:
            raise InputError(
                f"The pipeline tokenises with {min(others)}, which rsbench would leave out. Give a function from a "
                "list of texts to their scores."
            )
        return cls(pipeline.model, pipeline.tokenizer, options.get("max_length") if options.get("truncation") else None)

    def reading(self, max_tokens: int) -> None:
        self.tokeniser = Tokeniser.of(self.tokeniser.backend, self.model.config, max_tokens)

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokeniser(texts, padding=len(texts) > 1, return_tensors="pt")
        return self.model(**tokens.to(device_of(self))).logits


def as_scores(outputs: Any) -> Any:
    """A function of texts may return plain lists."""
    if not isinstance(outputs, list) or not outputs or isinstance(outputs[0], Tensor):
        return outputs
    if not isinstance(outputs[0], Mapping) and (table := np.asarray(outputs)).dtype.kind in "buif":
        return table
    raise InputError(
        f"The model returns {outputs[0]!r:.80} for a text. Return a number for each class, in a fixed order. A "
        "text-classification pipeline may be given as it is."
    )
