"""``rsbench list``."""

from collections.abc import Sequence

import pandas as pd

from rsbench.attacks.registry import ATTACKS
from rsbench.attacks.threats import NORMS
from rsbench.data.named import DOWNLOADS
from rsbench.models.registry import default_names, registry_with

_TRAINED = {
    "FILE.py:factory": "Your own trained PyTorch model; also package.module:factory",
    "timm:NAME": "A pretrained image classifier from timm",
    "hf:NAME": "A pretrained image classifier from Hugging Face",
}
_LIBRARIES = {
    "torchattacks:NAME": "An attack of torchattacks",
    "art:NAME": "An evasion attack of ART",
    "FILE.py:function": "Your own function(model, x, y, eps) that returns x_adv",
}
_SOURCES = {
    "digits": "scikit-learn's 8×8 handwritten digits; offline, and the default",
    **{name: f"torchvision's {source.loader}, downloaded to --data-root" for name, source in DOWNLOADS.items()},
    "FILE.npz": "Arrays of images and labels",
    "FOLDER": "A folder of image files for each class",
    "FILE.csv": "A table of numbers, with --target; or texts, with --target and --text",
}


def listing(files: Sequence[str] = ()) -> pd.DataFrame:
    """``kind``, ``name`` and ``summary`` of each model, attack, norm and data source."""
    registry = registry_with(files)
    usual = default_names(registry)
    models = {
        name: (vars(kind).get("summary") or f"From {kind.file}") + " (default)" * (name in usual)
        for name, kind in registry.items()
    }
    attacks = {name: attack.summary for name, attack in ATTACKS.items()}
    norms = {name: f"{norm.symbol}; the default --eps is {norm.default_grid}" for name, norm in NORMS.items()}
    groups = {"model": models | _TRAINED, "attack": attacks | _LIBRARIES, "norm": norms, "data": _SOURCES}
    rows = [(kind, *item) for kind, group in groups.items() for item in group.items()]
    return pd.DataFrame(rows, columns=["kind", "name", "summary"])
