"""AutoAttack's survivors and passes on a network. It runs once for each set of weights, and its result is stored."""

import json

import torch

from benchmarks.support import harness
from rsbench.attacks.fuse import fused
from rsbench.core.digest import digest
from rsbench.core.grid import parse_grid
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

DRAWS = 16


def _answers(module, x, draws):
    with torch.no_grad():
        return sum(module(x).softmax(1) for _ in range(draws)).argmax(1)


def _run(module, x, y, case, version):
    from pyautoattack import AutoAttack

    # To save time it queries the faster copy that our attacks do. Its points are judged on the original.
    faster = module if version == "rand" else fused(examine(module, ModelSpec(), x[:4], int(y.max()) + 1).model, x[:4])
    counted, after_apgd = harness.Counted(faster), {}
    settings = {"eps": float(parse_grid(case.eps)[-1]), "seed": 0, "device": x.device}
    peer = AutoAttack(counted, version="standard" if version == "apgd" else version, **settings)
    if version == "apgd":
        peer.attacks_to_run = ["apgd-ce", "apgd-t"]

    def fab(images, labels, perturb=peer.fab.perturb):
        after_apgd.setdefault("after_apgd", {"forwards": counted.forwards, "backwards": counted.backwards})
        return perturb(images, labels)

    peer.fab.perturb = fab
    points, answers = peer.run_standard_evaluation(x, y)
    draws = DRAWS if version == "rand" else 1  # AutoAttack itself takes one unlucky draw for a break
    standing = (_answers(module, x, draws) == y) & (_answers(module, points, draws) == y)
    found = {"survivors": standing.nonzero()[:, 0].tolist(), "own_count": int((answers == y).sum())}
    return found | {"forwards": counted.forwards, "backwards": counted.backwards} | after_apgd


def autoattack(flags, case, version):
    """``version`` is standard, rand, or apgd for the first two attacks of the standard one."""
    module, x, y = harness.load(flags, case.network, case.n)
    path = flags.out / "autoattack" / f"{case.network}-{case.n}.json"
    known = {"eps": case.eps, "version": version, "digest": digest([*module.state_dict().values(), x, y])}
    if not path.exists() or not known.items() <= json.loads(path.read_text()).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(known | _run(module, x, y, case, version)) + "\n")
    return json.loads(path.read_text())
