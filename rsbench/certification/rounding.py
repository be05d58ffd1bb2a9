"""How far floating-point arithmetic can move the result of one operation (Higham 2002, section 3.1).

A sum of n products, added in any order, is off by at most ((1 + u)ⁿ − 1) times the sum of their sizes, where u is the
unit roundoff. The bounds carry each such error through the later layers, as they carry the perturbation.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rsbench.certification.nodes import Affine, Interval, Maximum, Node, Nonlinear, Rounded

_FURTHER_STEPS = 8  # for a bias, a factor, a root or a division; and the error of an exponential
_OF_THE_PROVER = 2.0**-28  # its own sums have up to 2²⁴ terms, in float64, over twice each value's size


class Overflow(Exception):
    """Somewhere in the region, a value may pass the largest number of its type."""


class RoundingErrors:
    """It reads the ``bounds`` of a node's inputs when it is asked about that node."""

    def __init__(self, bounds: Mapping[Node, Interval]) -> None:
        self.bounds, self._known = bounds, dict[Node, tuple[Tensor, int]]()

    def of(self, node: Rounded) -> Tensor:
        size, terms = self._terms(node.inputs[0])
        limits = torch.finfo(node.dtype or torch.float64)
        if not size.max() <= limits.max:
            raise Overflow
        steps = terms + _FURTHER_STEPS
        return (math.expm1(steps * limits.eps / 2) + _OF_THE_PROVER) * size + steps * limits.tiny * (size > 0)

    def _terms(self, node: Node) -> tuple[Tensor, int]:
        """(the summed size of the terms of each value, the most terms that are not 0)."""
        if not node.inputs or isinstance(node, Nonlinear | Rounded | Maximum):
            return torch.maximum(*map(torch.abs, self.bounds[node])), 1
        if node not in self._known:
            sizes, counts = zip(*map(self._terms, node.inputs), strict=True)
            size = node.spread(*sizes) + (node.shift.abs() if isinstance(node, Affine) else 0)
            self._known[node] = size, max(counts) * max(1, min(node.terms, int(sizes[0].count_nonzero())))
        return self._known[node]
