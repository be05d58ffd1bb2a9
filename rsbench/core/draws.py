"""How the draws of a user's random model can be batched, with no sample's answer depending on another sample."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

Noise = Literal["shared", "independent", "entangled"]
"""One draw serves a whole batch; or each row of a batch gets its own; or neither can be shown."""
_COPIES, _MOST_ROWS = 16, 64
_SEEDS = 8
_EXCESS = 2.5  # times the variance between calls that independent rows give; a shared tenth of the noise reaches it


def noise_of(call: Callable[..., Tensor], batch: Tensor) -> Noise:
    """``call(x, seed)`` gives the outputs [B, W] of one draw."""
    if any(depends_on_neighbours(partial(call, seed=seed), batch) for seed in range(2)):
        return "entangled"
    pair = batch[:2].repeat_interleave(_COPIES, 0)
    copies = torch.stack([call(pair, seed) for seed in range(_SEEDS)]).unflatten(1, (-1, _COPIES))
    alone = torch.stack([torch.cat([call(one, seed) for one in batch[:2].split(1)]) for seed in range(_SEEDS)])
    if _nearly_equal(copies, alone[:, :, None].expand_as(copies)):
        return "shared"
    between, within = _COPIES * copies.mean(2).var(0).mean(), copies.var(2).mean()
    return "independent" if between < _EXCESS * within else "entangled"


def depends_on_neighbours(call: Callable[[Tensor], Tensor], batch: Tensor) -> bool:
    """Each sample beside copies of itself. The batch keeps its size, so that rounding and noise stay the same."""
    beside_copies = torch.stack([call(batch[[k] * len(batch)])[k] for k in range(len(batch))])
    return not _nearly_equal(beside_copies, call(batch))


def _nearly_equal(first: Tensor, second: Tensor) -> bool:
    scale = float(second.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


def over_draws(call: Callable[[Tensor, int], Tensor], x: Tensor, draws: Sequence[int], as_copies: bool) -> Tensor:
    """[B, S, W]. ``as_copies`` makes several draws in one call on copies of the samples, with the first's seed."""
    size = max(1, min(_COPIES, _MOST_ROWS // max(1, len(x)))) if as_copies else 1
    groups = [draws[start : start + size] for start in range(0, len(draws), size)]
    parts = [call(x.repeat_interleave(len(seeds), 0) if len(seeds) > 1 else x, seeds[0]) for seeds in groups]
    return torch.cat([part.unflatten(0, (len(x), len(seeds))) for part, seeds in zip(parts, groups, strict=True)], 1)
