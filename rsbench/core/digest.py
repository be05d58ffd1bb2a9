"""Content hashes, by which finished work is found again."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor


def digest(content: Any) -> str:
    """A hash of anything that JSON can hold, tensors included."""
    text = json.dumps(content, sort_keys=True, default=_tensor_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _tensor_digest(tensor: object) -> list[str]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Cannot hash a {type(tensor).__name__}")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    raw = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return [str(tensor.dtype), str(list(tensor.shape)), hashlib.sha256(raw.data).hexdigest()]
