import inspect
import json
import shutil
from itertools import combinations

import numba
import pytest
import torch

import rsbench
from rsbench import InputError
from rsbench.budgeting.choice import choose_sets
from rsbench.budgeting.confusion import Confusion
from rsbench.budgeting.geometry import CHI2_95, ClassGaussians


def clusters():
    """Six classes, of which 0 and 1 lie together, and 2, 3 and 4."""
    centres = 12 * torch.randn(3, 10)[[0, 0, 1, 1, 1, 2]] + 0.3 * torch.randn(6, 10)
    labels = torch.arange(6).repeat(40)
    features = centres[labels] + torch.randn(240, 10)
    return features, labels, (-torch.cdist(features, centres).square() / 2).softmax(1)


@pytest.fixture
def _lazy_umap(monkeypatch):
    """Importing UMAP compiles every function that states its types, for over a minute. Without, only those used."""
    compile_ = numba.njit

    def lazily(*given, **options):
        return compile_(*filter(inspect.isfunction, given), **options | {"cache": False})

    monkeypatch.setattr(numba, "njit", lazily)


@pytest.mark.usefixtures("_lazy_umap")
@pytest.mark.parametrize("method", [pytest.param("umap+confusion", marks=pytest.mark.slow), "tsne", "confusion"])
def test_classes_that_lie_together_are_chosen(method):
    chosen = choose_sets(*clusters(), method, count=5).focal_sets.compound
    assert chosen == ((0, 1), (2, 3), (2, 4), (3, 4), (2, 3, 4))


@pytest.mark.usefixtures("_lazy_umap")
@pytest.mark.slow
def test_umap_leaves_the_thread_count_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        choose_sets(*clusters(), "umap", count=1)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


def test_growing_finds_what_enumeration_finds():
    features, labels, _ = clusters()
    probs = torch.randn(240, 6).mul(torch.arange(1, 7)).softmax(1)
    subsets = [members for size in range(2, 7) for members in combinations(range(6), size)]
    best = sorted(subsets, key=lambda members: -float(probs[:, members].amin(1).mean()))[:25]
    assert [scored.members for scored in choose_sets(features, labels, probs, "confusion", 25).sets] == best
    pairs = torch.tensor(subsets[:15])
    assert (Confusion(probs).pair_bound()[pairs[:, 0], pairs[:, 1]] >= Confusion(probs).score(pairs)).all()


@pytest.mark.parametrize("apart", [0.0, 1.0, 2.5])
def test_overlap_is_that_of_two_equal_balls(apart):
    cloud = torch.randn(20_000, 3, dtype=torch.float64)
    points = torch.cat([cloud, cloud + torch.tensor([apart * CHI2_95**0.5, 0, 0])])
    gaussians = ClassGaussians(points, torch.arange(2).repeat_interleave(len(cloud)), 2)
    lens = (4 + apart) * max(0, 2 - apart) ** 2 / 16  # as a share of one ball
    assert float(gaussians.overlap(torch.tensor([[0, 1]]))) == pytest.approx(lens / (2 - lens), abs=0.03)


@pytest.mark.parametrize(("asked", "given"), [(None, 12), (0, 0), (1000, 2**6 - 6 - 1)])
def test_the_number_of_sets(asked, given):
    assert len(choose_sets(*clusters(), "confusion", asked).sets) == given


@pytest.mark.draws
def test_the_command_writes_sets_that_load_and_a_picture(trained_run, tmp_path, cli):
    out = shutil.copytree(trained_run, tmp_path / "run")
    assert "0, 1, 4 (added by hand)" in cli("budget", "--out", out, "--sets", 3, "--add-set", "4,0,1")
    family = rsbench.load_focal_sets(out / "focal_sets.json")
    assert len(family.compound) == 4
    assert (0, 1, 4) in family.compound
    assert (out / "figures" / "focal_sets.png").read_bytes().startswith(b"\x89PNG")
    assert "Unknown class in --add-set 'cat'" in cli("budget", "--out", out, "--add-set", "cat,1", status=2)


@pytest.mark.slow
def test_a_timm_extractor_needs_no_trained_cnn(tmp_path, monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **given: create(name, **given | {"pretrained": False}))
    family = rsbench.budget(out=tmp_path, extractor="timm:resnet10t", method="confusion", sets=4, train_limit=100)
    assert len(family.compound) == 4
    assert not (tmp_path / "store" / "checkpoints").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 99}, "Upgrade rsbench"),
        ({"sets": [{"classes": [0, 1], "names": ["0", "2"]}]}, "Make them agree"),
        ({"sets": [{"classes": [0, 10]}]}, "does not list"),
    ],
)
def test_a_focal_set_file_that_cannot_be_trusted_is_refused(trained_run, tmp_path, change, cause):
    (tmp_path / "sets.json").write_text(json.dumps(json.loads((trained_run / "focal_sets.json").read_text()) | change))
    with pytest.raises(InputError, match=cause):
        rsbench.load_focal_sets("sets.json")
