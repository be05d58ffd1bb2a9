"""Whether two splits hold the same samples."""

import math
from collections import Counter

from rsbench.data.dataset import Split, as_pixels

_BY_ACCIDENT = 0.05  # real splits share a few samples
_AT_ONCE = 256
_MOST_BYTES = 2**28


def _hashes(split: Split) -> Counter[int]:
    parts = (as_pixels(split[start : start + _AT_ONCE].images()).numpy() for start in range(0, len(split), _AT_ONCE))
    # Texts are filled up with zeros, to the width of their own split.
    return Counter(hash(sample.tobytes().rstrip(b"\0")) for part in parts for sample in part)


def copied_share(split: Split, test: Split, limit: int | None = None) -> float:
    """The share of either that is also in the other, or 0 if chance explains it. It decodes, and so checks, ``split``.

    Past the ``limit``, it looks at as many test samples as fit into 256 MiB.
    """
    ours, tested = _hashes(split), _hashes(test[: limit and max(limit, _MOST_BYTES // test[:1].nbytes)])
    return max(_beyond_chance(ours, tested), _beyond_chance(tested, ours))


def _beyond_chance(samples: Counter[int], pool: Counter[int]) -> float:
    """A fresh sample of a table with few values is in the pool about as often as one of its own has a twin there."""
    found = sum(count for sample, count in samples.items() if sample in pool) / samples.total()
    twins = sum(count for count in pool.values() if count > 1) / pool.total()
    luck = 3 * math.sqrt(twins * (1 - twins) * (1 / samples.total() + 2 / pool.total()))
    return found if found >= _BY_ACCIDENT + twins + luck else 0.0
