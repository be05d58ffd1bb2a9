"""The uncertainty stage and ``predict``, as users meet them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from toys import Around, linear_problem, tables

import rsbench
from rsbench.data.named import load_digits
from rsbench.data.unlabelled import load_ood
from rsbench.report.uncertainty_text import headline

LOWER_IS_WORSE = {
    "error_auroc": 1,
    "attack_auroc": 1,
    "coverage": 1,
    "aurc": -1,
    "right_rejected": -1,
    "wrong_accepted": -1,
}


@pytest.fixture
def flags(project):
    return ["uncertainty", *project[1:9], "--eps", "0"]


def values(result, eps=0):
    return result.calibration[result.calibration["eps"] == eps].set_index("metric")["value"]


@pytest.mark.slow
def test_every_competitor_goes_through_and_no_figure_improves_with_eps(trained_run):
    shutil.copytree(trained_run, "out")
    result = rsbench.uncertainty(out="out", eps="0.05,0.3", effort="quick", limit=6, draws=2)
    ood, table = pd.read_csv("out/ood.csv"), pd.read_csv("out/calibration.csv")
    assert list(ood)[:9] == ["model", "seed", "ood", "score", "eps", "auroc", "aupr_in", "aupr_out", "fpr95"]
    assert list(table)[:5] == ["model", "seed", "eps", "metric", "value"]
    assert ood["model"].nunique() == 7 and set(ood["ood"]) == {"stand-in-letters"} and "stand-in for" in str(result)
    steps = ood.groupby(["model", "score"])[["auroc", "aupr_in", "aupr_out", "fpr95"]].diff().dropna()
    assert (steps * [1, 1, 1, -1] <= 1e-12).all(axis=None) and steps["auroc"].mean() < -0.1
    direction = table["metric"].str.partition(":")[0].map(LOWER_IS_WORSE)
    steps = (table.groupby(["model", "metric"])["value"].diff() * direction).dropna()
    assert (steps <= 1e-12).all() and steps.mean() < -0.1
    assert result.evidence["model"].tolist() == ["edl"] and Path("out/evidence.csv").exists()
    first = tables(Path("out"))
    rsbench.uncertainty(out="out")
    assert tables(Path("out")) == first and rsbench.train(out="out")["n"].max() == 24


@pytest.mark.draws
def test_figures_are_drawn_and_go_with_their_data(cli, project):
    np.savez("$a$.npz", x_test=torch.rand(9, 8, 8).numpy())
    cli("uncertainty", *project[1:9], "--eps", "0.1", "--ood", "$a$.npz", "--effort", "quick", "--score", "energy,msp")
    drawn = {path.stem.removeprefix("uncertainty_") for path in Path("out/figures").glob("*.png")}
    assert drawn == {"histograms", "roc", "reliability", "risk_coverage", "ood_by_eps", "errors_by_eps"}
    cli(*project, "--mean", "0.1")
    assert Path("out/figures/accuracy.png").stat().st_size > 10_000
    assert not Path("out/ood.csv").exists() and not list(Path("out/figures").glob("uncertainty_*"))


def test_thresholds_and_conformal_sets_come_from_the_validation_split():
    model, x, _ = linear_problem(4, n=6000)
    y = torch.distributions.Categorical(logits=model(x)).sample()
    found = values(rsbench.uncertainty(model, x[:3000], y[:3000], 0, validation=(x[3000:], y[3000:]), coverage=0.9))
    assert found["coverage:probability"] == pytest.approx(0.9, abs=3 * (0.09 * 2 / 3000) ** 0.5)
    probs = model(x).double().softmax(1)
    doubt, right, misfit = 1 - probs.amax(1), probs.argmax(1) == y, 1 - probs[range(6000), y]
    limit, widest = doubt[3000:].kthvalue(2850).values, misfit[3000:].kthvalue(2701).values
    expected = {
        "threshold:msp": limit,
        "right_rejected:msp": (doubt > limit)[:3000][right[:3000]].double().mean(),
        "wrong_accepted:msp": ((doubt <= limit) & ~right)[:3000].double().mean(),
        "set_size:probability": (1 - probs[:3000] <= widest).sum(1).double().mean(),
    }
    assert found[list(expected)].tolist() == pytest.approx([float(value) for value in expected.values()], abs=1e-5)


def test_what_lacks_its_data_is_skipped_with_the_reason(net, digits):
    x, y = digits
    result = rsbench.uncertainty(Around(net, after=lambda z: z.log_softmax(1)), x, net(x).argmax(1), 0)
    assert values(result).filter(regex="coverage|rejected|error_auroc").isna().all() and result.ood.empty
    assert {"skipped: no validation split", "every answer is right"} <= set(result.calibration["note"])
    for reason in ("no mahalanobis, since it is fitted on a training", "no energy", "validation split", "--ood"):
        assert reason in " ".join(result.notes)
    assert "error_auroc:mahalanobis" in values(rsbench.uncertainty(net, x[:50], y[:50], 0, train=(x[50:], y[50:])))
    with pytest.raises(rsbench.InputError, match="never fitted on test data"):
        rsbench.uncertainty(net, x, y, 0, validation=(x, y))
    with pytest.raises(rsbench.InputError, match="No `score` applies"):
        rsbench.uncertainty(net, x, y, 0, score="vacuity")


def test_a_users_model_gets_no_threshold_from_data_that_it_may_have_trained_on(cli, flags, digits):
    assert "need a validation split" in cli(*flags, "--data", "digits")
    np.savez("held.npz", x_test=digits[0][40:].numpy(), y_test=digits[1][40:].numpy())
    assert "need a validation split" not in cli(*flags, "--validation", "held.npz")


def test_nan_outputs_count_as_not_sure(net, digits):
    model = Around(net, after=lambda z: z.where(z[:, :1] < 0, torch.nan))
    result = rsbench.uncertainty(model, *digits, "0.1", ood=torch.rand(9, 1, 8, 8), effort="quick", limit=30)
    assert result.ood["auroc"].notna().all() and np.isfinite(values(result)[["ece", "nll", "brier"]]).all()
    assert "not sure at all" in " ".join(result.notes)


def test_the_test_set_as_ood_is_refused(cli, flags):
    assert "data is not out of distribution" in cli(*flags, "--ood", "data.npz", status=2)


def test_the_labels_of_an_ood_set_play_no_part(cli, flags):
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8), np.uint8)
    np.savez("bare.npz", images)
    np.savez("many.npz", x_test=images, y_test=np.arange(30))
    cli(*flags, "--ood", "bare.npz", "--ood", "many.npz")
    auroc = pd.read_csv("out/ood.csv").pivot(index="score", columns="ood", values="auroc")
    assert len(auroc) and auroc["many"].equals(auroc["bare"])


def test_bad_ood_data_is_refused_before_any_training(cli):
    np.savez("empty.npz", x_test=np.zeros((0, 8, 8)))
    np.savez("labelled.npz", x_test=np.zeros((0, 8, 8)), y_test=np.zeros(0))
    np.savez("standard.npz", x_test=np.random.default_rng(0).normal(size=(5, 8, 8)))
    Path("page.npz").write_text("<html>")
    for folder in ("nothing", "broken"):
        Path(folder).mkdir()
    Path("broken/a.png").write_text("<html>")
    causes = {"empty.npz": "is empty", "labelled.npz": "is empty", "standard.npz": "looks standardised"}
    causes |= {"page.npz": "web page", "nothing": "is empty", "broken": "a.png", "svnh": "svhn"}
    for source, cause in causes.items():
        assert cause in cli("uncertainty", "--ood", source, status=2)
    assert "Did you mean 'entropy'" in cli("uncertainty", "--score", "entropie", status=2)
    assert not Path("runs").exists()


def test_ood_images_of_another_shape_are_converted_alike_from_arrays_and_files(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (1, 24, 20, 3), np.uint8)
    np.savez("colour.npz", images)
    Path("loose").mkdir()
    Image.fromarray(images[0]).save("loose/a.png")
    found = [load_ood(str(tmp_path / name), Path(), load_digits()) for name in ("colour.npz", "loose")]
    assert all("converted from shape (3, 24, 20) to (1, 8, 8)" in each.note for each in found)
    assert (found[0].split.images().int() - found[1].split.images().int()).abs().max() <= 1


def test_predict_names_the_class_the_sets_and_what_to_reject(cli, trained_run):
    shutil.copytree(trained_run, "out")
    test, memory = load_digits().test, Path("out/settings.json").read_bytes()
    Image.fromarray(test.images()[0, 0].numpy()).save("digit.png")
    Image.new("RGB", (30, 30)).save("blank.jpg")
    table = rsbench.predict(["digit.png", "blank.jpg"], out="out", model="rsnn")
    expected = rsbench.load_model("out", "rsnn").predict(test.images()[:1] / 255)
    assert table["class"][0] == str(int(test.labels[0])) and table["accepted"].tolist() == [True, False]
    assert table["credal_width"][0] == pytest.approx(expected.uncertainty["credal_width"].item(), rel=1e-3)
    assert (table["plausibility"] - table["belief"]).tolist() == pytest.approx(table["credal_width"].tolist())
    printed = cli("predict", "digit.png", "blank.jpg", "--out", "out", "--model", "rsnn,edl")
    assert all(part in printed for part in ("accept (entropy", "REJECT", "belief to plausibility", " or ", "vacuity"))
    assert "absent.png" in cli("predict", "absent.png", "--out", "out", status=2)
    assert Path("out/settings.json").read_bytes() == memory


def test_the_headline_score_is_fixed_beforehand():
    rows = pd.DataFrame({"model": [*"aabb"], "score": ["energy", "entropy", "vacuity", "odin"], "auroc": [9, 1, 9, 1]})
    assert headline(rows)["score"].tolist() == ["entropy", "odin"]
