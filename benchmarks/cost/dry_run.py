"""The time that --dry-run foretells, beside the time that the stage then takes."""

import tempfile
import time
from pathlib import Path

import rsbench
from benchmarks.cost import large_folder
from benchmarks.support import harness, networks


def cases(flags, photos):
    def own(name, data):
        weights = flags.cache / f"{name}.safetensors"
        return {"model": f"{networks.__file__}:{name}", "weights": weights, "data": data, "data_root": flags.data_root}

    plain, robust = own("cifar10_plain", flags.cifar10), own("mnist_adversarial", flags.mnist)
    large = own("cifar10_adversarial", photos) | {"resize": 256, "crop": 224, "input_size": 32}
    mnist = {"data": flags.mnist, "data_root": flags.data_root}
    return [
        ("train", "cnn and edl, MNIST", mnist | {"model": "cnn,edl", "epochs": 1, "train_limit": 20_000}),
        ("budget", "t-SNE, digits", {"method": "tsne"}),
        ("attack", "undefended, CIFAR-10", plain | {"eps": "0:8/255", "limit": 50}),
        ("attack", "robust, MNIST", robust | {"eps": "0:0.3", "limit": 100}),
        ("attack", "JPEGs at 224 pixels", large | {"eps": "2/255", "attack": "pgd", "limit": 300}),
        ("audit", "robust, MNIST", robust | {"eps": "0.3", "limit": 100}),
        ("uncertainty", "robust, MNIST", robust | {"eps": "0.1,0.3", "limit": 200, "ood": flags.cifar10}),
        ("run", "cnn, digits", {"model": "cnn", "epochs": 10, "limit": 100, "eps": "0,0.05,0.1"}),
    ]


def measure(stage, name, settings):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        foretold = rsbench.estimate(stage, out=out, **settings).work["seconds"].sum()
        probed = time.perf_counter()
        getattr(rsbench, stage)(out=out, **settings)
        taken = time.perf_counter() - probed
    times = {
        "probe_seconds": probed - started,
        "foretold_seconds": foretold,
        "seconds": taken,
        "ratio": foretold / taken,
    }
    return {"stage": stage, "case": name} | {key: round(value, 2) for key, value in times.items()}


if __name__ == "__main__":
    flags = harness.parser(__doc__).parse_args()
    for network in networks.RECIPES:
        harness.load(flags, network, 1)
    with tempfile.TemporaryDirectory() as place:
        large_folder.make_folder(Path(place), harness.dataset(flags, "cifar10").test[:1000])
        harness.report(flags, "dry_run", [measure(*case) for case in cases(flags, place)])
