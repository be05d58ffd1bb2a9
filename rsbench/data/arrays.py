"""Arrays as people save them, checked and turned into images and labels."""

import numpy as np
import torch
from torch import Tensor

from rsbench.core.domain import TOLERANCE
from rsbench.core.errors import InputError, OtherTask
from rsbench.data.dataset import MAX_CLASSES

_MAX_CHANNELS = 4
_CHUNK_VALUES = 2**22


def channels_first(array: np.ndarray, name: str) -> np.ndarray:
    """A view [n, C, H, W] of images whose channels come first, last or not at all."""
    if not array.size:
        raise InputError(f"{name} is empty (shape {array.shape}). Save at least one image.")
    if array.ndim == 3:
        return array[:, None]
    if array.ndim == 4:
        first, last = array.shape[1], array.shape[3]
        as_first, as_last = (_channel_rank(size) for size in (first, last))
        if as_first > as_last or first == last == 1:
            return array
        if as_last > as_first:
            return array.transpose(0, 3, 1, 2)
        if as_first:
            raise InputError(
                f"{name} has shape {array.shape}, so its channels could come first or last. "
                "Pass tensors to rsbench.evaluate, which takes channels first."
            )
    raise InputError(
        f"{name} has shape {array.shape}, which is not a stack of 2-D images. "
        f"Save it as (n, H, W), (n, H, W, C) or (n, C, H, W), with at most {_MAX_CHANNELS} channels. "
        "For a 3-D volume or other inputs, give --bounds."
    )


def are_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether images [n, ., ., .] can only be meant as (n, H, W, C)."""
    return len(shape) == 4 and shape[1] > _MAX_CHANNELS and shape[2] > _MAX_CHANNELS and shape[3] in (1, 3)


def _channel_rank(size: int) -> int:
    """How readily an axis of this size is taken for the channels."""
    return {1: 3, 3: 2}.get(size, int(size <= _MAX_CHANNELS))


def checked_values(array: np.ndarray, name: str) -> Tensor:
    """Inputs of any shape and range, as float32."""
    if array.dtype.kind not in "buif" or array.size == 0 or array.ndim < 2:
        raise InputError(f"{name} must hold numbers of shape (n, ...), not {array.dtype} of shape {array.shape}.")
    values = torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)
    if not values.isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values. Fill them in, or remove those samples.")
    return values


def checked_inputs(array: np.ndarray, name: str, has_bounds: bool) -> Tensor:
    """Without bounds they must be images (n, C, H, W), or lie in [0, 1] as pixels do."""
    if array.ndim == 4 and not has_bounds:
        return checked_images(array, name)
    values = checked_values(array, name)
    if not has_bounds and (values.min() < -TOLERANCE or values.max() > 1 + TOLERANCE):
        raise InputError(
            f"{name} has shape {array.shape} and values from {values.min():.4g} to {values.max():.4g}. Give the range "
            "of valid values as --bounds; ε is then in the same units. Images are (n, C, H, W), in [0, 1]."
        )
    return values if has_bounds else values.clamp_(0, 1)


def checked_images(array: np.ndarray, name: str) -> Tensor:
    """Images [n, C, H, W] as uint8 where that loses nothing, else as float32 in [0, 1]."""
    if array.dtype.kind not in "buif" or array.size == 0:
        raise InputError(f"{name} holds no pixels (shape {array.shape}, type {array.dtype}). Save numbers.")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinite values. Remove those images.")
    seen = f"{name} has {array.dtype} values from {low:.4g} to {high:.4g}"
    if array.dtype.kind in "ui":
        if low < 0 or high > 255:
            raise InputError(f"{seen}. Rescale them to uint8 from 0 to 255, or to floats from 0 to 1.")
        if high == 1:
            raise InputError(f"{seen}, which is nearly black out of 255. Save floats, in which 1 means white.")
        return torch.from_numpy(np.require(array, np.uint8, "W"))
    if low < -TOLERANCE:
        raise InputError(
            f"{seen}, so it looks standardised, and ε would not be in pixel units. Save the pixels in "
            "[0, 1], and give your model's normalisation with --mean and --std. For other data, give --bounds."
        )
    if high > 1 + TOLERANCE:
        raise InputError(
            f"{seen}, but floats must lie in [0, 1]. Divide by 255, or save them as uint8. For other data than "
            "images, give --bounds."
        )
    return _compact(array)


def _compact(array: np.ndarray) -> Tensor:
    levels = np.empty(array.shape, np.uint8)
    rows = max(1, _CHUNK_VALUES // array[0].size)
    for start in range(0, len(array), rows):
        scaled = array[start : start + rows].astype(np.float32) * 255
        levels[start : start + rows] = scaled.round()
        if np.abs(scaled - levels[start : start + rows]).max() > 255 * TOLERANCE / 10:
            return torch.from_numpy(array.astype(np.float32)).clamp_(0, 1)
    return torch.from_numpy(levels)


def checked_labels(array: np.ndarray, name: str) -> Tensor:
    """[n] int64, from class numbers in a vector or a column, or from one-hot rows."""
    if not array.size:
        raise InputError(f"{name} is empty. Save at least one image, with its class.")
    if array.dtype.kind not in "buif":
        raise InputError(
            f"{name} holds no class numbers (shape {array.shape}, type {array.dtype}). "
            "Save integers from 0, and the names as class_names."
        )
    if array.ndim in (3, 4) and min(array.shape[-3:-1] if array.shape[-1] < 5 else array.shape[-2:]) > 1:
        raise OtherTask(f"{name} holds masks. Give --task segmentation, or one class for each image.", "segmentation")
    if array.ndim == 2 and array.shape[1] > 1:
        if np.isin(array, (0, 1)).all() and (array.sum(1) != 1).any():
            raise OtherTask(
                f"{name} holds several labels a sample. Give --task multilabel, or one class.", "multilabel"
            )
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise InputError(f"{name} holds soft targets. Save one class for each image.")
        array = array.argmax(1)
    if array.ndim == 0 or array.size != len(array):
        raise InputError(f"{name} has shape {array.shape}. Save one class number for each image.")
    values = array.reshape(-1).astype(np.float64)
    valid = (values >= 0) & (values < MAX_CLASSES) & (values == values.round())
    if not valid.all():
        row = int(np.argmin(valid))
        raise InputError(f"{name}[{row}] is {values[row]:g}. Labels must be whole numbers from 0 to {MAX_CLASSES - 1}.")
    return torch.from_numpy(values.astype(np.int64))
