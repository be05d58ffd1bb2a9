import numpy as np
import pytest
import torch
from click.testing import CliRunner
from toys import digits_cnn

import rsbench
from rsbench.cli.main import main
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits

QUICK = {"epochs": 12, "train_batch_size": 32, "train_limit": 500, "method": "confusion", "limit": 24, "draws": 4}
QUICK |= {"backbone": "mlp", "learning_rate": 0.003, "options": {"ensemble": {"members": 2}}}


@pytest.fixture(autouse=True)
def _own_folder_and_seed(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)  # no test survives a power cut anyway
    # On networks this small, oneDNN takes longer to prepare a convolution than to compute it.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", bool(request.node.get_closest_marker("slow")))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    """(x, y): 100 test images."""
    test = load_digits().test[:100]
    return as_pixels(test.images()), test.labels


@pytest.fixture
def net():
    return digits_cnn()


@pytest.fixture
def project(tmp_path, net, digits):
    """A user's folder with net.py, net.pt and data.npz, and the flags that attack them."""
    torch.save(net.state_dict(), tmp_path / "net.pt")
    np.savez(tmp_path / "data.npz", x_test=digits[0][:40].numpy(), y_test=digits[1][:40].numpy())
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x)\n"
        "def mine():\n"
        "    return Net(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 10))\n"
    )
    model = ["--model", "net.py:mine", "--weights", "net.pt"]
    return ["attack", *model, "--data", "data.npz", "--out", "out", "--eps", "0,0.05,0.1", "--attack", "fgsm,margin"]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A run folder with all seven competitors. Tests that write use a copy."""
    out = tmp_path_factory.mktemp("run")
    rsbench.train(out=out, **QUICK)
    return out


@pytest.fixture
def cli():
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code in np.atleast_1d(status), result.output
        return result.output

    return invoke


@pytest.fixture(autouse=True)
def _no_pixels(request, monkeypatch):
    """Every test builds its figures and its report. matplotlib's rendering takes longer than the work of a small run,
    so that alone is left to the tests marked ``draws``.
    """
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
