"""The audit beside AutoAttack's warnings and ART's gradient check, on planted faults. It resumes from --cache."""

import json
import logging
import logging.handlers
from fractions import Fraction

import torch
from pyautoattack import AutoAttack

import rsbench
from benchmarks.support import harness
from benchmarks.support.faults import FAULTS, Fault
from rsbench.attacks.libraries.art import import_art
from rsbench.core.seeds import seeded
from rsbench.models.external.examine import examine
from rsbench.models.external.spec import ModelSpec

CASE = harness.Case("cifar10_cnn_a_adv", "linf", "2/255", 200)
WARNINGS = ("randomized", "probability distribution", "zero gradient", "Square Attack has decreased", "dynamic")


def by_audit(module, x, y):
    audit = rsbench.audit(module, x, y, CASE.eps)
    row, passes = audit.verdicts.iloc[0], audit.attacks.cost[["forwards", "backwards"]].sum(axis=None)
    found = {"detected": row["verdict"] == "masked", "says": f"{row['verdict']}: {row['cause']}".rstrip(": ")}
    return row["reported_accuracy"], found | {"accuracy": row["corrected_accuracy"], "passes": int(passes)}


def judged(module, x, y, points, case):
    """The accuracy under a peer's points. They are judged as ours are, so a random model means the same to both."""
    model = examine(module, ModelSpec(), x[:4], 10).model
    return int(harness.survivors(lambda z: model.predict(z).log_probs, x, y, points, case.norm, case.eps).sum()) / len(
        x
    )


def by_autoattack(module, x, y, case=CASE):
    counted, heard = harness.Counted(module), logging.handlers.BufferingHandler(10**6)
    peer = AutoAttack(counted, eps=float(Fraction(case.eps)), version="standard", seed=0)
    peer.logger.addHandler(heard)
    try:
        points = peer.run_standard_evaluation(x, y)[0]
    except RuntimeError:
        return {"detected": False, "says": "crashes", "passes": counted.passes}
    finally:
        peer.logger.removeHandler(heard)
    said = [warning for warning in WARNINGS if any(warning in record.getMessage() for record in heard.buffer)]
    found = {"detected": bool(said), "says": "; ".join(said)}
    return found | {"accuracy": judged(module, x, y, points, case), "passes": counted.passes}


def by_art(module, x, y):
    art, counted = import_art(), harness.Counted(module)
    estimator = art.estimators.classification.PyTorchClassifier(
        counted, torch.nn.CrossEntropyLoss(), tuple(x.shape[1:]), 10, clip_values=(0, 1), device_type="cpu"
    )
    try:
        with seeded(0):
            bad = art.metrics.loss_gradient_check(estimator, x.numpy(), torch.eye(10)[y].numpy(), verbose=False).any(1)
    except (RuntimeError, ValueError):
        return {"detected": False, "says": "crashes", "passes": counted.passes}
    says = f"zero, NaN or infinite gradient for {bad.mean():.0%}" if bad.any() else ""
    return {"detected": bool(bad.any()), "says": says, "passes": counted.passes}


def kept(flags, name, tool, measure, *arguments):
    path = flags.cache / f"zoo-{name}-{tool}.json"
    if not path.exists():
        print(f"{tool} on {name}", flush=True)
        flags.cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


if __name__ == "__main__":
    flags, rows, bare = harness.parser(__doc__).parse_args(), [], None
    net, x, y = harness.load(flags, CASE.network, CASE.n)
    for name, fault in ({"none": Fault(lambda net: net, "", True)} | FAULTS).items():
        arguments = (fault.plant(net).eval(), x, y)
        reported, ours = kept(flags, name, "audit", by_audit, *arguments)
        tools = {
            "rsbench audit": ours | {"right_cause": fault.cause in ours["says"] if fault.cause else None},
            "AutoAttack": kept(flags, name, "autoattack", by_autoattack, *arguments),
            "ART loss_gradient_check": kept(flags, name, "art", by_art, *arguments),
        }
        # The truth is the bare network's where the decisions are its own, and else the lowest that any tool found.
        lowest = min(found.get("accuracy", 1) for found in tools.values())
        bare = bare or lowest
        truth = min(bare, lowest) if fault.keeps_decisions else lowest
        about = {"fault": name, "keeps_decisions": fault.keeps_decisions, "pgd": reported, "truth": truth}
        for tool, found in tools.items():
            error = round(found["accuracy"] - truth, 4) if "accuracy" in found else None
            rows.append(about | {"tool": tool} | found | {"error": error})
    harness.report(flags, "zoo", rows)
