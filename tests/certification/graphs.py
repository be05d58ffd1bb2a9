"""Small random networks that between them use every supported operation."""

import random
from fractions import Fraction
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from rsbench.certification.region import Region
from rsbench.threats import NORMS, ThreatGrid

SHAPE = (2, 6, 5)


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def batch_norm(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    for values, low, high in ((layer.weight, -2, 2), (layer.bias, -1, 1), (layer.running_mean, -1, 1)):
        nn.init.uniform_(values, low, high)
    nn.init.uniform_(layer.running_var, 0.3, 2)
    return layer


def conv(**options):
    return nn.Conv2d(2, 2, **{"kernel_size": 3, "padding": 1} | options)


def in_place(x):
    x = x.clone()
    x[:, 0] = (x[:, 0] - 0.4) / 0.3
    x[:, 1:] += x[:, :1]
    return x.mul_(0.7)


LAYERS = {
    "conv": conv,
    "strided": lambda: conv(kernel_size=(4, 2), stride=(2, 3)),
    "grouped": lambda: conv(groups=2, dilation=2, padding=2, bias=False),
    "overpadded": lambda: conv(kernel_size=1),
    "same": lambda: conv(kernel_size=2, padding="same"),
    "reflected": lambda: conv(padding_mode="reflect"),
    "circular": lambda: conv(padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(2, 2, 3, 2, 1, 1),
    "conv1d": lambda: Apply(lambda x, layer: layer(x.flatten(2)).view_as(x), nn.Conv1d(2, 2, 3, padding=1)),
    "conv3d": lambda: Apply(lambda x, layer: layer(x[:, None])[:, 0], nn.Conv3d(1, 1, 3, padding=1)),
    "batch norm": lambda: batch_norm(2),
    "channels last": lambda: Apply(lambda x, layer: layer(x.permute(0, 2, 3, 1)).movedim(3, 1), nn.Linear(2, 2)),
    "max pool": lambda: nn.MaxPool2d(2, ceil_mode=True),
    "wide max pool": lambda: nn.MaxPool2d(3, 2, 1),
    "adaptive max pool": lambda: nn.AdaptiveMaxPool2d((2, 3)),
    "max pool 1d": lambda: Apply(lambda x: F.max_pool1d(x.flatten(1, 2), 2, 1).unflatten(1, x.shape[1:3])),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average pool": lambda: nn.AdaptiveAvgPool2d((4, 2)),
    "mean": lambda: Apply(lambda x: x - x.mean((2, 3), keepdim=True) + 0.1 * x.sum(1, keepdim=True)),
    "resized": lambda: nn.Upsample((5, 7), mode=random.choice(["nearest", "bilinear", "bicubic"])),
    "residual": lambda: Apply(lambda x, a, b: x + b(a(x).relu()), conv(), conv()),
    "projection": lambda: Apply(lambda x, a, b: a(x) - b(x), conv(stride=2), conv(kernel_size=1, stride=2, padding=0)),
    "shortcut": lambda: Apply(lambda x, a: a(x) + F.pad(x[:, :1, ::2, ::2], (0, 0, 0, 0, 1, 0)), conv(stride=2)),
    "concatenated": lambda: Apply(lambda x, a: a(torch.cat([x, x.tanh().flip(3)], 1)), nn.Conv2d(4, 2, 1)),
    "chunks": lambda: Apply(lambda x: torch.stack([part[:, 0] for part in x.chunk(2, 1)[::-1]], 1).roll(1, 2)),
    "normalised": lambda: Apply(lambda x: (1 - x) / torch.tensor([0.5, -2.0]).view(2, 1, 1) - 0.3),
    "padded": lambda: nn.ConstantPad2d((1, 0, 0, 1), 0.5),
    "in place": lambda: Apply(in_place),
    "einsum": lambda: Apply(lambda x, a: torch.einsum("bchw,oc->bohw", x, a.weight), nn.Linear(2, 2)),
    "mixed rows": lambda: Apply(lambda x: torch.ones(3, x.shape[2]).tril() / 2 @ x),
    "vector": lambda: Apply(lambda x: x + (x @ torch.linspace(-1, 1, x.shape[3]))[..., None]),
    "greatest": lambda: Apply(lambda x: x - x.amax((2, 3), keepdim=True) + x.max(1, keepdim=True)[0]),
    "extremes": lambda: Apply(lambda x: torch.max(x, x.flip(2)).minimum(torch.tensor(0.2)).minimum(2 * x)),
    "pooled channels last": lambda: Apply(
        lambda x: x + F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)
    ),
    "dropout": nn.Dropout,
    "relu": lambda: nn.Sequential(conv(), nn.ReLU(inplace=True)),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "clamped": lambda: Apply(lambda x: F.relu6(8 * x).clamp(min=0.1) / 4),
    "sigmoid": lambda: Apply(lambda x: (6 * x).sigmoid()),
    "tanh": lambda: Apply(lambda x: -(3 * x).tanh()),
}


def network(name, seed=0):
    """The named layer among random others."""
    random.seed(f"{name}{seed}")
    torch.manual_seed(seed)
    while True:
        before, after = (LAYERS[random.choice([*LAYERS])]() for _ in range(2))
        body = nn.Sequential(conv(), nn.ReLU(), LAYERS[name](), before, conv(), nn.ReLU(), after, nn.Flatten()).eval()
        try:
            width = body(torch.zeros(1, *SHAPE)).shape[1]
        except RuntimeError:  # too small for a later layer
            continue
        head = nn.Linear(width, 6), batch_norm(6, nn.BatchNorm1d), nn.ReLU(), nn.Linear(6, 3)
        return nn.Sequential(body, *head).eval().requires_grad_(False)


def mlp(seed, activation=nn.ReLU, widths=(2, 8, 8, 1)):
    torch.manual_seed(seed)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=1.5)
    return nn.Sequential(Apply(lambda x: x - 0.5), *layers[:-1]).requires_grad_(False)


def ball(x, norm, eps):
    grid = ThreatGrid(NORMS[norm], (Fraction(eps),))
    return grid, Region.around(x, grid, 0)


def attacked(net, x, grid, weights, count=40):
    """[R]: the least of each of ``weights`` times the outputs, over random points and PGD from them."""
    threat = grid.around(x.repeat_interleave(count * len(weights), 0))
    points, each = threat.random_corner(torch.default_generator), weights.float().repeat_interleave(count, 0)
    least = torch.full((len(weights),), torch.inf)
    for step in range(12):
        values = (net(points.requires_grad_()) * each).sum(1)
        least = least.minimum(values.detach().view(len(weights), -1).amin(1))
        points = threat.step(points.detach(), -torch.autograd.grad(values.sum(), points)[0], 0.7**step)
    return least.double()
