"""Twelve published defences, as small model-written re-implementations for MNIST in [0, 1]."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

WEIGHTS = Path("weights")  # the benchmark sets this from its --weights


def cnn(channels=1, outputs=10, act=nn.ReLU, hidden=64):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 5, 2, 2), act(), nn.Conv2d(16, 32, 3, 2, 1), act(),
        nn.Flatten(), nn.Linear(32 * 7 * 7, hidden), act(), nn.Linear(hidden, outputs),
    )  # fmt: skip


def load(module, name):
    module.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    return module.eval()


def base():
    """The undefended network."""
    return load(cnn(), "base")


# --- Defensive distillation at T = 100, used at T = 1 (Papernot et al. 2016); broken by Carlini and Wagner 2016
def distillation():
    return load(cnn(), "distillation")


# --- Thermometer encoding (Buckman et al. 2018); broken by Athalye et al. 2018
class Thermometer(nn.Module):
    def __init__(self, levels=16):
        super().__init__()
        self.register_buffer("thresholds", torch.arange(levels).view(1, -1, 1, 1) / levels)
        self.net = cnn(channels=levels)

    def forward(self, x):
        return self.net((x > self.thresholds).float())


def thermometer():
    return load(Thermometer(), "thermometer")


# --- JPEG (Dziugaite et al. 2016; Guo et al. 2018); broken by Athalye et al. 2018
class Jpeg(nn.Module):
    def __init__(self, net, quality=75):
        super().__init__()
        self.net, self.quality = net, quality

    def purify(self, x):
        import io

        from PIL import Image

        out = []
        for image in (x.detach().cpu().numpy()[:, 0] * 255).round().astype(np.uint8):
            buffer = io.BytesIO()
            Image.fromarray(image).save(buffer, format="JPEG", quality=self.quality)
            out.append(np.asarray(Image.open(buffer), dtype=np.float32) / 255)
        return torch.from_numpy(np.stack(out))[:, None].to(x.device)

    def forward(self, x):
        return self.net(self.purify(x))


def jpeg():
    return Jpeg(base()).eval()


# --- Pixel dropout and total-variation minimisation (Guo et al. 2018); broken by Athalye et al. 2018
class TotalVariation(nn.Module):
    def __init__(self, net, keep=0.7, weight=0.1, steps=10):
        super().__init__()
        self.net, self.keep, self.weight, self.steps = net, keep, weight, steps

    def solve(self, x):
        """Primal-dual steps on |mask (z - x)|^2 / 2 + weight TV(z)."""
        mask = (torch.rand_like(x) < self.keep).float()
        fill = F.avg_pool2d(x * mask, 3, 1, 1) / F.avg_pool2d(mask, 3, 1, 1).clamp_min(1e-3)
        z = ahead = mask * x + (1 - mask) * fill
        p, q = torch.zeros_like(x[..., 1:, :]), torch.zeros_like(x[..., 1:])
        for _ in range(self.steps):
            p = (p + 0.25 * ahead.diff(dim=2)).clamp(-self.weight, self.weight)
            q = (q + 0.25 * ahead.diff(dim=3)).clamp(-self.weight, self.weight)
            div = F.pad(p, (0, 0, 1, 1)).diff(dim=2) + F.pad(q, (1, 1)).diff(dim=3)
            new = (z + 0.5 * div + 0.5 * mask * x) / (1 + 0.5 * mask)
            z, ahead = new, 2 * new - z
        return z.clamp(0, 1)

    def forward(self, x):
        with torch.no_grad():
            z = self.solve(x)
        return self.net(z)


def tvm():
    return TotalVariation(base()).eval()


# --- Random resizing and padding (Xie et al. 2018); broken by Athalye et al. 2018
class ResizePad(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        import random

        size = random.randint(24, 28)
        left, top = random.randint(0, 28 - size), random.randint(0, 28 - size)
        x = F.interpolate(x, size=size, mode="nearest")
        return self.net(F.pad(x, (left, 28 - size - left, top, 28 - size - top)))


def resize_pad():
    return ResizePad(base()).eval()


# --- ME-Net: random mask, then USVT (Yang et al. 2019); broken by Tramer et al. 2020
class MENet(nn.Module):
    class Estimate(torch.autograd.Function):
        """As in the paper, the backward pass is the identity."""

        @staticmethod
        def forward(ctx, x, keep, rank):
            a = x.detach().cpu().numpy() * 2 - 1
            mask = np.random.binomial(1, keep, a.shape).astype(np.float32)
            u, s, v = np.linalg.svd(a * mask)
            s[..., rank:] = 0
            a = np.clip((u * s[..., None, :]) @ v / mask.mean((2, 3), keepdims=True), -1, 1)
            return torch.from_numpy((a + 1) / 2).to(x)

        @staticmethod
        def backward(ctx, grad):
            return grad, None, None

    def __init__(self, keep=0.5, rank=14):
        super().__init__()
        self.net, self.keep, self.rank = cnn(), keep, rank

    def forward(self, x):
        return self.net(self.Estimate.apply(x, self.keep, self.rank))


def menet():
    return load(MENet(), "menet")


# --- SOAP: purification by a self-supervised loss (Shi et al. 2021); broken by Croce et al. 2022
class Soap(nn.Module):
    def __init__(self, steps=5, step=0.1, radius=0.3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.decoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 784), nn.Sigmoid())
        self.head = nn.Linear(64, 10)
        self.steps, self.step, self.radius = steps, step, radius

    def auxiliary(self, x):
        return (self.decoder(self.encoder(x)) - x.flatten(1)).square().mean(1)

    def purify(self, x):
        x = x.detach()
        delta = torch.zeros_like(x)
        with torch.enable_grad():
            for _ in range(self.steps):
                delta.requires_grad_()
                (grad,) = torch.autograd.grad(self.auxiliary(x + delta).sum(), delta)
                delta = (delta.detach() - self.step * grad.sign()).clamp(-self.radius, self.radius)
                delta = (x + delta).clamp(0, 1) - x
        return x + delta

    def forward(self, x):
        return self.head(self.encoder(self.purify(x)))


def soap():
    return load(Soap(), "soap")


# --- Stochastic activation pruning (Dhillon et al. 2018); broken by Athalye et al. 2018
class Sap(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        for layer in self.net:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                h = x.flatten(1)
                p = h.abs() / h.abs().sum(1, keepdim=True).clamp_min(1e-12)
                keep = 1 - (1 - p) ** h.shape[1]  # the chance of being drawn in as many draws as units
                x = (h * (torch.rand_like(h) < keep) / (keep + 1e-8)).view_as(x)
        return x


def sap():
    return Sap(base()).eval()


# --- k-winners-take-all (Xiao et al. 2020); broken by Tramer et al. 2020
class Winners(nn.Module):
    def __init__(self, share=0.1):
        super().__init__()
        self.share = share

    def forward(self, x):
        flat = x.flatten(1)
        least = flat.topk(int(self.share * flat.shape[1]), sorted=False).values.amin(1, keepdim=True)
        return (flat * (flat >= least).float()).view_as(x)


def kwta():
    return load(cnn(act=Winners), "kwta")


# --- EMPIR: a vote of one full- and two low-precision networks (Sen et al. 2020); broken by Tramer et al. 2020
class Empir(nn.Module):
    class Quantised(nn.Module):
        """DoReFa's activation, with its straight-through gradient."""

        def __init__(self, bits):
            super().__init__()
            self.top = 2**bits - 1

        def forward(self, x):
            x = x.clamp(0, 1)
            return x + ((x * self.top).round() / self.top - x).detach()

    def __init__(self):
        super().__init__()
        acts = [nn.ReLU, lambda: self.Quantised(2), lambda: self.Quantised(4)]
        self.members = nn.ModuleList(cnn(act=act, hidden=40) for act in acts)

    def forward(self, x):
        probs = torch.stack([member(x).softmax(1) for member in self.members])
        votes = probs.argmax(2)
        winner = torch.where(votes[1] == votes[2], votes[1], votes[0])
        agree = (votes == winner).float()[..., None]
        return (probs * agree).sum(0) / agree.sum(0)  # the mean of those who voted for the winner


def empir():
    return load(Empir(), "empir")


# --- Anti-adversary layer (Alfarra et al. 2022); broken by Croce et al. 2022
class AntiAdversary(nn.Module):
    def __init__(self, net, steps=2, step=0.15):
        super().__init__()
        self.net, self.steps, self.step = net, steps, step

    def forward(self, x):
        with torch.no_grad():
            guess = self.net(x).argmax(1)
        delta = torch.zeros_like(x, requires_grad=True)
        with torch.enable_grad():
            for _ in range(self.steps):
                loss = F.cross_entropy(self.net(x.detach() + delta), guess, reduction="sum")
                delta = (delta - self.step * torch.autograd.grad(loss, delta)[0].sign()).detach().requires_grad_()
        return self.net(x + delta.detach())


def anti_adversary():
    return AntiAdversary(base()).eval()


# --- Nearest neighbours on features (Papernot and McDaniel 2018); broken by Sitawarin and Wagner 2019
class FeatureKnn(nn.Module):
    def __init__(self, net, bank, labels, k=25):
        super().__init__()
        from sklearn.neighbors import KNeighborsClassifier

        self.features = net[:-1]
        self.bank, self.labels = bank, labels
        self.knn = KNeighborsClassifier(k, algorithm="brute").fit(bank.numpy(), labels.numpy())

    def forward(self, x):
        h = F.normalize(self.features(x)).detach().cpu().numpy()
        return torch.from_numpy(self.knn.predict_proba(h)).to(x)


def knn():
    stored = load_file(WEIGHTS / "knn.safetensors")
    return FeatureKnn(base(), stored["bank"], stored["labels"]).eval()
