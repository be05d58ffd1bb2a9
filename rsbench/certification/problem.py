"""What is left of a network within one region: its unstable units, each affine in the input and the earlier ones."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from rsbench.certification.activations import Activation
from rsbench.certification.coefficients import Coefficients
from rsbench.certification.crown import Crown
from rsbench.certification.nodes import Node, Nonlinear
from rsbench.certification.region import Region

MOST_WEIGHTS = 2**23
_DENSE_FROM = 0.2


class TooLarge(Exception):
    """It would have more than `MOST_WEIGHTS`."""


@dataclass(frozen=True)
class Layer:
    """z = matrix·v + bias ± error, where v is the input's offset followed by the outputs of all earlier units."""

    activation: Activation
    units: slice
    matrix: Any
    bias: Tensor
    """[units, 1]."""
    error: Tensor
    """[units]: how far rounding may move z."""

    @cached_property
    def products(self) -> tuple[Tensor, Tensor]:
        """The matrix and its transpose, in the type of the bias."""
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
            return _tensor(self.matrix, self.bias.dtype), _tensor(self.matrix.T.tocsr(), self.bias.dtype)


def _tensor(matrix: Any, dtype: torch.dtype) -> Tensor:
    if matrix.nnz > _DENSE_FROM * np.prod(matrix.shape):
        return torch.from_numpy(matrix.toarray()).to(dtype)
    return torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape, dtype=dtype)


@dataclass(frozen=True)
class Problem:
    region: Region
    layers: list[Layer]

    @property
    def inputs(self) -> int:
        return len(self.region.low)

    @property
    def size(self) -> int:
        """The length of v."""
        return self.inputs + (self.layers[-1].units.stop if self.layers else 0)

    @cached_property
    def single(self) -> Self:
        """In float32, which serves for searching, but never for a proof."""
        layers = [replace(layer, bias=layer.bias.float(), error=layer.error.float()) for layer in self.layers]
        return replace(self, region=self.region.to(torch.float32), layers=layers)

    def before(self, depth: int) -> Self:
        earlier = replace(self, layers=self.layers[:depth])
        vars(earlier)["single"] = replace(self.single, layers=self.single.layers[:depth])
        return earlier

    def run(self, offsets: Tensor) -> Tensor:
        """v [size, B] of the network itself, for ``offsets`` [D, B]."""
        for layer in self.layers:
            offsets = torch.cat([offsets, layer.activation(layer.products[0] @ offsets + layer.bias)])
        return offsets


@dataclass(frozen=True)
class Reduced:
    """``weights`` [size, R] and ``constants`` [R] give the functions to bound; ``low`` and ``high`` [U] bound z."""

    problem: Problem
    weights: Tensor
    constants: Tensor
    low: Tensor
    high: Tensor


def reduce(crown: Crown, objectives: Tensor) -> Reduced:
    """``objectives`` [R, N] weigh the class scores. Units that none of them depends on are left out."""
    graph, inputs = crown.graph, len(crown.region.low)
    nodes = [node for node in graph.nodes if isinstance(node, Nonlinear)]
    unstable = {node: crown.unstable(node) for node in nodes}
    slopes = {node: node.activation.line(*crown.bounds[node.inputs[0]], True)[0] * ~unstable[node] for node in nodes}
    ends = inputs + np.cumsum([0, *(int(unstable[node].sum()) for node in nodes)])
    columns = {
        node: unstable[node].flatten().cumsum(0).view(node.shape) + int(ends[k]) - 1 for k, node in enumerate(nodes)
    }
    needed, spent = np.arange(ends[-1]) < inputs, 0

    def affine(start: Node, linear: Coefficients) -> tuple[Any, Tensor]:
        nonlocal spent
        table = linear.values.new_zeros(int(ends[-1]), linear.values.shape[-1])

        def linearise(node: Nonlinear, own: Coefficients) -> Tensor:
            mask = own.crop(unstable[node])
            table[own.crop(columns[node])[mask]] = own.values[mask[..., 0]]
            return own.values * own.crop(slopes[node])

        crown.deadline.check()
        table[:inputs], slack = graph.backward(start, linear, linearise, crown.errors)
        found = sparse.csr_array(table.numpy().T)
        needed[found.indices] = True
        if (spent := spent + found.nnz) > MOST_WEIGHTS:
            raise TooLarge
        return found, slack

    def stacked(start: Node, batches: Iterable[Coefficients]) -> tuple[Any, Tensor]:
        matrices, slacks = zip(*(affine(start, batch) for batch in batches), strict=True)
        return sparse.vstack(matrices).tocsr(), torch.cat(slacks)

    def from_the_last() -> Iterator[tuple[Nonlinear, Tensor, Any, Tensor]]:
        for node in reversed(nodes):
            source, wanted = node.inputs[0], unstable[node] & torch.from_numpy(needed)[columns[node]]
            if batches := [*graph.batches(wanted)]:
                matrix, error = stacked(source, (Coefficients.of_units(some, crown.centre[source]) for some in batches))
                units, order = torch.cat(batches).sort()
                yield node, units, matrix[order.numpy()], error[order]

    last = graph.nodes[-1]
    weights, slack = stacked(last, (Coefficients.of_flat(part.T, last.shape) for part in objectives.split(64)))
    parts, kept = [*from_the_last()][::-1], np.flatnonzero(needed)
    layers, centre, bounds = [], objectives.new_zeros(inputs), objectives.new_zeros(2, 0)
    for node, units, matrix, error in parts:
        source, matrix, done = node.inputs[0], matrix[:, kept[: len(centre)]].sorted_indices(), bounds.shape[1]
        bias = crown.centre[source].flatten()[units] - torch.from_numpy(matrix @ centre.numpy())
        layers.append(Layer(node.activation, slice(done, done + len(units)), matrix, bias[:, None], error))
        centre = torch.cat([centre, crown.centre[node].flatten()[units]])
        bounds = torch.cat([bounds, torch.stack(crown.bounds[source]).flatten(1)[:, units]], dim=1)
    weights = torch.from_numpy(weights[:, kept].toarray())
    constants = objectives @ crown.centre[last].flatten() - weights @ centre - slack
    return Reduced(Problem(crown.region, layers), weights.T.contiguous(), constants, *bounds)
