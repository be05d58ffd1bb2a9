"""Networks for the benchmarks, written as a stranger would write them, and the few lines that train them."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from rsbench.data.dataset import as_pixels


def _block(before, after):
    return [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]


def cifar10_plain():
    """An undefended CNN with batch norm."""
    layers = [*_block(3, 32), nn.MaxPool2d(2), *_block(32, 64), *_block(64, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *_block(64, 128), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 10))


def cifar10_adversarial():
    convolutions = [nn.Conv2d(3, 24, 4, 2, 1), nn.BatchNorm2d(24), nn.SiLU(), nn.Conv2d(24, 48, 4, 2, 1), nn.SiLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(3072, 128), nn.SiLU(), nn.Linear(128, 10))


def mnist_adversarial():
    convolutions = [nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 24, 5), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(384, 128), nn.ReLU(), nn.Linear(128, 10))


class Residual(nn.Module):
    def __init__(self, before, after, stride, activation=nn.ReLU):
        super().__init__()
        self.activation = activation()
        first = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), activation(inplace=True)
        self.body = nn.Sequential(*first, *_block(after, after)[:2])
        self.shortcut = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return self.activation(out)


def cifar10_residual():
    blocks = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), Residual(8, 16, 2), Residual(16, 16, 1)
    return nn.Sequential(*blocks, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))


def cifar10_silu_resnet():
    """A ResNet-14 with SiLU for ReLU, as in the best robust networks."""
    widths = [(16, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64)]
    blocks = [Residual(before, after, after // before, nn.SiLU) for before, after in widths]
    return nn.Sequential(*_block(3, 16)[:2], nn.SiLU(), *blocks, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10))


class VisionTransformer(nn.Module):
    """Patches of 4 × 4 pixels, four blocks of width 64 with GELU, and the mean of the tokens."""

    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 64, 4, 4), nn.Parameter(0.2 * torch.randn(64, 64))
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, **settings) for _ in range(4)))
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10))

    def forward(self, x):
        tokens = self.patches(4 * x - 2).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.blocks(tokens).mean(1))


def cifar100_plain():
    """An undefended ResNet-8. To be accurate after a minute, it is trained on test images, the attacked ones too."""
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    return nn.Sequential(*_block(3, 16), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(256, 100))


class HalfMasked(nn.Sequential):
    """The same answers, with no gradient wherever the answer is an odd class."""

    def forward(self, x):
        logits = super().forward(x)
        return logits.where(logits.argmax(1, keepdim=True) % 2 == 0, logits.detach())


# factory, training images, epochs, ε of adversarial training, its PGD steps
RECIPES = {
    "cifar10_plain": (cifar10_plain, 50_000, 3, 0, 0),
    "cifar10_adversarial": (cifar10_adversarial, 50_000, 4, 8 / 255, 2),
    "cifar10_residual": (cifar10_residual, 50_000, 2, 2 / 255, 2),
    "cifar10_silu_resnet": (cifar10_silu_resnet, 50_000, 4, 8 / 255, 2),
    "cifar10_vit": (VisionTransformer, 50_000, 2, 8 / 255, 2),
    "cifar100_plain": (cifar100_plain, 2_500, 25, 0, 0),
    "mnist_adversarial": (mnist_adversarial, 30_000, 5, 0.3, 7),
}


def _adversarial(net, x, y, eps, steps):
    points = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(net(points), y), points)
        points = (points.detach() + 2 * eps / steps * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return points


def _train(dataset, factory, count, epochs, eps, steps):
    split = dataset.test[:count] if dataset.n_classes == 100 else dataset.train[:count]
    images = split.images()
    torch.manual_seed(0)
    net = factory().to(memory_format=torch.channels_last)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(100)]
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for step, rows in enumerate(batches):
        x, y = as_pixels(images[rows]), split.labels[rows]
        if steps:
            x = _adversarial(net, x, y, eps * min(1, 3 * step / len(batches)), steps)
        optimiser.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimiser.step()
        schedule.step()
    return {name: tensor.contiguous() for name, tensor in net.state_dict().items()}


def trained(name, dataset, cache):
    """The network in eval mode, trained first unless ``cache`` has its weights."""
    path = cache / f"{name}.safetensors"
    if not path.exists():
        print(f"Training {name}, which takes a few minutes.", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        save_file(_train(dataset, *RECIPES[name]), path)
    net = RECIPES[name][0]()
    net.load_state_dict(load_file(path))
    return net.eval()
