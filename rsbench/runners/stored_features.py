"""A frozen backbone's features of the training data, computed once for all competitors and seeds."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsbench.core.compute import Batcher, full_precision
from rsbench.core.digest import digest
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.data.dataset import MAX_SPLIT_BYTES, Split, as_pixels
from rsbench.models.backbones import Backbone
from rsbench.storage import keys
from rsbench.storage.store import Card, Store

_AT_ONCE = 512  # images in a stored entry, so that a kill loses little


class StoredFeatures:
    def __init__(self, backbone: Backbone, name: str, store: Store, device: torch.device, batcher: Batcher) -> None:
        self.backbone, self.store, self.device, self.batcher = backbone.eval(), store, device, batcher
        weights = [*backbone.standardise.state_dict().values(), *backbone.net.state_dict().values()]
        self.key = digest([name, str(backbone.resize), *weights])
        self._splits: dict[str, Split] = {}

    def check_size(self, split: Split) -> None:
        if (size := 4 * len(split) * self.backbone.net_width) > MAX_SPLIT_BYTES:
            raise InputError(
                f"The features of {len(split):,} images take {size / 2**30:.0f} GiB; the limit is "
                f"{MAX_SPLIT_BYTES // 2**30} GiB. Use --train-limit."
            )

    def count(self) -> int:
        """About how many images' features are stored."""
        return _AT_ONCE * len(self.store.list_keys(keys.of_features(self.key)))

    def of(self, split: Split) -> Split:
        """The same samples, with the features [n, F, 1, 1] in place of the images."""
        if split.fingerprint not in self._splits:
            table, places = self._table(split), np.zeros(split.index.max(initial=0) + 1, dtype=np.int64)
            places[split.index] = np.arange(len(split))
            self._splits[split.fingerprint] = replace(split, read=lambda rows: table[places[rows]])
        return self._splits[split.fingerprint]

    def _table(self, split: Split) -> Tensor:
        table = torch.empty(len(split), self.backbone.net_width, 1, 1)
        with progress_bar("Extracting features", len(split)) as bar:
            for start in range(0, len(split), _AT_ONCE):
                images = split[start : start + _AT_ONCE].images()
                entry = self.store.get_or_put(
                    keys.of_features(self.key), digest(images), partial(self._extract, images)
                )
                table[start : start + len(images)] = entry.tensors["features"]
                bar.update(len(images))
        return table

    @torch.no_grad()
    def _extract(self, images: Tensor) -> tuple[Card, dict[str, Tensor]]:
        self.backbone.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        with full_precision(self.device):
            (features,) = self.batcher.map(lambda x: (self.backbone.frozen_part(as_pixels(x, self.device)),), images)
        return {}, {"features": features}
