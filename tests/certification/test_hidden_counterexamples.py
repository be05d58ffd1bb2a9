"""Models that change their answer at one small spot of the ball, which no attack finds. None may be certified."""

import copy
import ctypes
import pickle
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from graphs import Apply, ball
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils import dlpack

import rsbench
from rsbench.certification import milp
from rsbench.certification.crown import Crown
from rsbench.certification.problem import reduce
from rsbench.certification.prover import Prover
from rsbench.certification.smoothing import FAILURE, Smoothed
from rsbench.certification.trace import NotCertifiable, trace
from rsbench.core.classifier import Classifier
from rsbench.core.deadline import Deadline

X = torch.full((1, 4), 0.5)
LIMITS = torch.finfo(torch.float32)
WORKSPACE = torch.zeros(64, 1)


@torch.library.custom_op("odd::relu", mutates_args=())
def not_a_relu(x: torch.Tensor) -> torch.Tensor:
    return -x


def branching(test):
    return lambda v: torch.tensor([[float(bool(test(one[None])))] for one in v])


def fails(work):
    def test(v):
        with suppress(RuntimeError, IndexError):
            work(v)
            return False
        return True

    return branching(test)


def filled(make, read=lambda buffer: buffer):
    def step(v):
        buffer = make(len(v))
        read_later = read(buffer)
        buffer[:] = v
        return torch.as_tensor(read_later).clone()

    return step


def in_a_thread(v):
    found = [torch.zeros(len(v), 1)]

    def work():
        with suppress(RuntimeError):
            found[0] = v + 0

    (thread := threading.Thread(target=work)).start()
    thread.join()
    return found[0]


def caught(v):
    try:
        return torch.from_numpy(v.numpy().copy())
    except RuntimeError:
        return torch.zeros(len(v), 1)


def scripted_list(v):
    unit = torch.jit.CompilationUnit("def f(x):\n  v: List[List[float]] = x.tolist()\n  return torch.tensor(v)\n")
    return unit.f(v)


def through_views(v):
    both = torch.zeros(len(v), 3)
    column = both[:, 1:2]
    both.T[1] += v[:, 0]
    return column.clone()


def written_outside(v):
    weight = torch.zeros(1)
    weight.numpy()[0] = 1
    return weight * v


def into_out(v):
    torch.add(v, 0, out=(found := torch.zeros(len(v), 1)))
    return found


TRACED = {
    "clamp to the type's limits": lambda v: v.clamp(LIMITS.min, LIMITS.max),
    "clamp to 1e20": lambda v: v.clamp(max=1e20),
    "clamp to infinity": lambda v: v.clamp(-torch.inf, torch.inf),
    "maximum with -1e30": lambda v: v.maximum(torch.tensor(-1e30)),
    "as_subclass": lambda v: v.as_subclass(torch.Tensor),
    "Parameter": lambda v: nn.Parameter(v),
    "data": lambda v: v.data,
    "a buffer of zeros": filled(lambda n: torch.zeros(n, 1)),
    "views of a buffer": through_views,
    "a constant written through NumPy": written_outside,
    "float64 and back": lambda v: v.double().float(),
    "nearest neighbours": lambda v: F.interpolate(torch.cat([v, 0 * v], 1)[:, None], size=82)[:, 0, 41:42],
    "an unused output": lambda v: (v, v.exp().argmax(1).float())[0],
}
"""Each gives back a value from 0 to 1, or is 1 where that is 1 and 0 where it is 0."""
REFUSED = {
    "padding with -inf": lambda v: F.pad(v, (0, 1), value=-torch.inf).amax(1, True),
    "a pool of threads": lambda v: ThreadPoolExecutor(1).submit(lambda: v + 0).result(),
    "a thread that hides its error": in_a_thread,
    "a caught error": caught,
    "dlpack": lambda v: dlpack.from_dlpack(dlpack.to_dlpack(v)),
    "pickle": lambda v: pickle.loads(pickle.dumps(v)),
    "deepcopy": copy.deepcopy,
    "a pointer": branching(lambda v: ctypes.c_float.from_address(v.data_ptr()).value > 0.5),
    "text": branching(lambda v: "0.]" not in str(v)),
    "a list in TorchScript": scripted_list,
    "a NumPy buffer": filled(lambda n: torch.from_numpy(np.zeros((n, 1), "f"))),
    "a buffer read through NumPy": filled(lambda n: torch.zeros(n, 1), torch.Tensor.numpy),
    "a buffer read through dlpack": filled(
        lambda n: torch.zeros(n, 1), lambda b: dlpack.from_dlpack(dlpack.to_dlpack(b))
    ),
    "a buffer that outlives the call": filled(lambda n: WORKSPACE[:n]),
    "a filled literal": branching(lambda v: filled(lambda _: torch.tensor([[0.0]]))(v) > 0.5),
    "out=": into_out,
    "equal": branching(lambda v: not torch.equal(v, torch.zeros(1, 1))),
    "the count of nms": branching(
        lambda v: (
            len(torchvision.ops.nms(torch.tensor([0, 0, 1, 1.0]) + 9 * torch.cat([0 * v, v]), torch.ones(2), 0.5)) > 1
        )
    ),
    "the count of a sparse tensor": branching(lambda v: v.to_sparse()._nnz()),
    "an error of cholesky": fails(lambda v: torch.linalg.cholesky(0.5 - v)),
    "an error of an index": fails(lambda v: torch.zeros(1).index_select(0, (2 * v[0]).long())),
    "an error of a division": fails(lambda v: torch.ones(1, dtype=torch.long) // (v < 0.5).long()),
    "an operator of another namespace": lambda v: not_a_relu(-v),
    "a factor that rounds to 0": lambda v: v - v * 1e30 * 1e-46 * 1e16,
    "a divisor that rounds to infinity": lambda v: v - v * 1e30 / 1e39 * 1e9,
    "other bits": lambda v: v.view(torch.int32).view(torch.float32),
}
ROUNDED = {
    "padding with the type's limit": lambda v: F.pad(v, (0, 1), value=LIMITS.min).amax(1, True),
    "cancellation": lambda v: 1 - ((1e9 * v + 1) - 1e9 * v),  # 0 in exact arithmetic
    "overflow": lambda v: ((v * 1e30 * 1e30).clamp(max=1e38) * 1e-38).clamp(max=1),
}
ODD = TRACED | REFUSED | ROUNDED


class Hiding(Classifier):
    """Class 0, unless the ``steps`` make something of a value that is 1 at the spot and 0 from 0.01 away."""

    n_classes = 2

    def __init__(self, spot, *steps):
        super().__init__()
        self.spot, self.steps = spot, steps

    def forward(self, x, draws=()):
        value = (1 - 100 * torch.cat([x - self.spot, self.spot - x], 1).amax(1, keepdim=True)).relu()
        for step in self.steps:
            value = step(value)
        return torch.cat([1 + 0.1 * x[:, :1] - 5 * value, 0 * x[:, :1]], 1)


def is_proved(net, seconds=0.3):
    return bool(Prover(net, X).prove(X, 0, ball(X, "linf", "0.1")[0], range(1), seconds, lambda *_: True).method)


def hiding(*steps):
    net = Hiding(X + 0.08 * (2 * torch.rand(1, 4) - 1), *steps)
    assert (net.predict(X).classes, net.predict(net.spot).classes) == (0, 1)
    return net


@pytest.mark.parametrize("name", TRACED)
def test_an_odd_step_that_is_traced_is_proved_only_without_the_spot(name):
    assert not is_proved(hiding(TRACED[name]))
    assert is_proved(Hiding(X + 0.3, TRACED[name]), 10)


@pytest.mark.parametrize("name", REFUSED)
def test_a_step_that_cannot_be_followed_is_refused(name):
    with pytest.raises(NotCertifiable):
        is_proved(hiding(REFUSED[name]))


@pytest.mark.parametrize("name", ROUNDED)
def test_a_counterexample_that_only_rounding_makes_is_not_proved_away(name):
    with suppress(NotCertifiable):
        assert not is_proved(hiding(ROUNDED[name]))


@pytest.mark.parametrize("seed", range(25))
def test_no_random_chain_of_odd_steps_is_proved(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    names = [*draw.sample([*TRACED], draw.randint(1, 3)), draw.choice([*ODD])]
    net = hiding(*(ODD[name] for name in draw.sample(names, len(names))))
    with suppress(NotCertifiable):
        assert not is_proved(net), names


def test_a_refusal_names_the_namespace_and_leaves_the_models_tensors_readable():
    kept = []
    with pytest.raises(NotCertifiable, match=r"odd\.relu"):
        trace(lambda x: kept.append(x + 1) or not_a_relu(x), X)
    assert kept[0].tolist() == [[1.5] * 4]


@pytest.mark.parametrize("gain", [2e5, 8e5, 2e6])
def test_milp_keeps_the_many_tiny_terms_beside_a_large_one(gain):
    def lead(x):
        offset = (x - 0.5).mean(1, keepdim=True) / 0.03  # it reaches −1
        return 0.8 + offset + gain * (offset - 0.5).relu()

    x = torch.full((1, 3072), 0.5, dtype=torch.float64)
    crown = Crown(trace(lead, x), ball(x, "linf", "0.03")[1], Deadline(None))
    assert not milp.solve(reduce(crown, torch.ones(1, 1).double()), 0, 20)[0]


def test_memory_is_linear_in_the_classes():
    net, x = nn.Linear(8, 20_000), torch.rand(2, 8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = rsbench.certify(net, x, net(x).argmax(1), 1e-5, effort="quick")
    assert found.certified["certified"].tolist() == [2, 2]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # KiB; a square would take 3 GiB


def test_a_linear_model_on_a_csv_file_is_exact(tmp_path):
    table = pd.DataFrame(np.random.RandomState(0).rand(30, 3) * [1, 10, 100], columns=[*"abc"])
    lead, reach = table @ [1, 0.1, 0.01] - 1.5, 0.05 * (table.max() - table.min()) @ [1, 0.1, 0.01]
    table.assign(y=(lead > 0).astype(int)).to_csv("rows.csv", index=False)
    torch.save({"weight": torch.tensor([[0, 0, 0], [1, 0.1, 0.01]]), "bias": torch.tensor([0, -1.5])}, "net.pt")
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(3, 2)\n")
    found = rsbench.certify(data="rows.csv", target="y", model="net.py:build", weights="net.pt", eps=0.05, out="out")
    assert found.certified["certified"].iloc[-1] == (lead.abs() > reach).sum() < 30


def test_a_smoothing_certificate_is_not_reused_for_a_model_that_differs_only_under_the_noise():
    def status(limit, out):
        net = Apply(lambda x: (x.clamp(-limit, 9).mean(1, True) - 0.1) * torch.tensor([-1, 1]))
        settings = {"norm": "l2", "smoothing": 0.5, "smoothing_draws": 500, "out": out}
        return rsbench.certify(net, torch.zeros(1, 256), [0], 0.5, **settings).samples["status"].tolist()

    assert status(9, "out") == ["certified"] * 2 and status(0, "out") == status(0, "other") == ["broken"] * 2


@pytest.mark.parametrize("levels", [1, 50])
def test_the_chances_of_a_false_break_add_up_to_the_stated_one(levels):
    class Scripted(Smoothed):
        def votes(self, x, draws):
            return torch.tensor([1000 - self.base, self.base])

    least = next(won for won in range(500, 1000) if Scripted(won, 1, None).is_wrong(X, 0, levels + 1))
    assert FAILURE / 2 < (levels + 1) * stats.binom.sf(least - 1, 1000, 0.5) <= FAILURE
