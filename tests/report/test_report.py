"""The report: its paired tests, its merging of folders, and its three formats."""

import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import rsbench
from rsbench.report.paper.pairs import holm, paired_tests

NAMES = ["<script>alert(1)</script>", "=1+1", "a_b% & {c}|\\d"]


def samples_of(attacks=(), **standing):
    """Each model's [seeds, n], or [n], of who survives ε = 0.1."""
    return pd.DataFrame(
        {"model": model, "seed": seed, "attack": attack, "index": index, "broken_at": np.nan if alive else 0.1}
        for model, seeds in standing.items()
        for seed, row in enumerate(np.atleast_2d(seeds))
        for index, alive in enumerate(row)
        for attack in ("worst-case", *dict(attacks).get(model, ()))
    )


def test_a_gap_counts_only_if_it_is_on_the_same_samples():
    n = np.arange(200)
    a, nested, apart = n < 110, n < 100, n >= 100
    table = paired_tests(samples_of(a=a, nested=nested, apart=apart), [0.1], any, set()).set_index(["model", "other"])
    assert table.loc[("a", "nested"), "p_samples"] == pytest.approx(2 / 2**10)
    assert table.loc[("a", "apart"), "p_samples"] == pytest.approx(stats.binomtest(100, 190).pvalue)
    assert table.index[table["better"]].tolist() == [("a", "nested")]
    assert holm(np.array([0.03, 0.001, 0.02, 0.9])).tolist() == pytest.approx([0.06, 0.004, 0.06, 0.9])


def test_a_gap_within_the_spread_of_checkpoints_is_not_marked():
    a, b = (np.arange(400) < np.array(counts)[:, None] for counts in ([200, 390, 260], [250, 240, 245]))
    assert paired_tests(samples_of(a=a, b=b), [0.1], any, set())["better"].item()
    row = paired_tests(samples_of(a=a, b=b), [0.1], any, {"a", "b"}).iloc[0]
    assert row["p_seeds"] == pytest.approx(stats.ttest_ind(a.mean(1), b.mean(1), equal_var=False).pvalue)
    assert not row["better"]


def test_neither_a_collapsed_model_nor_one_spared_an_attack_is_ranked_above_another():
    models = {"a": np.arange(100) < 90, "b": np.arange(100) < 10}
    assert paired_tests(samples_of(**models), [0.1], {"a"}.isdisjoint, set()).empty
    row = paired_tests(samples_of({"b": ["adaptive"]}, **models), [0.1], any, set()).iloc[0]
    assert not row["better"] and "adaptive" in row["note"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.draws
def test_a_report_opens_offline_and_names_stay_text_in_every_format(project, cli):
    listed = "".join(f"[[models]]\nname = '{name}'\nfactory = 'net.py:mine'\nweights = 'net.pt'\n" for name in NAMES)
    Path("names.toml").write_text(listed)
    flags = [
        "--config",
        "names.toml",
        "--effort",
        "quick",
        "--queries",
        5,
        "--uncertainty-eps",
        0,
        "--score",
        "entropy",
    ]
    cli("run", *project[5:], *flags, "--limit", 10, "--eps", "0,0.3")
    page = Page("out/report.html")
    assert "script" not in page.tags and all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert "net.pt" in "".join(page.text) and str(Path.cwd()) not in "".join(page.text)
    titles = ["Verdicts", "Curves", "Comparison", "Uncertainty", "Adversarial examples", "Cost", "Provenance"]
    assert [text for text in page.text if text in titles][: len(titles)] == titles
    worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")["accuracy"][:2]
    for place, name in enumerate(NAMES, 1):
        at = page.text.index(f"{place}. {name}")
        assert page.text[at + 1 : at + 3] == [f"{100 * value:.1f}" for value in worst]
    assert "'=1+1" in Path("out/report/pairs.csv").read_text() and ",=1" not in Path("out/report/pairs.csv").read_text()
    assert r"a\_b% \& {c}\|\\d" in Path("out/report/report.md").read_text(encoding="utf-8")
    assert r"a\_b\% \& \{c\}\textbar{}\textbackslash{}d" in Path("out/report/worst_case.tex").read_text()
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd="out/report", check=True, capture_output=True)

    cli("report", "out", "--no-images", "--name", f"{NAMES[0]}=Ours")
    cli("attack", "--out", "out", "--attack", "noise")
    page = Page("out/report.html")
    assert "Ours" in page.text
    assert "noise" in page.text and "Adversarial examples" not in page.text and not [*Path("out").rglob("example_*")]


def test_folders_merge_as_seeds_or_as_rows_and_only_if_they_measured_the_same(project, cli, net):
    torch.save(net.state_dict() | {"4.bias": 3 * torch.randn(10)}, "other.pt")
    for name, flags in {"a": [], "b": ["--seeds", "0,1"], "c": ["--weights", "other.pt"]}.items():
        cli(*project, *flags, "--out", name)

    def rows(*folders):
        cli("report", *folders, "--out", "paper")
        return re.findall(
            r"^\| \d\. (.+?) \| (.+?) \|", Path("paper/report/report.md").read_text(encoding="utf-8"), re.M
        )

    ((name, clean),) = rows("a", "b")
    assert name == "mine" and clean.endswith("± 0.0")
    assert [name for name, _ in rows("a", "c")] == ["mine (a)", "mine (c)"]
    for cause, flags in {"linf ε grid": ["--eps", "0.2"], "test data": ["--limit", 9]}.items():
        cli(*project, *flags, "--out", "odd", "--forget")
        assert f"differ in the {cause}" in cli("report", "a", "odd", "--out", "refused", status=2)
    assert not Path("refused").exists() and "not a run folder" in cli("report", "paper", status=2)


@pytest.mark.slow
@pytest.mark.draws
def test_a_report_of_two_norms_has_the_tables_for_a_paper_and_compiles(cli, trained_run):
    shared = {"model": "cnn,rsnn,edl", "attack": "pgd", "effort": "quick", "queries": 5, "score": "entropy"}
    for out, norm, eps in (("a", "linf", "0,8/255"), ("b", "l2", "0,0.5")):
        shutil.copytree(trained_run, out)
        (rsbench.run if out == "a" else rsbench.attack)(out=out, norm=norm, eps=eps, **shared)
    cli("report", "a", "b", "--out", "paper", "--baseline", "rsnn", "--name", "edl=Ours & co")
    tables = {file.stem: file.read_text(encoding="utf-8") for file in Path("paper/report").glob("*.tex")}
    assert all(text in tables["norms"] for text in ("RS-{}NN", r"Ours \& co", "8/255", "L2"))
    assert "FPR95" in tables["ood_linf"] and {"audit_linf", "rejection_linf", "summary_l2"} <= tables.keys()
    pairs = pd.read_csv("paper/report/pairs.csv")
    assert len(pairs) == 8 and (pairs[["model", "other"]] == "rsnn").any(axis=1).all()
    page = Path("a/report.html").read_text(encoding="utf-8")
    assert page.index("<table") < page.index("<img") < page.index(">Verdicts</h2>")
    assert Path("a/figures/worst_case.pdf").exists()
    assert "Did you mean 'rsnn'" in cli("report", "a", "--baseline", "rsn", status=2)
    if not shutil.which("pdflatex"):
        pytest.skip("no pdflatex")
    subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd="paper/report", check=True, capture_output=True)


def test_a_renewed_report_keeps_its_options_for_the_models_that_are_left():
    settings = {"backbone": "mlp", "epochs": 1, "limit": 8, "eps": 0.3, "attack": "fgsm", "out": "out"}
    rsbench.attack(model="cnn,edl,mc-dropout", **settings)
    page = rsbench.write_report("out", baseline="edl", names={"cnn": "Ours", "edl": "Theirs"})
    pairs = Path("out/report/pairs.csv").read_bytes()
    rsbench.attack(out="out")
    assert Path("out/report/pairs.csv").read_bytes() == pairs and "Theirs" in page.read_text()
    rsbench.attack(out="out", model="cnn")
    assert "Ours" in page.read_text() and "Theirs" not in page.read_text()
    for images in (True, False):  # as an earlier release left it
        rsbench.write_report("out", images=images)
        Path("out/report/options.json").unlink()
        rsbench.attack(out="out")
        assert any(Path("out/report").glob("example_*")) == images
