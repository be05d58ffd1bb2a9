"""Trees are settled exactly: `certify` agrees with the enumeration of all possible rows."""

import numpy as np
import pytest
from loans import WORDS, loans, survivors
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import rsbench

pytest.importorskip("treelite")
N, RATES = 20, np.arange(0, 9, 0.125)  # the rates of the training rows are multiples of 0.5
SMALL = {"n_estimators": 6, "max_depth": 4, "random_state": 0}


def encoded(model, numbers="passthrough", **more):
    return make_pipeline(make_column_transformer((OneHotEncoder(), WORDS), remainder=numbers, **more), model)


def xgboost(**more):
    return pytest.importorskip("xgboost").XGBClassifier(**SMALL, n_jobs=1, **more)


MODELS = {
    "tree": lambda: encoded(DecisionTreeClassifier(max_depth=5, random_state=0)),
    "forest with ties": lambda: encoded(ensemble.RandomForestClassifier(4, random_state=0)),
    "boosting": lambda: encoded(
        ensemble.GradientBoostingClassifier(**SMALL, learning_rate=0.5),
        make_pipeline(SimpleImputer(), StandardScaler()),
    ),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, learning_rate=0.5),
    "xgboost": lambda: xgboost(enable_categorical=True, max_cat_to_onehot=1),
    "sparse xgboost": lambda: encoded(xgboost(), sparse_threshold=1),
    "lightgbm": lambda: pytest.importorskip("lightgbm").LGBMClassifier(
        **SMALL, learning_rate=0.5, min_data_per_group=5, verbose=-1, n_jobs=1
    ),
}


@pytest.fixture(autouse=True)
def without_the_attack(monkeypatch):
    """So that every break is the solver's."""
    monkeypatch.setattr("rsbench.stages.certify._FIRST_ATTACKS", [])


def fitted(name, classes=2):
    table, labels = loans(classes=classes)
    table = table.assign(rate=(2 * table["rate"]).round() / 2).astype({"job": "category"})
    return MODELS[name]().fit(table[N:], labels[N:]), table[:N], labels[:N]


def assert_exact(found, expected):
    assert not found.certified["undecided"].any()
    for eps, own in expected.items():
        assert (found.samples.query(f"eps == {eps}").sort_values("index")["status"] == "certified").tolist() == own
    assert 0 < sum(map(sum, expected.values())) < N * len(expected)


@pytest.mark.parametrize(
    ("name", "classes"), [*((name, 2) for name in MODELS), ("xgboost", 3), ("forest with ties", 3)]
)
def test_each_librarys_trees_are_settled_as_by_enumeration(name, classes):
    """At ε = 0.25 and 0.5, rows end exactly on thresholds, where < and ≤ differ."""
    model, x, y = fitted(name, classes)
    swaps = int(classes == 2)
    found = rsbench.certify(model, x, y, eps=[0.25, 0.5, 1], bounds=(0, 9), swaps=swaps, only_up="years")
    assert_exact(
        found, {eps: survivors(model, x, y, N, eps, swaps, RATES, only_up=["years"]) for eps in (0.25, 0.5, 1)}
    )


@pytest.mark.parametrize(("norm", "order", "eps"), [("l2", 2, 1.45), ("l1", 1, 1.3), ("l0", 0, 1)])
def test_other_norms_are_settled_too(norm, order, eps):
    model, x, y = fitted("xgboost")
    numbers = ["loans held", "rate", "years"]

    def keep(rows, row):
        return rows[np.linalg.norm((rows[numbers] - row[numbers]).fillna(0).to_numpy(float), order, axis=1) <= eps]

    rates = np.r_[RATES, RATES - 1e-5] if order else RATES
    expected = survivors(model, x, y, N, eps if order else 9, 0, rates, keep=keep)
    assert_exact(rsbench.certify(model, x, y, eps=eps, norm=norm, bounds=(0, 9)), {eps: expected})


def test_a_rule_on_whole_numbers_and_categories_is_settled():
    model, x, y = fitted("lightgbm")
    known = set(zip(x["loans held"], x["region"], strict=True))

    def valid(rows):
        return np.array([pair in known for pair in zip(rows["loans held"], rows["region"], strict=True)])

    def keep(rows, row):
        return rows[valid(rows) & (rows["rate"] == row["rate"])]

    found = rsbench.certify(model, x, y, eps=1, bounds=(0, 9), swaps=1, fixed="rate", valid=valid)
    assert_exact(found, {1: survivors(model, x, y, N, 1, 1, [], keep=keep)})


def test_what_is_not_made_of_trees_on_single_columns_is_refused():
    table, y = loans()
    x, tree = table[["loans held", "rate"]], DecisionTreeClassifier(max_depth=4, random_state=0)
    as_codes = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["loans held"]), remainder="passthrough"
    )
    for steps, cause in (([PCA(2), tree], "has a PCA"), ([as_codes, tree], "reads 'loans held' as a category")):
        with pytest.raises(rsbench.InputError, match=cause):
            rsbench.certify(make_pipeline(*steps).fit(x, y), x[:N], y[:N], eps=1, bounds=(0, 9))
