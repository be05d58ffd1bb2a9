"""An ensemble's trees as flat arrays, from the model that treelite has read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy
from scipy import sparse

from rsbench.certification.trace import NotCertifiable

_LEAF, _CATEGORICAL, _LESS, _AT_MOST = 0, 2, 2, 3  # treelite's codes
_FIELDS = ("node_type", "cleft", "cright", "split_index", "default_left", "threshold", "cmp")
_LINKS = ("sigmoid", "softmax", "identity_multiclass")
MAX_NODES = 2_000_000


@dataclass(frozen=True)
class Ensemble:
    """Splits are numbered from 0 to S − 1, and leaves from 0 to L − 1."""

    inputs: np.ndarray
    """[S]: the column of the trees' input that each split tests."""
    thresholds: np.ndarray
    """[S]. A smaller value goes left."""
    includes_threshold: np.ndarray
    missing_left: np.ndarray
    sets: dict[int, tuple[np.ndarray, bool]]
    """Of the splits on a category: the codes that go one way, and whether that is left."""
    left: sparse.csr_array
    right: sparse.csr_array
    """Each [S, L]: the leaves below that side of each split."""
    trees: np.ndarray
    """[L], ascending."""
    values: np.ndarray
    """[L, classes]: what a leaf adds to the class scores."""
    base: np.ndarray
    is_averaged: bool
    """Whether the scores are probabilities. Otherwise they are logits."""

    @classmethod
    def of(cls, model: Any) -> Self:
        header = model.get_header_accessor().get_field
        if (link := header("postprocessor")) not in _LINKS:
            raise NotCertifiable(f"its trees end in the function {link}, which rsbench does not know")
        trees = [model.get_tree_accessor(k).get_field for k in range(model.num_tree)]
        sizes = [len(tree("cleft")) for tree in trees]
        if sum(sizes) > MAX_NODES:
            raise NotCertifiable(f"its trees have {sum(sizes):,} nodes, and the limit is {MAX_NODES:,}")
        starts, owners = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(trees)), sizes)
        nodes = {name: np.concatenate([tree(name) for tree in trees]) for name in _FIELDS}
        parents, is_left = np.full(len(owners), -1), np.zeros(len(owners), bool)
        splits = np.flatnonzero(nodes["node_type"] != _LEAF)
        for side in ("cleft", "cright"):
            children = nodes[side][splits] + starts[owners[splits]]
            parents[children], is_left[children] = np.arange(len(splits)), side == "cleft"
        leaves = np.flatnonzero(nodes["node_type"] == _LEAF)
        is_categorical = nodes["node_type"][splits] == _CATEGORICAL
        if not (np.isin(nodes["cmp"][splits], (_LESS, _AT_MOST)) | is_categorical).all():
            raise NotCertifiable("a split of its trees tests neither < nor ≤")
        sets = {
            int(k): _category_set(trees[owners[splits[k]]], splits[k] - starts[owners[splits[k]]])
            for k in np.flatnonzero(is_categorical)
        }
        base = header("base_scores").astype(float)
        values = np.concatenate([_values(*pair, len(base)) for pair in zip(trees, header("class_id"), strict=True)])
        if header("average_tree_output")[0]:
            values /= len(trees) if link == "identity_multiclass" else len(trees) / len(base)
        if len(base) == 1:  # the score of the second class, against 0
            slope = float(header("sigmoid_alpha")[0])
            values, base = slope * np.c_[0 * values, values], slope * np.r_[0, base]
        tests = (
            nodes["split_index"],
            nodes["threshold"].astype(float),
            nodes["cmp"] == _AT_MOST,
            nodes["default_left"] > 0,
        )
        inputs, thresholds, includes, missing = (part[splits] for part in tests)
        sides = _leaves_below(splits, leaves, parents, is_left)
        is_averaged = link == "identity_multiclass"
        return cls(
            inputs, thresholds, includes, missing, sets, *sides, owners[leaves], values[leaves], base, is_averaged
        )

    def goes_left(self, rows: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """[n, splits] bool, for the trees' inputs [n, D]."""
        values, thresholds = rows[:, self.inputs[splits]], self.thresholds[splits]
        found = (values < thresholds) | ((values == thresholds) & self.includes_threshold[splits])
        for place in np.flatnonzero(np.isin(splits, [*self.sets])):
            codes, is_left = self.sets[splits[place]]
            found[:, place] = np.isin(values[:, place], codes) == is_left
        return np.where(np.isnan(values), self.missing_left[splits], found)

    @cached_property
    def _above(self) -> sparse.csr_array:
        return sparse.vstack([self.left, self.right]).T.tocsr()

    def reachable(self, may_go_left: np.ndarray, may_go_right: np.ndarray) -> np.ndarray:
        """The leaves that no split above them rules out."""
        return np.flatnonzero(self._above @ ~np.r_[may_go_left, may_go_right] == 0)

    def probabilities(self, row: np.ndarray) -> np.ndarray:
        left = self.goes_left(row[None], np.arange(len(self.inputs)))[0]
        scores = self.base + self.values[self.reachable(left, ~left)].sum(0)
        return scores if self.is_averaged else scipy.special.softmax(scores)


def _category_set(tree: Any, node: int) -> tuple[np.ndarray, bool]:
    codes = tree("category_list")[tree("category_list_begin")[node] : tree("category_list_end")[node]]
    return codes.copy(), not tree("category_list_right_child")[node]


def _values(tree: Any, own_class: int, n_classes: int) -> np.ndarray:
    """[nodes, classes]."""
    values, is_leaf = np.zeros((len(tree("cleft")), n_classes)), tree("node_type") == _LEAF
    if own_class >= 0:
        values[:, own_class] = tree("leaf_value")
    else:
        values[is_leaf] = tree("leaf_vector")[tree("leaf_vector_begin")[is_leaf, None].astype(int) + range(n_classes)]
    return values


def _leaves_below(
    splits: np.ndarray, leaves: np.ndarray, parents: np.ndarray, is_left: np.ndarray
) -> tuple[sparse.csr_array, sparse.csr_array]:
    nodes, numbers, steps = leaves, np.arange(len(leaves)), []
    while len(nodes):
        nodes, numbers = nodes[parents[nodes] >= 0], numbers[parents[nodes] >= 0]
        steps.append((parents[nodes], numbers, is_left[nodes]))
        nodes = splits[parents[nodes]]
    above, below, went_left = map(np.concatenate, zip(*steps, strict=True))
    left, right = (
        sparse.csr_array((np.ones(side.sum()), (above[side], below[side])), (len(splits), len(leaves)))
        for side in (went_left, ~went_left)
    )
    return left, right
