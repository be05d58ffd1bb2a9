"""The study's own cnn as the surrogate of the audit's transfer attack, which spares training another."""

import rsbench


def cnn(run="runs/cifar10-pretrained"):
    return rsbench.load_model(run, "cnn")
