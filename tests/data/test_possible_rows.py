"""Tables with words, categories, booleans, whole numbers and empty cells, of which only possible rows count."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from loans import WORDS, loans, survivors, unbroken
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import rsbench
from rsbench.data.dataset import Columns, View
from rsbench.data.load import load_dataset

N = 40
QUICK = {"bounds": (0, 9), "attack": "adaptive", "effort": "quick"}
PIPELINE = """
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

def build():
    table = pd.read_csv("loans.csv")
    labels = table.pop("target")
    steps = make_column_transformer((OneHotEncoder(), ["job", "region"]), remainder=SimpleImputer())
    return make_pipeline(steps, LogisticRegression(max_iter=500)).fit(table, labels)

def few_loans(rows):
    return rows["loans held"] <= 5
"""


def linear(table, labels):
    steps = make_column_transformer((OneHotEncoder(), WORDS), remainder=SimpleImputer(add_indicator=True))
    return make_pipeline(steps, LogisticRegression(max_iter=500)).fit(table, labels)


@pytest.fixture
def files():
    table, labels = loans(200)
    table.assign(target=np.array(["no", "yes"])[labels]).to_csv("loans.csv", index=False)
    Path("bank.py").write_text(PIPELINE)
    return {"data": "loans.csv", "target": "target", "model": "bank.py:build", "out": "run", "limit": N}


@pytest.mark.parametrize(("classes", "swaps", "only_up"), [(2, 0, ()), (2, 1, ("years",)), (3, 2, ("rate",))])
def test_the_worst_case_of_a_linear_pipeline_is_that_of_enumeration(classes, swaps, only_up):
    table, labels = loans(classes=classes)
    model, x = linear(table, labels), table[:N]
    found = rsbench.evaluate(model, x, labels[:N], eps=[0, 0.2, 1.1], swaps=swaps, only_up=only_up, **QUICK)
    for eps in (0.2, 1.1):
        assert unbroken(found.samples, eps) == survivors(model, x, labels, N, eps, swaps, [], only_up=only_up)
    rows = found.adversarial()
    assert rows.dtypes.equals(x.dtypes) and rows.index.equals(x.index) and rows.isna().equals(x.isna())
    assert (model.predict(rows) == labels[:N]).tolist() == unbroken(found.samples, 1.1)
    assert (rows["years"].dropna() % 1 == 0).all() and all(
        (rows[name] >= x[name]).sum() == x[name].count() for name in only_up
    )
    assert ((rows != x) & x.notna())[[*WORDS, "owner"]].sum(axis=1).max() == swaps
    pd.testing.assert_frame_equal(found.adversarial(0), x)


def test_only_rows_that_the_users_rule_accepts_count():
    table, labels = loans()

    def valid(rows):
        return (rows["loans held"] <= 5) & ~((rows["job"] == "nurse") & (rows["loans held"] == 0) & rows["owner"])

    model, allowed = linear(table, labels), valid(table).to_numpy()
    x, y = table[allowed][:N], labels[allowed][:N]
    found = rsbench.evaluate(model, x, y, eps=1, swaps=1, valid=valid, out="run", save_adversarial=True, **QUICK)
    assert unbroken(found.samples, 1) == survivors(model, x, y, N, 1, 1, [], keep=lambda rows, _: rows[valid(rows)])
    assert valid(found.adversarial()).all() and rsbench.verify("run", model, valid=valid).ok
    assert not rsbench.verify("run", model, valid=lambda rows: rows["rate"] < 0).ok
    with pytest.raises(rsbench.InputError, match="passed from Python"):
        rsbench.verify("run", model)


@pytest.mark.parametrize("attack", ["pgd", "square", "fgsm", "art:FastGradientMethod"])
@pytest.mark.parametrize("one_hot", [(), ["job_clerk", "job_nurse", "job_=cook<b>"]])
def test_every_attack_keeps_one_hot_columns_and_whole_numbers_of_a_network(attack, one_hot):
    table, _ = loans()
    x = pd.get_dummies(table.dropna()[["loans held", "job"]], dtype=int)[:N]
    net = nn.Linear(4, 2)
    net.load_state_dict({"weight": torch.tensor([[0.0, 0, 0, 0], [1, 0, 2, -1]]), "bias": torch.tensor([0, -2.5])})
    y = net(torch.tensor(x.to_numpy()).float()).argmax(1)
    found = rsbench.evaluate(net, x, y, eps=1.9, bounds=(0, 9), swaps=1, one_hot=one_hot, attack=attack)
    rows, held = found.adversarial(), x["loans held"]
    assert (rows.filter(like="job").sum(axis=1) == 1).all() and (rows["loans held"] - held).abs().max() == 1
    assert unbroken(found.samples, 2) == (held - 1 - 1 > 2.5).tolist()


def test_real_frees_a_column_and_the_notes_say_what_may_move():
    table, labels = loans()
    found = rsbench.evaluate(linear(table, labels), table[:N], labels[:N], eps=0.6, real="years", **QUICK)
    rows = found.adversarial()
    assert (rows["years"].dropna() % 1 > 0).any() and rows["loans held"].equals(table["loans held"][:N])
    assert (
        "by whole numbers: 'loans held'. These columns may move by any amount: 'rate', 'years'. These features never "
        "move: 'job', 'region', 'owner'. Empty cells stay empty." in " ".join(found.notes)
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"only_up": "rates"}, "Did you mean 'rate'"),
        ({"only_up": "job"}, "'job' is a category"),
        ({"only_up": "rate", "only_down": "rate"}, "in both"),
        ({"one_hot": ["owner", "years"]}, "'years' holds other values"),
        ({"swaps": 1, "fixed": [*WORDS, "owner"]}, "none that may change"),
        ({"valid": lambda rows: rows["rate"] > 2}, "rejects .* rows"),
        ({"valid": lambda rows: True}, "for each of the"),
        ({"valid": lambda rows: rows["age"] > 2}, "KeyError: 'age'"),
        ({"bounds": ([0, 0], [9, 9])}, "3 columns of numbers"),
        ({"bounds": (0, 3)}, "outside its `bounds`"),
    ],
)
def test_an_impossible_constraint_is_refused(settings, cause):
    table, labels = loans()
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.evaluate(linear(table, labels), table, labels, eps=1, **QUICK | settings)


def test_a_module_is_refused_words_and_empty_cells_that_it_cannot_take():
    table, labels = loans()
    with pytest.raises(rsbench.InputError, match="'job' holds words"):
        rsbench.evaluate(nn.Linear(6, 2), table, labels, eps=1, **QUICK)
    with pytest.raises(rsbench.InputError, match="NaN"):
        rsbench.evaluate(nn.Linear(3, 2), table.iloc[:, :3], labels, eps=1, **QUICK)


def test_a_function_gets_the_frame_and_perturb_gives_one_back():
    table, labels = loans()
    model = linear(table, labels)
    found = rsbench.perturb(lambda rows: model.predict_proba(rows), table[:N], labels[:N], 1, **QUICK)
    assert (~found.success).tolist() == survivors(model, table, labels, N, 1, 0, [])
    assert (model.predict(found.x) != labels[:N]).tolist() == found.success.tolist()


def test_codes_in_an_array_may_be_fixed_or_a_category():
    random = np.random.RandomState(0)
    x = np.c_[random.rand(N), random.choice([1, 2, 5], N)]
    y = (x[:, 1] == 2).astype(int)
    steps = make_column_transformer((OneHotEncoder(), [1]), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression(C=100)).fit(x, y)
    assert rsbench.evaluate(model, x, y, eps=0.1, fixed=[1], **QUICK).robust_accuracy == 1
    found = rsbench.evaluate(model, x, y, eps=0.1, categorical=[1], swaps=1, **QUICK)
    assert found.robust_accuracy == 0 and set(found.adversarial()[:, 1].tolist()) <= {1, 2, 5}


def test_csv_xlsx_and_parquet_files_are_the_same_table(files):
    pytest.importorskip("openpyxl"), pytest.importorskip("pyarrow")
    table = pd.read_csv("loans.csv").replace("=cook<b>", "cook")
    table.to_csv("clean.csv", index=False), table.to_parquet("loans.parquet")
    with pd.ExcelWriter("loans.xlsx") as book:
        table.to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"]["A1"] = "Loans, by job"
    Path("titled.csv").write_text("Loans of 2020;;\n\n" + table.to_csv(index=False, sep=";", decimal=",", na_rep="NA"))
    names = "clean.csv", "loans.parquet", "loans.xlsx", "titled.csv"
    found = [load_dataset(name, view=View(columns=Columns("target"))) for name in names]
    assert len({(one.train.fingerprint, one.test.fingerprint, str(one.domain.recorded())) for one in found}) == 1
    for name in names[1:3]:
        Path(name).write_bytes(Path(name).read_bytes()[:-200])
        with pytest.raises(rsbench.InputError, match="Cannot read"):
            load_dataset(name, view=View(columns=Columns("target")))


def test_a_run_on_a_file_is_verified_exported_and_reported_with_its_cells_as_text(files, cli):
    settings = {"eps": "0,0.25", "swaps": 1, "valid": "bank.py:few_loans", "attack": "adaptive", "effort": "quick"}
    found = rsbench.attack(**files, **settings, save_adversarial=True)
    rows, given = found.adversarial(), pd.read_csv("loans.csv").drop(columns="target")
    assert rows.dtypes.equals(given.dtypes) and rows["loans held"].max() == 5 and 0 < found.robust_accuracy < 0.5
    assert "none false" in cli("verify", "--out", "run")
    assert "'=cook<b>" in set(pd.read_csv(rsbench.export("run")[0])["job"])
    page = rsbench.write_report("run").read_text()
    assert "Wrong answer" in page and "=cook&lt;b&gt;" in page and "=cook<b>" not in page
    for flag in ("--images", "--no-images"):  # a later stage renews the report as it was
        cli("report", "run", flag)
        cli("attack", "--out", "run")
        assert ("Wrong answer" in Path("run/report.html").read_text()) == (flag == "--images")
    given[:3].assign(job="pilot").to_csv("new.csv", index=False)
    assert "'pilot' in the column 'job'" in cli("predict", "new.csv", "--out", "run", status=2)


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), ("NA", "yes")])
def test_whole_numbers_need_an_eps_that_moves_one_and_are_exported_with_their_own_classes(classes, tmp_path):
    rows = pd.DataFrame({"job": ["a", "b"] * 10, "loans": np.arange(20) % 7})
    labels = np.array(classes)[(rows["loans"] > 3).astype(int)]
    encode = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    model, settings = (
        make_pipeline(encode, LogisticRegression()).fit(rows, labels),
        {"bounds": (0, 9), "attack": "noise"},
    )
    with pytest.raises(rsbench.InputError, match=r"No cell .* takes ε = 1\."):
        rsbench.evaluate(model, rows, labels, 0.5, **settings)
    assert rsbench.evaluate(model, rows, labels, 1, **settings, out=tmp_path, save_adversarial=True).robust_accuracy < 1
    assert pd.read_csv(rsbench.export(tmp_path)[0], keep_default_na=False)["y_test"].tolist() == labels.tolist()


def test_words_that_were_fitted_with_spaces_are_not_passed_over(files):
    Path("loans.csv").write_text(Path("loans.csv").read_text().replace("clerk", " clerk"))
    with pytest.raises(rsbench.InputError, match="fitted on the word ' clerk'"):
        rsbench.attack(**files, eps=0.1)


def test_competitors_train_on_such_a_table_and_every_stage_keeps_to_possible_rows(files, cli):
    pd.read_csv("loans.csv").drop(columns="target").eval("rate = rate + 9").to_csv("far.csv", index=False)
    own = {
        "model": "cnn,edl+pgd",
        "epochs": 25,
        "learning_rate": 0.01,
        "eps": "0,0.1",
        "effort": "quick",
        "queries": 20,
    }
    found = rsbench.run(
        **files | own | {"limit": 60}, test_share=0.3, swaps=1, ood="far.csv", score="entropy", save_adversarial=True
    )
    assert found.clean["accuracy"].min() > 0.7 and set(found.audit.verdicts["verdict"]) <= {
        "no-evidence",
        "weak-attack",
    }
    rows = found.adversarial(model="cnn")
    assert rows["loans held"].dtype == int and set(rows["region"]) == {"west", "north", "south"}
    assert "none false" in cli("verify", "--out", "run")
    assert "only trees are proved under --swaps" in cli("certify", "--out", "run", status=2)


def test_a_network_is_proved_for_the_whole_numbers_within_eps():
    x, net = pd.DataFrame({"held": np.arange(N) % 10, "rate": 0.5}), nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    net[0].load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 0]]), "bias": torch.tensor([4.5, 0])})
    proved = rsbench.certify(net, x, x["held"] > 4.5, eps=[0.9, 1.9], bounds=(0, 9)).certified
    assert proved["certified"].tolist() == [N, N, 0.8 * N] and not proved["undecided"].any()


def test_a_frame_without_bounds_is_told_which_columns_need_them():
    x = pd.DataFrame({"job": ["cook", "clerk"] * 10, "age": range(20, 40)})
    with pytest.raises(rsbench.InputError, match=r"numbers \('age'\) as `bounds`"):
        rsbench.evaluate(lambda rows: np.eye(2)[[0] * len(rows)], x, [0] * 20, 1)


def test_a_narrow_interval_that_one_row_finds_serves_all():
    x = pd.DataFrame({"job": ["cook", "clerk"] * 100, "gain": np.arange(200) % 7})

    def narrow(rows):
        return np.where((rows["gain"] == 1234).to_numpy()[:, None], [0.1, 0.9], [0.9, 0.1])

    found = rsbench.evaluate(narrow, x, [0] * 200, 2000, bounds=(0, 9999), attack="adaptive")
    assert found.robust_accuracy == 0
