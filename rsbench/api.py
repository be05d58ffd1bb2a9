"""The public names. The commands' keywords are the settings' names: ``train(data="mnist", epochs=10)``."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from rsbench.commands import export as exporting
from rsbench.commands import perturb as perturbing
from rsbench.commands import verify as verifying
from rsbench.commands.predict import predict_files
from rsbench.config.request import Request
from rsbench.core.classifier import Classifier, Prediction
from rsbench.core.compute import resolve_device
from rsbench.core.errors import InputError, in_keywords, unknown
from rsbench.core.focal_sets import FocalSets
from rsbench.execution.estimate import DryRun
from rsbench.models.competitor import HeadOnBackbone, Options
from rsbench.models.random_sets import BeliefHead, MassHead
from rsbench.pipeline import grids, planning
from rsbench.pipeline.in_memory import run_in_memory
from rsbench.pipeline.planning import Place, open_request
from rsbench.pipeline.registry import RUN, STAGES
from rsbench.regression.heads import NIGHead, RegressionPrediction
from rsbench.report.ablation import Study
from rsbench.report.active import Active
from rsbench.report.audit import Audit
from rsbench.report.certified import Certification
from rsbench.report.paper import merge
from rsbench.report.regression import Regression
from rsbench.report.results import Results
from rsbench.report.uncertainty_text import Uncertainty
from rsbench.runners.checkpoints import restore
from rsbench.storage import focal_file, keys
from rsbench.storage.folder import RunFolder

export, verify = in_keywords(exporting.export), in_keywords(verifying.verify)
perturb = in_keywords(perturbing.perturb)
write_report, load_focal_sets = in_keywords(merge.write_report), in_keywords(focal_file.load_focal_sets)


def perform(name: str, request: Request) -> Any:
    try:
        with request.budget.or_refusal():
            return planning.in_its_task(partial(grids.execute if request.is_study else planning.execute, name), request)
    finally:
        request.folder.store.release()


@in_keywords
def budget(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> FocalSets | Study:
    """Choose the focal sets, and write ``focal_sets.json`` and its picture."""
    found = perform("budget", open_request("budget", out, config, forget, **settings))
    return found if isinstance(found, Study) else found.focal_sets


@in_keywords
def train(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> pd.DataFrame | Study:
    """Train the competitors. Gives their clean accuracy, as in ``clean.csv``."""
    return perform("train", open_request("train", out, config, forget, **settings))


@in_keywords
def attack(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> Results | Study:
    """Sweep ε with each attack on each model, and write the tables and the figure."""
    return perform("attack", open_request("attack", out, config, forget, **settings))


@in_keywords
def run(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> Results | Study:
    """Every stage that the chosen models need. The result also has an ``audit`` and an ``uncertainty``."""
    return perform(RUN, open_request(RUN, out, config, forget, **settings))


@in_keywords
def regress(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> Regression | Study:
    """Train regression models on a table, and measure their errors and intervals, clean and under attack."""
    return perform("regress", open_request("regress", out, config, forget, **settings))


@in_keywords
def active(*, out: Place = None, config: Place = None, forget: bool = False, **settings: Any) -> Active | Study:
    """Simulate active learning with each strategy, and write the learning curves."""
    return perform("active", open_request("active", out, config, forget, **settings))


@in_keywords
def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = None,
    *,
    name: str | None = None,
    surrogate: Any = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Results:
    """Attack ``model`` on inputs ``x`` [n, ...] with true labels ``y`` [n], or on a DataLoader or Dataset of both.

    ``x`` may also be a data frame or a list of texts, and ``y`` masks or several labels a sample. ``eps`` is a number,
    a list, or a text such as "0:8/255". The ``settings`` are flags of ``rsbench attack``, such as ``norm``.

    Inputs lie in [0, 1] (images may be uint8), unless ``bounds=(low, high)`` gives their range; ε is then in their own
    units. The model is a module, a function or an object with ``predict_proba``.

    The model runs where its weights are, and is left as it was found. ``name`` is its row, and ``surrogate`` a module
    for ``transfer``. With ``out`` the files of ``rsbench attack`` are written there, and a second call resumes.
    """
    return run_in_memory("attack", model, x, y, eps, name=name, surrogate=surrogate, out=out, **settings)


def _on_tensors_or_settings(name: str, model: Any, x: Any, y: Any, eps: Any, settings: dict[str, Any]) -> Any:
    if callable(model) or x is not None or y is not None:
        return run_in_memory(name, model, x, y, eps, **settings)
    return perform(name, open_request(name, model=model, eps=eps, **settings))


@in_keywords
def audit(model: Any = None, x: Any = None, y: Any = None, eps: Any = None, **settings: Any) -> Audit | Study:
    """Can the accuracy that PGD reports be believed, and if not, what is the right one?

    Takes a module and two tensors, as `evaluate` does, or the settings of ``rsbench audit``.
    """
    return _on_tensors_or_settings("audit", model, x, y, eps, settings)


@in_keywords
def uncertainty(
    model: Any = None, x: Any = None, y: Any = None, eps: Any = None, **settings: Any
) -> Uncertainty | Study:
    """How well do the uncertainty scores warn, on clean inputs and when an attacker aims at them?

    Takes a module and two tensors, as `evaluate` does, or the settings of ``rsbench uncertainty``.
    """
    return _on_tensors_or_settings("uncertainty", model, x, y, eps, settings)


@in_keywords
def certify(model: Any = None, x: Any = None, y: Any = None, eps: Any = None, **settings: Any) -> Certification | Study:
    """Bracket the robust accuracy: attack, and then prove as many as possible of the samples that are left.

    Takes a module and two tensors, as `evaluate` does, or the settings of ``rsbench certify``.
    """
    return _on_tensors_or_settings("certify", model, x, y, eps, settings)


@in_keywords
def predict(files: str | Path | Sequence[str | Path], **settings: Any) -> pd.DataFrame:
    """A row for each image and model of a run: its class, its scores, and whether it is accepted.

    With ``select=N``, a row for each of the N images to label next. A folder stands for all images under it.
    If the run is of texts, a string that names no table's file is a text.
    """
    request = open_request("predict", **settings)
    try:
        return predict_files(request, [files] if isinstance(files, str | Path) else [*files])
    finally:
        request.folder.store.release()


@in_keywords
def estimate(stage: str = RUN, **settings: Any) -> DryRun:
    """What ``--dry-run`` prints: the work that ``stage`` has still to do with these settings. Writes nothing."""
    if stage not in (RUN, *STAGES):
        raise unknown("stage", stage, (RUN, *STAGES))
    request = open_request(stage, **settings)
    with request.budget.or_refusal():
        return planning.in_its_task(partial(grids.estimate if request.is_study else planning.estimate, stage), request)


@in_keywords
def load_model(out: str | Path, name: str, seed: int = 0, device: str = "cpu") -> Classifier:
    """A competitor as the run folder last trained or attacked it, frozen. Call its ``predict`` on pixels in [0, 1]."""
    folder, wanted = RunFolder.finished(out), f"{name} (seed {seed})"
    listed = [model for stage in folder.stages.values() for model in stage.get("models", []) if "checkpoint" in model]
    checkpoints = {f"{model['name']} (seed {model['seed']})": model["checkpoint"] for model in listed}
    if wanted not in checkpoints:
        raise unknown(f"model in {out}", wanted, checkpoints or ["(none is trained)"])
    if (entry := folder.store.get(keys.CHECKPOINTS, checkpoints[wanted])) is None:
        raise InputError(f"The checkpoint of {wanted} in {out} is missing or damaged. Run 'rsbench train' again.")
    return restore(entry, resolve_device(device))
