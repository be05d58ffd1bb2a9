from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from toys import Around

import rsbench
from rsbench import InputError


@pytest.fixture
def folder(digits):
    """Laid out as CIFAR-10-C, for the 100 digits."""
    Path("digits-c").mkdir()
    images, noise = digits[0].permute(0, 2, 3, 1).numpy(), np.random.RandomState(0).randn(100, 8, 8, 1)
    for kind, strength in (("gaussian_noise", 0.12), ("spatter", 0.02)):
        stack = np.concatenate([images + strength * severity * noise for severity in range(1, 6)])
        np.save(f"digits-c/{kind}.npy", (255 * stack.clip(0, 1)).round().astype(np.uint8))
    np.save("digits-c/labels.npy", np.tile(digits[1].numpy(), 5).astype(np.uint8))
    return "digits-c"


def test_each_row_is_of_its_own_kind_and_severity(net, digits, folder):
    result = rsbench.uncertainty(net, *digits, 0, limit=60, corruptions=folder, score="entropy", out="run")
    rows = pd.read_csv("run/corruptions.csv").set_index(["corruption", "severity"])
    assert len(rows) == 11 and {*rows["source"]} == {"digits-c"}
    x = torch.from_numpy(np.load("digits-c/gaussian_noise.npy")[300:360]).permute(0, 3, 1, 2) / 255
    logits, y, row = net(x).detach(), digits[1][:60], rows.loc["gaussian_noise", 4]
    assert row["accuracy"] == pytest.approx(float((logits.argmax(1) == y).double().mean()))
    assert row["nll"] == pytest.approx(float(F.cross_entropy(logits, y)), rel=1e-4)
    assert row["mean_entropy"] == pytest.approx(
        float(torch.distributions.Categorical(logits=logits).entropy().mean()), rel=1e-4
    )
    assert rows.loc[("none", 0), "ece"] == pytest.approx(result.calibration.query("metric == 'ece'")["value"].item())
    assert "mean of 1 kinds from digits-c" in str(result) and Path("run/figures/corruptions.png").exists()
    assert "gaussian_noise" in rsbench.write_report("run").read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: np.save("digits-c/labels.npy", np.roll(np.load("digits-c/labels.npy"), 1)), "not those of the test"),
        (lambda: Path("digits-c/labels.npy").unlink(), "Cannot read.*labels.npy"),
        (lambda: np.save("digits-c/fog.npy", np.zeros((500, 8, 8, 1))), "fog.npy holds float64"),
        (lambda: np.save("digits-c/fog.npy", np.array([{}])), "Cannot read.*fog.npy"),
        (lambda: Path("digits-c").rename("elsewhere"), "no folder of corruptions"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(net, digits, folder, damage, cause):
    damage()
    with pytest.raises(InputError, match=cause):
        rsbench.uncertainty(net, *digits, 0, corruptions=folder)


def test_the_flag_alone_generates_which_needs_32_pixels(cli, project):
    done = cli("uncertainty", *project[1:9], "--corruptions", "--eps", "0", status=2)
    assert "at least 32 pixels" in done


@pytest.mark.slow
def test_generated_corruptions_repeat_and_are_not_called_cifar(net, digits):
    model, x = Around(net, before=lambda x: F.avg_pool2d(x, 4)), F.interpolate(digits[0][:6], scale_factor=4)
    first, second = (rsbench.uncertainty(model, x, digits[1][:6], 0, corruptions=True, score="entropy") for _ in "12")
    pd.testing.assert_frame_equal(first.corruptions, second.corruptions)
    assert len(first.corruptions) == 1 + 19 * 5 and "Do not report them as CIFAR-10-C" in " ".join(first.notes)
    by_severity = first.corruptions.groupby("severity")["nll"].mean()
    assert by_severity[5] > by_severity[1] > by_severity[0]
