"""The model that is measured, and the samples that it is measured on, are the user's own."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler
from toys import Around, correct

import rsbench
from rsbench import InputError
from rsbench.data.dataset import is_grouped

CLEAN = {"eps": 0, "attack": "fgsm"}


@pytest.fixture
def table():
    random = np.random.RandomState(0)
    rows = pd.DataFrame(random.rand(400, 4), columns=[*"abcd"])
    return rows, (rows.a + 0.5 * rows.b + 0.1 * random.randn(400) > 0.75).to_numpy(int)


def on_file(rows, source, **settings):
    """``source`` is the body of a factory."""
    rows.to_csv("rows.csv", index=False)
    Path("net.py").write_text(
        f"import numpy as np, torch\nfrom sklearn.linear_model import *\ndef build():\n    {source}"
    )
    return rsbench.attack(data="rows.csv", target="y", model="net.py:build", out="out", **CLEAN | settings)


def test_an_estimator_is_judged_by_its_own_threshold_and_scored_by_its_own_probabilities(table):
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.2).fit(table[0].to_numpy(), table[1])
    x, y = table[0].to_numpy()[:60], table[1][:60]
    worst = (x - 0.05 * np.sign(model.estimator_.coef_) * (2 * y[:, None] - 1)).clip(0, 1)
    found = rsbench.evaluate(
        model, x, y, [0, 0.05], attack="adaptive", effort="quick", out="out", save_adversarial=True
    )
    assert correct(found) == [(model.predict(one) == y).sum() for one in (x, worst)] and rsbench.verify("out", model).ok
    calibration = rsbench.uncertainty(model, x, y, 0).calibration.set_index("metric")["value"]
    assert calibration["nll"] == pytest.approx(log_loss(y, model.predict_proba(x)))


def test_a_module_whose_predict_has_its_own_rule_is_refused_until_its_outputs_are_named(net, digits):
    model = Around(net)
    model.predict = lambda x: model(x).argmax(1)
    expected = correct(rsbench.evaluate(model, *digits, **CLEAN))
    model.predict = lambda x: (model(x) + 30 * torch.eye(10)[0]).argmax(1)
    with pytest.raises(InputError, match="Its predict does not choose the largest output"):
        rsbench.evaluate(model, *digits, **CLEAN)
    assert correct(rsbench.evaluate(model, *digits, output="logits", **CLEAN)) == expected


def test_values_that_no_attack_moves_reach_the_model_exactly_also_in_verify(table):
    rows = table[0].assign(d=np.resize([0.1, 1 / 3, np.log(2)], 400))
    y, seen = ((rows.d == 1 / 3) | (rows.a > 0.8)).to_numpy(int), set()
    watch = FunctionTransformer(lambda x: seen.update(x["d"]) or x)
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["d"]), remainder="passthrough")
    model = make_pipeline(watch, encode, LogisticRegression(C=100)).fit(rows, y)
    settings = {"attack": "square", "queries": 10, "fixed": "d", "out": "out", "save_adversarial": True}
    found = rsbench.evaluate(model, rows[:50], y[:50], [0, 0.1], **settings)
    assert correct(found)[0] == (model.predict(rows[:50]) == y[:50]).sum() > correct(found)[1] > 30
    assert rsbench.verify("out", model).ok


def test_one_large_value_rounds_no_other_of_its_column_or_is_refused():
    amounts = np.exp(1.2 * np.random.RandomState(0).randn(100)).round(2)
    source = "return lambda x: (x[:, :1] - 1.005) * torch.tensor([-1, 1])"
    rows = pd.DataFrame({"amount": [2.5e6, *amounts], "age": np.arange(101) % 9}).assign(y=lambda t: 1 * (t.amount > 1))
    assert correct(on_file(rows, source)) == [101]
    assert (rsbench.predict("rows.csv", out="out")["class"].astype(int) == rows.y).all()
    rows.loc[0, ["amount", "y"]] = -2.5e7, 0  # now the other shares lie next to 1, where float32 is coarse
    with pytest.raises(InputError, match="cannot tell some of these values apart"):
        on_file(rows, source)
    assert correct(on_file(rows, source, bounds="-inf,inf")) == [101]


def test_an_estimators_classes_are_matched_by_name(table):
    x = table[0].to_numpy()
    y = np.digitize(x[:, 0], [0.33, 0.66]) + 1
    model, some = LogisticRegression(C=1000, max_iter=500).fit(x, y), y < 3
    assert correct(rsbench.evaluate(model, x[some], y[some, None], **CLEAN)) == [(model.predict(x) == y)[some].sum()]
    source = "return LogisticRegression(C=1e4).fit(np.arange(3.0)[:, None], [3.0, 4, 5])"
    assert correct(on_file(pd.DataFrame({"a": [1, 2] * 5, "y": [4, 5] * 5}), source)) == [10]
    with pytest.raises(InputError, match="holds 6, but the model's classes are 3"):
        on_file(pd.DataFrame({"a": [1, 2, 3] * 5, "y": [4, 5, 6] * 5}), source)


def test_every_data_frame_is_matched_by_its_column_names(table):
    (rows, y), model = table, LogisticRegression(C=100).fit(*table)

    def measured(columns):
        others = {"ood": rows[300:].assign(a=0.5, b=0.5)[columns], "validation": (rows[100:300][columns], y[100:300])}
        found = rsbench.uncertainty(model, rows[:100], y[:100], 0, **others)
        return pd.concat([found.ood["auroc"], found.calibration["value"]])

    assert measured([*"dcba"]).equals(measured([*"abcd"]))
    with pytest.raises(InputError, match="has the columns a, b, c, d"):
        measured([*"abc"])


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: (DataLoader(TensorDataset(x, y), 25),),
        lambda x, y: (iter(DataLoader(TensorDataset(x, y), 7)),),
    ],
)
def test_samples_that_are_sorted_by_class_are_drawn_fairly_under_a_limit(form):
    y = torch.arange(4).repeat_interleave(50)
    x = 0.2 + torch.eye(4)[y] * torch.tensor([0.7, 0.05, 0.05, 0.05])  # only class 0 withstands 0.1
    found = rsbench.evaluate(lambda x: 10 * x - 3, *form(x, y), eps=0.1, attack="pgd", limit=40)
    rows = found.samples.query("attack == 'pgd'")["index"].to_numpy()
    assert found.robust_accuracy == (y[rows] == 0).sum() / 40 == pytest.approx(0.25, abs=0.1)
    if found.examples:
        assert (found.adversarial() - x[rows]).abs().max() <= 0.1 + 1e-6


def test_only_an_unfair_order_counts_as_grouped():
    random, blocks = np.random.RandomState(0), np.arange(1000) // 100
    nearly = np.where(random.rand(1000) < 0.05, random.randint(10, size=1000), blocks)
    halves = random.randint(5, size=1000) + 5 * (blocks > 4)
    assert all(map(is_grouped, (blocks, nearly, halves, np.tile(blocks[::10], 10))))
    assert not any(is_grouped(random.choice(3, n, p=[0.9, 0.07, 0.03])) for n in range(200, 2000, 9))
    assert not is_grouped(np.arange(1000) % 10)


def test_a_loader_loses_no_sample_and_draws_none_twice(net, digits):
    dataset = TensorDataset(*digits)
    assert rsbench.evaluate(net, DataLoader(dataset, 64, drop_last=True), **CLEAN).clean["n"][0] == 100
    with pytest.raises(InputError, match="with replacement"):
        rsbench.evaluate(net, DataLoader(dataset, 64, sampler=WeightedRandomSampler([1] * 100, 100)), **CLEAN)


def test_loaders_of_dicts_and_of_ood_samples_are_read(net, digits):
    (x, y), dark = digits, digits[0] ** 4 / 3
    for keys in (("data", "data_aux"), ("pixel_values", "image")):
        batches = DataLoader([{keys[0]: a, keys[1]: 0 * a, "label": b} for a, b in zip(x, y, strict=True)], 10)
        assert correct(rsbench.evaluate(net, batches, **CLEAN)) == [98]
    expected = rsbench.uncertainty(net, x, y, 0, ood=dark).ood["auroc"]
    for ood in (DataLoader(TensorDataset(dark, -torch.ones(100)), 9), {"dark": DataLoader(dark, 9)}):
        assert rsbench.uncertainty(net, x, y, 0, ood=ood).ood["auroc"].equals(expected)


def test_test_samples_are_no_ood_or_validation_set_but_rows_may_coincide_by_chance():
    model, x = nn.Linear(6, 4), torch.rand(1000, 6)
    y, settings = model(x).argmax(1), {"eps": 0, "score": "entropy"}
    for given in ({"ood": x[:30]}, {"ood": x[500:], "limit": 200}, {"validation": (x[:30], y[:30])}):
        with pytest.raises(InputError, match="test samples are in both"):
            rsbench.uncertainty(model, x, y, **settings, **given)
    coarse = (2 * x).round() / 2
    assert len(
        rsbench.uncertainty(model, coarse[:700], y[:700], validation=(coarse[700:], y[700:]), **settings).calibration
    )


def learnt(rows, **settings):
    rows.to_csv("rows.csv", index=False)
    return rsbench.train(data="rows.csv", target="y", model="cnn", epochs=30, out="out", forget=True, **settings)[
        "accuracy"
    ][0]


def test_no_competitor_learns_the_class_from_an_id_or_from_copies_of_a_row():
    random = np.random.RandomState(0)
    noise = pd.DataFrame(random.rand(200, 8)).add_prefix("f").assign(y=np.arange(200) // 100)
    assert learnt(noise.reset_index(names="Unnamed: 0").sample(frac=1, random_state=0)) < 0.7
    assert learnt(pd.concat([noise] * 5)) < 0.7
    for name, values in (("patient", random.randint(1, 900, 200).cumsum()), ("number", np.arange(200))):
        for rows in (noise.assign(**{name: values}), noise.assign(**{f"{name}_id": values}).sample(frac=1)):
            with pytest.raises(InputError, match=f"{name}.*`ignore`.*`keep`"):
                learnt(rows)


def test_a_year_is_kept_on_request_in_any_order():
    rows = pd.DataFrame({"year": np.arange(1900, 2020), "rain": np.random.RandomState(0).rand(120)})
    settings = {"data": "rows.csv", "target": "crop", "model": "gaussian", "splits": 1, "epochs": 200, "eps": 0}
    for ordered in (rows, rows.sample(frac=1)):
        ordered.assign(crop=0.5 * ordered.year + 5 * ordered.rain).to_csv("rows.csv", index=False)
        with pytest.raises(InputError, match="'year'"):
            rsbench.regress(**settings, forget=True)
    assert rsbench.regress(**settings, keep="year").regression.query("metric == 'rmse'")["value"].iloc[0] < 1


@pytest.mark.parametrize(
    ("names", "order", "sign"),
    [
        ([*map(str, range(12))], range(12), None),
        ([*map(str, range(12))], sorted(range(12), key=str), "as numbers"),
        ([*"abcdefghijkl"], [1, 0, *range(2, 12)], "in another order"),
    ],
)
def test_the_order_of_class_folders_must_be_the_models(names, order, sign):
    for k, name in enumerate(names):
        Path("d", name).mkdir(parents=True)
        for copy in range(8):
            Image.fromarray(np.eye(16, dtype=np.uint8)[k].reshape(4, 4) * (200 + copy)).save(f"d/{name}/{copy}.png")
    Path("net.py").write_text(f"def build():\n    return lambda x: 10 * x.flatten(1)[:, {[*order]}] - 1\n")
    settings = {"data": "d", "model": "net.py:build", **CLEAN}
    if sign:
        with pytest.raises(InputError, match=f"{sign}.*`classes`"):
            rsbench.attack(**settings)
        Path("classes.txt").write_text("\n".join(names[k] for k in order))
    assert correct(rsbench.attack(**settings, classes=sign and "classes.txt")) == [96]


def test_labels_that_reach_only_some_outputs_are_ordinary_and_shifted_ones_are_refused(net, digits, caplog):
    x, y = (part[digits[1] < 8] for part in digits)
    assert correct(rsbench.evaluate(net, x, y, **CLEAN))[0] > 0.9 * len(y) and not caplog.text
    with pytest.raises(InputError, match="-1 added to each label"):
        rsbench.evaluate(net, x, y + 1, **CLEAN)


def test_evidence_is_not_scored_as_logits(net, digits):
    model = Around(net, after=lambda z: z.relu() + 1)
    assert correct(rsbench.evaluate(model, *digits, **CLEAN)) == [98]
    with pytest.raises(InputError, match="never negative"):
        rsbench.uncertainty(model, *digits, 0)


def test_channels_last_images_have_their_own_pixels_and_come_back_as_they_went():
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(75, 3)), torch.rand(20, 5, 5, 3)
    mean = torch.tensor([0.5, 0.4, 0.3])
    found = rsbench.evaluate(net, x, net(x - mean).argmax(1), [0, 1], norm="l0", attack="pgd", mean=mean)
    moved = (found.adversarial() != x).any(3).flatten(1).sum(1)
    assert correct(found)[0] == 20 and moved.max() == 1 and moved.sum() == 20 - correct(found)[1]


def test_settings_take_numpys_and_torchs_numbers_and_fractions(net, digits):
    plain = {"eps": [0.03], "toward": 2, "limit": 20, "seeds": [1], "std": 0.5, "steps": 3, "attack": "pgd"}
    odd = {"eps": torch.tensor([0.03]), "toward": np.int64(2), "limit": torch.tensor(20), "seeds": np.array([1])}
    found = rsbench.evaluate(net, *digits, **plain | odd | {"std": "1/2", "steps": np.int32(3)})
    assert found.accuracy.equals(rsbench.evaluate(net, *digits, **plain).accuracy)
    with pytest.raises(InputError, match="no target for each sample"):
        rsbench.evaluate(net, *digits, **plain | {"toward": digits[1]})


def test_labels_in_place_of_scores_and_state_between_calls_are_named(net, digits):
    with pytest.raises(InputError, match="such as a label"):
        rsbench.evaluate(lambda x: net(x).argmax(1), *digits, **CLEAN)
    for keep in (lambda old, new: 0.5 * old + new, lambda old, new: old.add_(new.mean())):
        model = Around(net)
        model.potential = torch.zeros(())
        model.after = lambda z, model=model, keep=keep: (
            setattr(model, "potential", keep(model.potential, z)) or z + model.potential
        )
        with pytest.raises(InputError, match=r"keeps state between calls \(potential\)"):
            rsbench.evaluate(model, *digits, **CLEAN)
        assert model.potential == 0


def by_first_pixels(x):
    return 10 * x.flatten(1)[:, :4]


@pytest.fixture
def half_right():
    """Two sources one after the other. The model is right on all of the first, and on none of the second."""
    y = torch.cat([torch.arange(100) % 2, 2 + torch.arange(100) % 2])
    x = 0.3 * torch.rand(200, 1, 4, 4)
    x.view(200, -1)[range(200), y % 2] = 1
    return x, y


def test_a_loader_whose_order_shows_only_past_the_limit_is_drawn_as_its_tensors_are(half_right):
    as_tensors = rsbench.evaluate(by_first_pixels, *half_right, limit=50, **CLEAN).robust_accuracy
    loader = DataLoader(TensorDataset(*half_right), 16)
    assert rsbench.evaluate(by_first_pixels, loader, limit=50, **CLEAN).robust_accuracy == as_tensors
    assert as_tensors == pytest.approx(0.5, abs=0.1)


def test_no_sampler_drops_or_repeats_a_sample(half_right):
    data = TensorDataset(*(part[:50] for part in half_right))
    dropping = DataLoader(data, None, sampler=BatchSampler(range(50), 16, True))
    for loader, words in (dropping, "drops"), (DataLoader(data, 16, sampler=RandomSampler(data, False, 120)), "twice"):
        with pytest.raises(InputError, match=words):
            rsbench.evaluate(by_first_pixels, loader, **CLEAN)
    ood = DataLoader(TensorDataset(torch.rand(30, 1, 4, 4)), 64, drop_last=True)
    assert set(rsbench.uncertainty(by_first_pixels, *data.tensors, eps=0, output="logits", ood=ood).ood["n_out"]) == {
        30
    }


def test_a_slightly_moved_threshold_is_another_model():
    x = np.random.RandomState(0).rand(100, 3)
    y = (x[:, 0] + x[:, 1] + 0.2 * np.random.RandomState(1).randn(100) > 1).astype(int)
    found = {}
    for limit in (0.5, 0.53):
        model = FixedThresholdClassifier(LogisticRegression(), threshold=limit).fit(x, y)
        worst = (x - 0.1 * (2 * y - 1)[:, None] * np.sign(model.estimator_.coef_)).clip(0, 1)
        results = rsbench.evaluate(model, x, y, 0.1, attack="adaptive", effort="quick", out="out")
        found[limit] = results.robust_accuracy
        assert found[limit] == model.score(worst, y)
    assert found[0.5] != found[0.53]


def test_an_estimator_that_was_fitted_on_whole_grey_levels_is_not_given_fractions(digits):
    x, y = (16 * digits[0]).round().byte(), digits[1]
    model = KNeighborsClassifier().fit(x.flatten(1).numpy(), y.numpy())
    with pytest.raises(InputError, match="bounds"):
        rsbench.evaluate(model, x, y, **CLEAN)
