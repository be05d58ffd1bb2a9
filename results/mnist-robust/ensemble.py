"""The mean probability of the study's three networks `cnn+pgd`. Training `ensemble+pgd` would repeat their work."""

import math

import torch
from torch import nn

import rsbench

RUN, SEEDS = "runs/mnist-robust", (0, 1, 2)


class Mean(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x).log_softmax(1) for member in self]).logsumexp(0) - math.log(len(self))


def ensemble():
    return Mean(rsbench.load_model(RUN, "cnn+pgd", seed) for seed in SEEDS).eval()
