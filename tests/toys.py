"""Small models whose right answers are known, and short ways to read results."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

COMPETITORS = ["cnn", "rsnn", "rsnn-mass", "bnn", "lb-bnn", "ensemble", "edl"]


def digits_cnn():
    """About 97% right, after 150 steps of Adam at 0.01. Stored weights make it the same on every processor."""
    net = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 10))
    net.load_state_dict(safetensors.torch.load_file(Path(__file__).with_name("digits_cnn.safetensors")))
    return net.eval()


class Around(nn.Module):
    """``after(net(before(x)))``."""

    def __init__(self, net, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


class Contrarian(Around):
    """Moves each input towards its own answer, by gradient steps inside the forward pass."""

    def forward(self, x):
        shift = torch.zeros_like(x, requires_grad=True)
        guess, optimiser = self.net(x).argmax(1), torch.optim.Adam([shift], 0.15)
        with torch.enable_grad():
            for _ in range(2):
                optimiser.zero_grad()
                nn.functional.cross_entropy(self.net(x.detach() + shift), guess, reduction="sum").backward(
                    inputs=[shift]
                )
                optimiser.step()
        return self.net(x + shift.detach())


class HeadInNumpy(Around):
    """The network's own decision, made in NumPy from its features, as a label."""

    def forward(self, x):
        weight, bias = (part.detach().cpu().numpy() for part in self.net[-1].parameters())
        return torch.eye(10)[(self.net[:-1](x).detach().cpu().numpy() @ weight.T + bias).argmax(1)].to(x.device)


def linear_problem(classes, shape=(1, 6, 6), n=60, seed=0):
    """(model, x, y): a linear model, and images that it gets right, well inside [0, 1]."""
    generator = torch.Generator().manual_seed(seed)
    x = 0.3 + 0.4 * torch.rand(n, *shape, generator=generator)
    layer = nn.Linear(x[0].numel(), classes).requires_grad_(False)
    layer.weight.normal_(generator=generator)
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer)
    return model, x, model(x).argmax(1)


def exact_distance(model, x, y, norm):
    """[n]: from each image to the nearest boundary of a linear model, where [0, 1] is not in the way."""
    logits, weight = model(x).double(), model[1].weight.double()
    dual = (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    return ((logits.gather(1, y[:, None]) - logits) / dual).nan_to_num(torch.inf).amin(1)


def correct(results, attack="worst-case", model=None):
    """The number right at each ε."""
    table = results.accuracy
    return table[(table["attack"] == attack) & (table["model"] == (model or table["model"]))]["correct"].tolist()


def broken_at(results, attack="worst-case"):
    table = results.samples
    return torch.tensor(table[table["attack"] == attack]["broken_at"].fillna(float("inf")).to_numpy())


def passes(results, attack):
    return int(results.cost.set_index("attack").loc[attack, ["forwards", "backwards"]].sum())


def tables(folder):
    """The bytes of every CSV that must repeat."""
    return {path.name: path.read_bytes() for path in folder.glob("*.csv") if path.name != "cost.csv"}
