"""``rsbench list``."""

from collections.abc import Sequence

from rsbench.attacks.registry import ATTACKS
from rsbench.data.named import DOWNLOADS
from rsbench.models.external.loaders import LOADERS
from rsbench.regression.competitors import REGRESSORS
from rsbench.threats import NORMS
from rsbench.training.methods import METHODS
from rsbench.training.registry import default_names, registry_with

_LIBRARIES = {
    "autoattack": "AutoAttack itself, from the extra of that name",
    "torchattacks:NAME": "An attack of torchattacks",
    "art:NAME": "An evasion attack of ART",
    "FILE.py:function": "Your own function(model, x, y, eps) that returns x_adv",
}
_SOURCES = {
    "digits": "scikit-learn's 8×8 handwritten digits; offline, and the default",
    **{name: f"torchvision's {source.loader}, downloaded to --data-root" for name, source in DOWNLOADS.items()},
    "FILE.npz": "Arrays of images and labels; with --bounds, of any inputs",
    "FOLDER": "A folder of image files for each class",
    "FILE.csv": "A table of numbers, with --target; or texts, with --target and --text",
}


def listing(files: Sequence[str] = ()) -> str:
    registry = registry_with(files)
    models = {name: vars(kind).get("summary") or f"From {kind.file}" for name, kind in registry.items()}
    models |= {name: f"{models[name]} (default)" for name in default_names(registry)}
    attacks = {name: attack.summary for name, attack in ATTACKS.items()}
    norms = {name: f"{norm.symbol}; the default --eps is {norm.default_grid}" for name, norm in NORMS.items()}
    regressors = {name: kind.summary for name, kind in REGRESSORS.items()}
    models |= {f"NAME+{name}": method.summary for name, method in METHODS.items()}
    groups = {"model": models | {loader.form: loader.summary for loader in LOADERS}, "model, for regress": regressors}
    groups |= {"attack": attacks | _LIBRARIES, "norm": norms, "data": _SOURCES}
    width = max(len(name) for group in groups.values() for name in group)
    lines = {flag: [f"  {name:{width}}  {text}" for name, text in group.items()] for flag, group in groups.items()}
    return "\n\n".join("\n".join([f"--{flag}", *own]) for flag, own in lines.items())
