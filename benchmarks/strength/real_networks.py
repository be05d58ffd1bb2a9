"""adaptive beside AutoAttack on deep residual networks, a transformer, many classes and a random defence.

AutoAttack's results are stored under --out. Its time is estimated as that of its passes alone, at the speed of the bare
network just before each of our runs. Where only its two APGD attacks ran, each survivor is charged what one cost the
other two in the first case; they spend the same on any network.
"""

import time

import torch

import rsbench
from benchmarks.support import harness
from benchmarks.support.harness import Case
from benchmarks.support.stored_autoattack import autoattack

CIFAR10 = ("cifar10_resnet20_adv", "cifar10_silu_resnet", "cifar10_vit")
CASES = {
    **{Case(network, "linf", "8/255", 100): "standard" for network in CIFAR10},
    **{Case(network, "linf", "8/255", 500): "apgd" for network in CIFAR10},
    Case("cifar100_resnet20_pni_noise_off", "linf", "8/255", 100): "standard",
    Case("imagenet_resnet18", "linf", "0.25/255", 20): "apgd",
    Case("cifar10_resnet20_pni", "linf", "8/255", 50): "rand",
}
TUNED_ON = ("cifar10_resnet20_adv", "cifar10_resnet20_pni")
SEEDS = (0, 1, 2)
KINDS = ("forwards", "backwards")


def peer_passes(flags, case, peer):
    if CASES[case] != "apgd":
        return [peer[kind] for kind in KINDS]
    whole = autoattack(flags, next(iter(CASES)), "standard")
    share = len(peer["survivors"]) / len(whole["survivors"])
    return [round(peer[kind] + share * (whole[kind] - whole["after_apgd"][kind])) for kind in KINDS]


def bare_seconds(module, x):
    """(a forward pass, a backward pass) of one sample: the medians of five batches."""
    times = []
    for _ in range(5):
        started, total = time.perf_counter(), module(points := x.clone().requires_grad_()).sum()
        between = time.perf_counter()
        torch.autograd.grad(total, points)
        times.append((between - started, time.perf_counter() - between))
    return (torch.tensor(times).median(0).values / len(x)).tolist()


def run_ours(module, x, y, case, seed, **settings):
    """(the survivors' numbers, passes, seconds, notes), for the whole call: checks of the model and tables too."""
    started = time.perf_counter()
    results = rsbench.evaluate(module, x, y, case.eps, attack="adaptive", seeds=seed, **settings)
    seconds = time.perf_counter() - started
    standing = results.samples.query("attack == 'adaptive'")["broken_at"].isna().to_numpy()
    passes = len(x) + int(results.cost[[*KINDS]].sum(axis=None))
    return set(standing.nonzero()[0].tolist()), passes, seconds, results.notes


def measure(flags, case):
    peer, (module, x, y) = autoattack(flags, case, CASES[case]), harness.load(flags, case.network, case.n)
    forwards, backwards = peer_passes(flags, case, peer)
    module.requires_grad_(False)
    for seed in SEEDS:
        forward, backward = bare_seconds(module, x[: min(max(1, len(peer["survivors"])), 128)])
        left, passes, seconds, notes = run_ours(module, x, y, case, seed)
        row = case._asdict() | {"held_out": case.network not in TUNED_ON, "version": CASES[case], "seed": seed}
        row |= {"autoattack": len(peer["survivors"]), "adaptive": len(left)}
        row |= {"only_autoattack_broke": len(left - set(peer["survivors"])), "autoattack_passes": forwards + backwards}
        row |= {"passes": passes, "fewer_passes": round((forwards + backwards) / passes, 1)}
        row |= {
            "seconds": round(seconds, 1),
            "less_time": round((forwards * forward + backwards * backward) / seconds, 1),
        }
        yield row | {"still_breaking": any("still breaking" in note for note in notes)}
        print(*row.values(), flush=True)


def call_sizes(flags):
    """How full the calls of the model are, with the batch size of a GPU."""
    case, sizes = Case(CIFAR10[0], "linf", "8/255", 1000), []
    module, x, y = harness.load(flags, case.network, case.n)
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    left, passes, _, _ = run_ours(module, x, y, case, 0, batch_size=512)
    found = {"adaptive": len(left), "passes": passes, "calls": len(sizes), "mean_call": round(sum(sizes) / len(sizes))}
    return case._asdict() | {"batch_size": 512} | found


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    digits = torch.rand(8, 1, 8, 8), torch.arange(8)  # so that the timed runs find all that they need imported
    rsbench.evaluate(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 8)), *digits, 0.1, attack="adaptive")
    harness.report(flags, "real_networks", [row for case in CASES for row in measure(flags, case)])
    harness.report(flags, "call_sizes", [call_sizes(flags)])
