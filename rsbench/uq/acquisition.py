"""Which unlabelled samples to label next: by an uncertainty score, and with or without diversity in the batch."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.repair.taps import with_features
from rsbench.core.classifier import Classifier
from rsbench.core.errors import unknown
from rsbench.data.dataset import Split
from rsbench.uq.scores import KNOWN
from rsbench.uq.scores.function import feature_layer

RANDOM, DIVERSE = "random", "+diverse"
_USUAL = ("entropy", "margin", "vacuity", "mutual_information", "credal_width")
_CANDIDATES = 10  # for each label, as in Zhdanov (2019)


def scores_of(model: Classifier, raw: Tensor) -> dict[str, Tensor]:
    """The model's own, and ``margin``: the second probability less the first."""
    first, second = model.stated_log_probs(raw).exp().topk(2, dim=1).values.T
    return {"margin": second - first, **model.uncertainty(raw)}


def strategies_of(deployed: DeployedModel, asked: Sequence[str] | None = None) -> list[str]:
    """Those that apply to the model: of the ``asked``, or else of the usual ones and a user's own scores."""
    assert deployed.probe is not None
    own = scores_of(deployed.model, deployed.outputs(deployed.probe))
    usual = [*(name for name in _USUAL if name in own), *(name for name in own if name not in (*KNOWN, *_USUAL))]
    every = [RANDOM, *(name + kind for name in (own if asked else usual) for kind in ("", DIVERSE))]
    return [name for name in asked if name in every] if asked else every


def refuse_others(asked: Sequence[str], applying: Sequence[str], usual: Sequence[str], models: str) -> None:
    if (name := next((one for one in asked if one not in applying), None)) is not None:
        raise unknown(f"strategy for {models}", name, dict.fromkeys(usual))


def read_pool(deployed: DeployedModel, pool: Split) -> Tensor:
    """The raw outputs, from one pass."""
    assert deployed.probe is not None
    return pool.map(deployed.outputs, deployed.probe.device, deployed.batcher)


def acquire(deployed: DeployedModel, pool: Split, strategy: str, count: int, seed: int) -> Tensor:
    """The places in ``pool`` of ``count`` samples, the most uncertain first. The pool's labels are never read."""
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))  # which also breaks ties
    if strategy == RANDOM or not len(pool):
        return order[:count]
    scores = scores_of(deployed.model, read_pool(deployed, pool))[strategy.removesuffix(DIVERSE)].cpu()
    order = order[scores[order].nan_to_num(torch.inf).argsort(descending=True, stable=True)]
    if not strategy.endswith(DIVERSE) or count >= len(pool):
        return order[:count]
    candidates = order[: _CANDIDATES * count]
    return candidates[representatives(_embedded(deployed, pool[candidates.numpy()]), count, seed)]


def _embedded(deployed: DeployedModel, samples: Split) -> Tensor:
    """The input of the last dense layer; of a model that has no single one, all its raw outputs."""
    assert deployed.probe is not None
    layer = feature_layer(deployed.model, deployed.probe)[0]

    def embed(x: Tensor) -> Tensor:
        raw, features = with_features(deployed.outputs, x, layer)
        return (raw if features is None else features).flatten(1).float().cpu().nan_to_num(0.0, 0.0, 0.0)

    return samples.map(embed, deployed.probe.device, deployed.batcher)


def representatives(points: Tensor, count: int, seed: int) -> Tensor:
    """Distinct places, ascending: of the points nearest to the centres of k-means. Near-duplicates share a cluster."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # of fewer distinct points than clusters
        distances = KMeans(count, n_init=1, random_state=seed % 2**32).fit_transform(points.numpy())
    taken = torch.zeros(len(points), dtype=torch.bool)
    for to_centre in torch.from_numpy(distances).T:
        taken[to_centre.masked_fill(taken, torch.inf).argmin()] = True
    return taken.nonzero()[:, 0]
