"""Each sample's best point so far, kept on the device with no wait for it."""

import torch
from torch import Tensor


class Best:
    """The highest value seen for each of n samples, and what came with it. ``tables`` are [n, ...] and are copied."""

    def __init__(self, *tables: Tensor) -> None:
        self._n = len(tables[0])
        self._tables = [torch.cat([table, table[:1]]) for table in tables]  # losers are written to the spare row
        self.tables = [table[: self._n] for table in self._tables]
        self.values = torch.full((self._n,), -torch.inf, dtype=torch.float32, device=tables[0].device)

    def update(self, rows: Tensor, values: Tensor, *parts: Tensor) -> None:
        """A row may come several times; among equal values the first wins. NaN never does."""
        values = values.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)
        highest = self.values.scatter_reduce(0, rows, values, "amax")
        wins = (values == highest[rows]) & (values > self.values[rows])
        order = torch.arange(len(rows), dtype=torch.float32, device=rows.device)
        first = torch.full_like(highest, torch.inf).scatter_reduce_(0, rows, order.where(wins, torch.inf), "amin")
        slots = rows.where(first[rows] == order, self._n)
        for table, part in zip(self._tables, parts, strict=True):
            table.index_copy_(0, slots, part)
        self.values = highest
