"""CROWN (Zhang et al. 2018). Intervals settle the units that they can, and a backward pass bounds the others."""

import torch
from torch import Tensor

from rsbench.certification.coefficients import Coefficients
from rsbench.certification.graph import Graph
from rsbench.certification.nodes import Interval, Node, Nonlinear, Rounded
from rsbench.certification.region import Region
from rsbench.certification.rounding import RoundingErrors
from rsbench.core.deadline import Deadline


class Crown:
    """Making one bounds every node. Linear functions act on the offsets from each node's value at the centre."""

    def __init__(self, graph: Graph, region: Region, deadline: Deadline) -> None:
        self.graph, self.region, self.deadline = graph, region, deadline
        self.centre, first = graph.values(region.centre), graph.nodes[0]
        low, high = (self.centre[first] + offset.view(first.shape) for offset in (region.low, region.high))
        self.bounds: dict[Node, Interval] = {first: (low, high)}
        self._lines: dict[Node, tuple[Tensor, ...]] = {}
        rounding = RoundingErrors(self.bounds)
        self.errors: dict[Node, Tensor] = {}
        for node in graph.nodes[1:]:
            if isinstance(node, Nonlinear):
                self._tighten(node)
                self._relax(node)
            low, high = node.interval(*(self.bounds[source] for source in node.inputs))
            if isinstance(node, Rounded):
                error = self.errors[node] = rounding.of(node)
                low, high = low - error, high + error
            self.bounds[node] = low, high

    def unstable(self, node: Nonlinear) -> Tensor:
        return node.activation.is_unstable(*self.bounds[node.inputs[0]])

    def _tighten(self, node: Nonlinear) -> None:
        source = node.inputs[0]
        if source.depth <= 1 and self.region.is_box:  # its interval is exact
            return
        bounds, centre = torch.stack(self.bounds[source]).flatten(1), self.centre[source].flatten()
        towards_zero = (centre < 0).long()
        for sides in (towards_zero, 1 - towards_zero):  # the first often shows that a unit is stable
            for units in self.graph.batches(node.activation.is_unstable(*bounds).view(source.shape)):
                signs = 1.0 - 2 * sides[units].double()
                least = self._least_offset(source, Coefficients.of_units(units, self.centre[source], signs)).clamp_max(
                    0
                )
                known = signs * (bounds[sides[units], units] - centre[units])
                bounds[sides[units], units] = centre[units] + signs * least.fmax(known)
        self.bounds[source] = bounds[0].view(source.shape), bounds.amax(0).view(source.shape)

    def _relax(self, node: Nonlinear) -> None:
        z, lines = self.centre[node.inputs[0]], []
        for below in (True, False):
            slope, intercept = node.activation.line(*self.bounds[node.inputs[0]], below)
            lines.append(torch.stack([slope, slope * z + intercept - self.centre[node]]))
        self._lines[node] = *(lines[0] + lines[1]) / 2, *(lines[0] - lines[1]) / 2

    def _least_offset(self, start: Node, linear: Coefficients) -> Tensor:
        constant = linear.values.new_zeros(linear.values.shape[-1])

        def linearise(node: Nonlinear, own: Coefficients) -> Tensor:
            """The lower line for a positive coefficient, and the upper for a negative one."""
            self.deadline.check()
            (slope, shift, half_slope, half_shift), size = map(own.crop, self._lines[node]), own.values.abs()
            constant.add_(shift.flatten() @ own.values.flatten(0, -2)).add_(half_shift.flatten() @ size.flatten(0, -2))
            return size.mul_(half_slope).addcmul_(own.values, slope)

        columns, slack = self.graph.backward(start, linear, linearise, self.errors)
        return self.region.lowest(columns) + constant - slack

    def lowest(self, weights: Tensor) -> Tensor:
        """[R]: a lower bound on each of ``weights`` [R, N] times the class scores."""
        last = self.graph.nodes[-1]
        (low, high), centre = (bound.flatten() for bound in self.bounds[last]), self.centre[last].flatten()
        offsets = self._least_offset(last, Coefficients.of_flat(weights.T, last.shape))
        return (weights @ centre + offsets).maximum(weights.relu() @ low - (-weights).relu() @ high)
