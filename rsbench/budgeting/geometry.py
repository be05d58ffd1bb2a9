"""Classes as Gaussians in a 3-D embedding of their features, and how much sets of them overlap."""

import inspect
import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)
CHI2_95 = 7.815  # the squared radius that holds 95% of a Gaussian in three dimensions
_MONTE_CARLO_POINTS = 1024
_CHUNK_VALUES = 2**22
_NEIGHBOURS = 15


def embed(features: Tensor, method: str) -> Tensor:
    """[n, D] to [n, 3] float64, by ``umap``, ``tsne`` or ``pca``. The same input gives the same output."""
    array = features.float().numpy()
    if method == "umap":
        points = _umap(array)
    elif method == "tsne":
        from sklearn.manifold import TSNE

        perplexity = min(30.0, (len(array) - 1) / 3)
        points = TSNE(3, perplexity=perplexity, max_iter=500, random_state=0).fit_transform(array)
    else:
        from sklearn.decomposition import PCA

        points = PCA(3, random_state=0).fit_transform(array)
    return torch.from_numpy(points).double()


def _on_first_call(njit: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Numba compiles a function with declared types on import, and UMAP has minutes of those that we never call.

    Its small helpers keep theirs, since those of the random numbers decide the embedding.
    """
    if arguments and inspect.isfunction(arguments[0]):
        return njit(*arguments, **options)

    def decorate(function: Any) -> Any:
        is_large = function.__module__.startswith("pynndescent") or "epoch" in function.__name__
        return njit(*(() if is_large else arguments), **options)(function)

    return decorate


def _umap(array: np.ndarray) -> np.ndarray:
    import numba
    from sklearn.neighbors import NearestNeighbors

    log.info("Loading UMAP. The first use after an install compiles it, which takes up to a minute.")
    with warnings.catch_warnings(), ExitStack() as restore:
        # Numba shares OpenMP with PyTorch, and raises its thread count, on which later results depend.
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        warnings.simplefilter("ignore")  # about optional parts of UMAP and threads, none of which apply
        with mock.patch("numba.njit", partial(_on_first_call, numba.njit)):
            import umap

        # Exact neighbours are a matrix product at this size, and spare the compilation of UMAP's own search.
        count = min(_NEIGHBOURS, len(array) - 1)
        distances, indices = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(array).kneighbors(array)
        reducer = umap.UMAP(
            n_components=3,
            n_neighbors=count,
            init="pca",  # a spectral start places unconnected classes arbitrarily, and slowly if they are many
            precomputed_knn=(indices, distances.astype(np.float32)),
            force_approximation_algorithm=True,  # or small inputs would ignore the neighbours given
            random_state=0,
        )
        return reducer.fit_transform(array)


class ClassGaussians:
    """One Gaussian for each class of ``points`` [n, 3]. Sets are rows of class numbers, [sets, size]."""

    def __init__(self, points: Tensor, labels: Tensor, n_classes: int) -> None:
        groups = [points[labels == k] for k in range(n_classes)]
        self.present = torch.tensor([len(group) > 0 for group in groups])
        # The ridge gives a class of one or two samples a small volume instead of none.
        ridge = (1e-6 * points.var(0).mean() + 1e-12) * torch.eye(3, dtype=points.dtype)
        self.means = torch.stack([group.mean(0) for group in groups]).nan_to_num()
        self.covariances = torch.stack([g.T.cov() + ridge if len(g) > 1 else ridge for g in groups])
        self._axes = torch.linalg.cholesky(self.covariances) * CHI2_95**0.5  # maps the unit ball to the ellipsoid
        self._volumes = self._axes.det()
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(3, _MONTE_CARLO_POINTS, generator=generator)
        radii = torch.rand(_MONTE_CARLO_POINTS, generator=generator) ** (1 / 3)
        self._ball = directions / directions.norm(dim=0) * radii
        self.distances = torch.stack([self._bhattacharyya(k) for k in range(n_classes)])
        """[N, N]: Bhattacharyya distances, infinite for a class without samples."""

    def _bhattacharyya(self, k: int) -> Tensor:
        pooled, gap = (self.covariances + self.covariances[k]) / 2, self.means - self.means[k]
        log_dets = self.covariances.logdet()
        distance = (gap * torch.linalg.solve(pooled, gap)).sum(1) / 8
        distance += (pooled.logdet() - (log_dets + log_dets[k]) / 2) / 2
        return distance.where(self.present & self.present[k], torch.inf)

    def distance(self, sets: Tensor) -> Tensor:
        """The Bhattacharyya distance between each set's two most distant classes."""
        return self.distances[sets[:, :, None], sets[:, None, :]].flatten(1).amax(1)

    def overlap(self, sets: Tensor) -> Tensor:
        """The intersection over union of each set's 95% ellipsoids, by Monte Carlo."""
        rows = max(1, _CHUNK_VALUES // (sets.shape[1] ** 2 * self._ball.numel()))
        return torch.cat([self._overlap(chunk) for chunk in sets.split(rows)]) * self.present[sets].all(1)

    def _overlap(self, sets: Tensor) -> Tensor:
        axes, means, volumes = self._axes[sets], self.means[sets][..., None], self._volumes[sets]
        # Axis 1 is the ellipsoid that a point is drawn from, and axis 2 the one that it is tested against.
        to_ball = axes.inverse()[:, None]
        linear, shift = to_ball @ axes[:, :, None], to_ball @ (means[:, :, None] - means[:, None])
        moved = linear.float() @ self._ball + shift.float()
        holders = (moved.square().sum(3) <= 1).sum(2).clamp_min(1).double()
        union = (volumes * holders.reciprocal().mean(2)).sum(1)
        shared = volumes * (holders == sets.shape[1]).double().mean(2)
        # Each ellipsoid estimates the intersection; the smallest does so with the least noise.
        return shared.gather(1, volumes.argmin(1, keepdim=True))[:, 0] / union
