"""``FILE.onnx``. ONNX Runtime gives the answers that count, and a copy in PyTorch gives gradients and proofs."""

import hashlib
import logging
import math
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.core.seeds import make_generator
from rsbench.models.external.loaders.base import Built
from rsbench.models.external.loaders.saved import SavedModel

log = logging.getLogger(__name__)
_TYPES = {"tensor(float)": torch.float32, "tensor(double)": torch.float64, "tensor(float16)": torch.float16}
_AGREEMENT = 1e-3  # of the largest output
_TRIALS = 4


class OnnxFile(SavedModel):
    form, summary = "FILE.onnx", "A model for ONNX Runtime, from the extra onnx"

    def matches(self, spec: str) -> bool:
        return spec.lower().endswith(".onnx")

    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        if not (path := Path(spec)).is_file():
            raise InputError(f"The model file {path} does not exist. Check the path in --model.")
        with path.open("rb") as stream:
            return Built(OnnxModel(path), hashlib.file_digest(stream, "sha256").hexdigest())


class _Runtime:
    """Gives the outputs that hold scores, by name."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise InputError(f"Cannot load {path} ({summary(error)}).") from error
        (self.input, *others), outputs = self._session.get_inputs(), self._session.get_outputs()
        if others or self.input.type not in _TYPES:
            found = ", ".join(f"{one.name}: {one.type}" for one in (self.input, *others))
            raise InputError(f"rsbench attacks one input of floats, and {path.name} takes {found}.")
        self.places = {one.name: k for k, one in enumerate(outputs) if "float" in one.type or "double" in one.type}
        if not self.places:
            raise InputError(f"{path.name} gives only labels. Export it with its scores or probabilities.")
        self.batch, *self.shape = (size if isinstance(size, int) else None for size in self.input.shape or [None])

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        found = self._session.run([*self.places], {self.input.name: x.contiguous().numpy(force=True)})
        # scikit-learn's exporter gives a dict of probabilities for each row.
        tables = (one if isinstance(one, np.ndarray) else pd.DataFrame(one).to_numpy() for one in found)
        return {name: torch.tensor(table).to(x.device) for name, table in zip(self.places, tables, strict=True)}


class OnnxModel(nn.Module):
    """The copy answers only where a gradient is wanted. Unless it agrees at the first call, it is dropped."""

    uses_copy = False
    """Whether the copy gives every answer, as a trace needs."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._name, self._runtime, self._is_checked = path.name, _Runtime(path), False
        self._copy_batch: int | None = None
        self.copy = None
        onnx, converter = import_extra("onnx", "onnx"), import_extra("onnx2torch", "onnx")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.copy = converter.convert(onnx.load(path)).eval().requires_grad_(False)
        except Exception as error:
            self._drop_copy(f"it cannot be converted ({summary(error)})")

    @property
    def is_black_box(self) -> bool:
        return self.copy is None

    def _drop_copy(self, why: str) -> None:
        log.warning("%s is a black box, since %s.", self._name, why)
        self.copy = None

    def forward(self, x: Tensor) -> Any:
        x = self._laid_out(x).to(_TYPES[self._runtime.input.type])
        if self.copy is not None and not self._is_checked:
            self._check_copy(x)
        if self.copy is not None and (self.uses_copy or (torch.is_grad_enabled() and x.requires_grad)):
            outputs = _in_batches(self._of_copy, x, self._copy_batch)
        else:
            outputs = _in_batches(self._runtime, x, self._runtime.batch)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _laid_out(self, x: Tensor) -> Tensor:
        """Images are turned to channels-last if it declares that. With one channel, any shape of their size serves."""
        wanted: list[Any] = self._runtime.shape
        for form in (x, *([x.movedim(1, -1)] if x.ndim == 4 else [])):
            if len(wanted) == form.ndim - 1 and all(
                a in (None, b) for a, b in zip(wanted, form.shape[1:], strict=True)
            ):
                return form
        has_one_order = x.ndim < 4 or x.shape[1] == 1
        if has_one_order and None not in wanted and math.prod(wanted) == x[0].numel():
            return x.reshape(len(x), *wanted)
        if wanted:
            raise ValueError(f"it declares inputs of shape {tuple(wanted)}")
        return x

    def _of_copy(self, x: Tensor) -> dict[str, Tensor]:
        assert self.copy is not None
        found = self.copy(x)
        found = [found] if isinstance(found, Tensor) else found
        return {name: found[place] for name, place in self._runtime.places.items()}

    @torch.no_grad()
    def _check_copy(self, x: Tensor) -> None:
        """On the first sample and on noise around it. A graph for one batch size may not stand others."""
        noise = torch.randn(_TRIALS, *x.shape[1:], generator=make_generator("onnx")).to(x)
        trials = torch.cat([x[:1], x[:1] + noise * x.abs().max().clamp_min(1) / 10]).detach()
        expected, why = _in_batches(self._runtime, trials, self._runtime.batch), ""
        self._is_checked = True
        for size in (None, self._runtime.batch or 1):
            self._copy_batch = size
            try:
                found = _in_batches(self._of_copy, trials, self._copy_batch)
                for name, table in expected.items():
                    torch.testing.assert_close(found[name], table, rtol=0, atol=_AGREEMENT * float(table.abs().max()))
                return
            except Exception as error:
                why = summary(error)
        self._drop_copy(f"its converted copy does not agree with ONNX Runtime ({why})")


def _in_batches(call: Any, x: Tensor, size: int | None) -> dict[str, Tensor]:
    """With a fixed ``size``, the last batch is filled up with copies of the first sample."""
    if not size:
        return call(x)
    filled = torch.cat([x, x[:1].expand(missing, *x.shape[1:])]) if (missing := -len(x) % size) else x
    parts = [call(part) for part in filled.split(size)]
    return {name: torch.cat([part[name].reshape(size, -1) for part in parts])[: len(x)] for name in parts[0]}
