"""Each library's trees for treelite, and the very numbers that those trees compare."""

import copy
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from rsbench.certification.trace import NotCertifiable
from rsbench.certification.trees.ensemble import Ensemble
from rsbench.core.errors import import_extra, summary

# Each output of these depends on one column. If it is not monotone in a number that moves, that is noticed later.
_COLUMN_WISE = (
    *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "SimpleImputer"),
    *("OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "VarianceThreshold", "SelectKBest"),
)
Inputs = Callable[[Any], np.ndarray]
"""From a table to [n, D] in float64, rounded as the library rounds it, with codes for categories."""


class Trees(NamedTuple):
    ensemble: Ensemble
    inputs: Inputs


def _name(part: Any) -> str:
    """A user's subclass, which may decide otherwise, has none."""
    is_library = type(part).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    return type(part).__name__ if is_library else ""


def read_trees(estimator: Any) -> Trees:
    steps = []
    while _name(estimator) == "Pipeline":
        *first, (_, estimator) = estimator.steps
        steps += [step for _, step in first if step not in (None, "passthrough")]
    if _name(estimator) not in _READERS:
        raise NotCertifiable(
            f"it runs outside PyTorch, and a {type(estimator).__name__} is none of {', '.join(_READERS)}"
        )
    for step in steps:
        _check_column_wise(step)
    treelite = import_extra("treelite", "trees")
    try:
        model, own_inputs = _READERS[_name(estimator)](treelite, estimator)
    except (treelite.TreeliteError, ValueError, NotImplementedError) as error:
        raise NotCertifiable(f"treelite cannot read its trees ({summary(error)})") from error

    def inputs(table: Any) -> np.ndarray:
        for step in steps:
            table = step.transform(table)
        return own_inputs(table)

    return Trees(Ensemble.of(model), inputs)


def _check_column_wise(step: Any) -> None:
    name = _name(step)
    if name in ("Pipeline", "ColumnTransformer"):
        for _, part, *_ in step.steps if name == "Pipeline" else step.transformers_:
            if part not in (None, "drop", "passthrough"):
                _check_column_wise(part)
    elif name not in _COLUMN_WISE and not (name == "FunctionTransformer" and step.func is None):
        raise NotCertifiable(f"its pipeline has a {type(step).__name__}, and proofs take {', '.join(_COLUMN_WISE)}")
    elif name == "SimpleImputer" and not pd.isna(step.missing_values):
        raise NotCertifiable(f"its SimpleImputer takes the value {step.missing_values!r} for an empty cell")


def _dense(table: Any, dtype: type) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        return table.to_numpy(dtype, na_value=np.nan).astype(float)
    return np.asarray(table.toarray() if sparse.issparse(table) else table, dtype).astype(float)


def _coded(table: Any, categories: list[list[Any]]) -> Any:
    """Each column of pandas categories as places among the ``categories`` of training. An unknown one is missing."""
    if not isinstance(table, pd.DataFrame):
        return table
    table, names = table.copy(), table.select_dtypes("category").columns
    for k, name in enumerate(names):
        known = pd.Index(categories[k] if categories else table[name].cat.categories, dtype=object)
        codes = known.get_indexer(table[name].astype(object))
        table[name] = np.where(codes < 0, np.nan, codes)
    return table


def _sklearn(treelite: Any, estimator: Any) -> tuple[Any, Inputs]:
    return treelite.sklearn.import_model(estimator), lambda table: _dense(table, np.float32)


def _one_tree(treelite: Any, tree: Any) -> tuple[Any, Inputs]:
    """treelite reads only ensembles."""
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(n_estimators=1)
    vars(forest).update({name: getattr(tree, name) for name in ("classes_", "n_classes_", "n_outputs_")})
    forest.estimators_, forest.n_features_in_ = [tree], tree.n_features_in_
    return _sklearn(treelite, forest)


def _histogram(treelite: Any, estimator: Any) -> tuple[Any, Inputs]:
    """treelite knows no words, so it gets the trees without the encoder that stands before them."""
    bare = copy.copy(estimator)
    bare._preprocessor = None
    return treelite.sklearn.import_model(bare), lambda table: estimator._preprocess_X(table, reset=False).astype(float)


def _xgboost(treelite: Any, estimator: Any) -> tuple[Any, Inputs]:
    if not pd.isna(estimator.missing):
        raise NotCertifiable(f"it takes the value {estimator.missing!r} for an empty cell")
    booster, categories = estimator.get_booster(), []
    if hasattr(estimator, "best_iteration"):
        booster = booster[: estimator.best_iteration + 1]
    content = json.loads(booster.save_raw("json"))
    trees = content["learner"]["gradient_booster"]
    if trees.get("gbtree", trees)["model"].pop("cats", {}).get("enc"):  # which treelite does not read
        import_extra("pyarrow", "tables")
        known = estimator.get_booster().get_categories(export_to_arrow=True).to_arrow()
        categories = [values.to_pylist() for _, values in known if values is not None]

    def inputs(table: Any) -> np.ndarray:
        found = _dense(_coded(table, categories), np.float32)
        if sparse.issparse(table):  # what a sparse matrix leaves out is missing, not 0
            is_stored, entries = np.zeros(found.shape, bool), table.tocoo()
            is_stored[entries.row, entries.col] = True
            found[~is_stored] = np.nan
        return found

    return treelite.frontend.from_xgboost_json(json.dumps(content)), inputs


def _lightgbm(treelite: Any, estimator: Any) -> tuple[Any, Inputs]:
    booster = estimator.booster_
    if any(booster.params.get(name) for name in ("zero_as_missing", "linear_tree", "linear_trees")):
        raise NotCertifiable("it has linear trees, or takes 0 for an empty cell")

    categories = booster.pandas_categorical
    return treelite.frontend.from_lightgbm(booster), lambda table: _dense(_coded(table, categories), np.float64)


_READERS: dict[str, Callable[[Any, Any], tuple[Any, Inputs]]] = {
    **dict.fromkeys(("DecisionTreeClassifier", "ExtraTreeClassifier"), _one_tree),
    **dict.fromkeys(("RandomForestClassifier", "ExtraTreesClassifier", "GradientBoostingClassifier"), _sklearn),
    "HistGradientBoostingClassifier": _histogram,
    **dict.fromkeys(("XGBClassifier", "XGBRFClassifier"), _xgboost),
    "LGBMClassifier": _lightgbm,
}
