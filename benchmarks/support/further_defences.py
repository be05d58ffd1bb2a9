"""Five more published defences, as small model-written re-implementations for MNIST in [0, 1].

Each factory takes the training images and labels, and trains what it needs in a few seconds.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.support import defences


def seeded(factory):
    @functools.wraps(factory)
    def build(x_train, y_train):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            return factory(x_train, y_train).eval()

    return build


def fit(module, loss, x, y, steps, lr=3e-3):
    optimiser = torch.optim.Adam(module.parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, lr, total_steps=steps, pct_start=0.1)
    for batch in torch.randint(len(x), (steps, 128)):
        loss(x[batch], y[batch]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


# --- Defense-GAN (Samangouei et al. 2018), here with a VAE's decoder as generator; broken by Athalye et al. 2018
class DefenseGan(nn.Module):
    def __init__(self, net, latent=20, steps=25, lr=0.03):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(latent, 128), nn.ELU(), nn.Linear(128, 784), nn.Sigmoid())
        self.net, self.latent, self.steps, self.lr = net, latent, steps, lr

    def project(self, x):
        """Descend on |G(z) - x|^2 from a random z."""
        z = (0.1 * torch.randn(len(x), self.latent, device=x.device)).requires_grad_()
        optimiser = torch.optim.SGD([z], self.lr, momentum=0.7)
        with torch.enable_grad():
            for _ in range(self.steps):
                (z.grad,) = torch.autograd.grad((self.generator(z) - x.detach().flatten(1)).square().sum(), z)
                optimiser.step()
        return z.detach()

    def forward(self, x):
        return self.net(self.generator(self.project(x)).view_as(x))


@seeded
def defense_gan(x_train, y_train):
    model = DefenseGan(defences.base())
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 2 * model.latent))

    def elbo(x, _):
        mean, log_var = encoder(x).chunk(2, 1)
        logits = model.generator[:-1](mean + (log_var / 2).exp() * torch.randn_like(mean))
        kl = (mean.square() + log_var.exp() - log_var - 1).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, x.flatten(1), reduction="sum") + kl) / len(x)

    fit(nn.ModuleList([encoder, model.generator]), elbo, x_train, y_train, 1500, lr=5e-3)
    return model


# --- Image quilting (Guo et al. 2018); broken by Athalye et al. 2018
class Quilting(nn.Module):
    def __init__(self, net, bank, size=4):
        super().__init__()
        self.net, self.bank, self.size = net, bank, size

    def quilt(self, x):
        """Replace each patch by the nearest clean one."""
        patches = F.unfold(x, self.size, stride=self.size).mT.detach().cpu().numpy()
        norms = (self.bank**2).sum(1)
        nearest = np.stack([(norms - 2 * image @ self.bank.T).argmin(1) for image in patches])
        return F.fold(torch.from_numpy(self.bank[nearest]).to(x).mT, 28, self.size, stride=self.size)

    def forward(self, x):
        return self.net(self.quilt(x))


@seeded
def quilting(x_train, y_train):
    patches = F.unfold(x_train[:500], 4, stride=4).mT.flatten(0, 1).unique(dim=0)
    bank = torch.cat([torch.zeros(1, 16), patches[torch.randperm(len(patches))[:1000]]])
    return Quilting(defences.base(), bank.numpy())


# --- Error-correcting output codes (Verma and Swami 2019); broken by Tramer et al. 2020
class Ecoc(nn.Module):
    def __init__(self, members=2):
        super().__init__()
        hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4)
        self.register_buffer("codes", hadamard[1:11].clone())
        self.members = nn.ModuleList(defences.cnn(outputs=16 // members) for _ in range(members))

    def bits(self, x):
        return torch.cat([member(x) for member in self.members], 1)

    def forward(self, x):
        match = (self.bits(x).tanh() @ self.codes.T).relu() + 1e-6
        return (match / match.sum(1, keepdim=True)).log()


@seeded
def ecoc(x_train, y_train):
    model = Ecoc()
    for member in model.members:
        member[:-1].load_state_dict(defences.base()[:-1].state_dict())
    fit(model, lambda x, y: F.softplus(-model.bits(x) * model.codes[y]).mean(), x_train, y_train, 500, lr=3e-2)
    return model


# --- The odds are odd: a test on noisy log-odds corrects the label (Roth et al. 2019); broken by Tramer et al. 2020
class Odds(nn.Module):
    def __init__(self, net, draws=6, noise=0.1, threshold=2.5):
        super().__init__()
        self.net, self.draws, self.noise, self.threshold = net, draws, noise, threshold
        self.register_buffer("mean", torch.zeros(10, 10))
        self.register_buffer("std", torch.ones(10, 10))

    def shift(self, x, logits, guess, draws):
        """How far noise moves each class's log-odds against the guess."""
        noisy = sum(self.net((x + self.noise * torch.randn_like(x)).clamp(0, 1)) for _ in range(draws)) / draws
        return (noisy - logits) - (noisy - logits).gather(1, guess[:, None])

    def forward(self, x):
        logits = self.net(x)
        with torch.no_grad():
            guess = logits.argmax(1)
            score, target = ((self.shift(x, logits, guess, self.draws) - self.mean[guess]) / self.std[guess]).max(1)
            lift = (logits.amax(1, keepdim=True) + 5 - logits) * F.one_hot(target, 10)  # puts the target on top
        return logits + lift * (score > self.threshold)[:, None]


@seeded
def odds(x_train, y_train):
    model, x = Odds(defences.base()), x_train[:4000]
    with torch.no_grad():
        logits = model.net(x)
        guess = logits.argmax(1)
        shift = model.shift(x, logits, guess, model.draws)
    for label in range(10):
        model.mean[label], model.std[label] = shift[guess == label].mean(0), shift[guess == label].std(0) + 1e-6
    return model


# --- Score-based purification (Yoon et al. 2021), here with a fixed step; broken by Croce et al. 2022
class ScorePurifier(nn.Module):
    def __init__(self, net, sigma=0.25, steps=4, step=0.03, runs=2):
        super().__init__()
        self.denoiser = nn.Sequential(nn.Flatten(), nn.Linear(784, 192), nn.SiLU(), nn.Linear(192, 784), nn.Sigmoid())
        self.net, self.sigma, self.steps, self.step, self.runs = net, sigma, steps, step, runs

    def score(self, x):
        return (self.denoiser(x).view_as(x) - x) / self.sigma**2

    def purify(self, x):
        x = x + self.sigma * torch.randn_like(x)
        for _ in range(self.steps):
            with torch.no_grad():
                score = self.score(x)
            x = x + self.step * score
        return x.clamp(0, 1)

    def forward(self, x):
        return torch.stack([self.net(self.purify(x)).softmax(1) for _ in range(self.runs)]).mean(0)


@seeded
def score_purifier(x_train, y_train):
    model = ScorePurifier(defences.base())

    def denoising(x, _):
        logits = model.denoiser[:-1](x + model.sigma * torch.randn_like(x))
        return F.binary_cross_entropy_with_logits(logits, x.flatten(1))

    fit(model.denoiser, denoising, x_train, y_train, 1200, lr=5e-3)
    return model


FURTHER = {
    "defense_gan": defense_gan,
    "quilting": quilting,
    "ecoc": ecoc,
    "odds": odds,
    "score_purifier": score_purifier,
}
