"""Feature extractors: pixels in [0, 1] to a vector, with the normalisation inside."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn

from rsbench.core.choices import Kind
from rsbench.core.errors import InputError, import_extra, summary, unknown
from rsbench.models.encoder import Encoder
from rsbench.models.unet import UNet

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
NAMES = ("small-cnn", "strided-cnn", "tiny-cifar", "fast-cifar", *RESNETS, "mlp", "unet")
_LABEL_WIDTH = 16
_LEAST_BINARY_STD = 0.25
TEXT_ENCODER, TEXT_TOKENS = "hf:google/bert_uncased_L-2_H-128_A-2", 128


class Standardise(nn.Module):
    """(x − mean) / std for each channel. The two are buffers, so they travel with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], other_axes: int = 2) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, *[1] * other_axes))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, *[1] * other_axes))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Backbone(nn.Module):
    """The network called ``name``, for images of ``shape`` (C, H, W), which it sees at ``size``. It gives [B, width].

    A ``pretrained`` one keeps the normalisation that it was trained with. If it is ``frozen``, only the ``dense``
    layers after it learn, and it also takes what `frozen_part` gave in place of images. It cannot adapt, so images
    are resized with the interpolation of its own training. A frozen transformer runs at ``size`` itself.
    """

    gives_features = True

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        size: int | None = None,
        pretrained: bool = False,
        frozen: bool = False,
        dense: Sequence[int] = (),
        labels: int = 0,
    ) -> None:
        super().__init__()
        self.pretrained, self.frozen, channels = pretrained, frozen, shape[0]
        is_cubic = frozen and timm_config(name.removeprefix("timm:")).get("interpolation") == "bicubic"
        self.resize = nn.Upsample((size, size), mode="bicubic" if is_cubic else "bilinear") if size else nn.Identity()
        self.standardise: Any = Standardise([0.0] * channels, [1.0] * channels)
        self.net = _network(name, (channels, size, size) if size else shape, pretrained, frozen and bool(size))
        if isinstance(self.net, Encoder):
            self.standardise = nn.Identity()
        elif name == "mlp" and shape[:2] == (1, 1):  # a table's row, whose features each have their own scale
            self.standardise.mean, self.standardise.std = torch.zeros(shape), torch.ones(shape)
        elif pretrained:
            config = timm_config(name.removeprefix("timm:"))
            mean, std = (
                config[key] if channels == len(config[key]) else [fmean(config[key])] * channels
                for key in ("mean", "std")
            )
            self.standardise = Standardise(mean, std)
        try:
            with torch.no_grad():
                self.net_width: int = self.eval()._of_images(torch.zeros(2, *shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"The backbone {name} cannot take inputs of shape {shape} ({summary(error)}). Choose another."
            ) from error
        widths = self.net_width, *dense
        self.width = widths[-1]
        self.dense = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        if labels:  # each gets features of its own, so that any head reads them as so many samples
            self.dense.extend([nn.Linear(self.width, labels * _LABEL_WIDTH), nn.GELU(), nn.Unflatten(1, (labels, -1))])
            self.dense.append(nn.Flatten(0, 1))
            self.width = _LABEL_WIDTH
        if frozen:
            self.net.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.net.train(mode and not self.frozen)
        return self

    @property
    def learned(self) -> nn.Module:
        """The part that training changes."""
        return self.dense if self.frozen else self

    def frozen_part(self, x: Tensor) -> Tensor:
        """Features [B, F, 1, 1] that all draws and members can share; or, if nothing is frozen, ``x`` itself."""
        is_done = not self.frozen or x.shape[1:] == (self.net_width, 1, 1)
        return x if is_done else self._of_images(x)[:, :, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return self.dense(self.frozen_part(x).flatten(1) if self.frozen else self._of_images(x))

    def _of_images(self, x: Tensor) -> Tensor:
        return self.net(self.resize(self.standardise(x)))

    def fit_standardisation(self, x: Tensor) -> None:
        if self.pretrained:
            return
        shape = self.standardise.mean.shape
        std, mean = torch.std_mean(x, dim=(0, 2, 3) if shape[2] == 1 else (0, 2))
        if shape[2] > 1:  # or a category's rare value would be a huge input
            std = std.where(((x != 0) & (x != 1)).any(0).any(1), std.clamp_min(_LEAST_BINARY_STD))
        self.standardise.mean.copy_(mean.view(shape))
        self.standardise.std.copy_(std.clamp_min(1 / 255).view(shape))


def check_fits(name: str, kind: Kind) -> None:
    wanted = {"image": "one for images, such as small-cnn", "table": "mlp", "text": "hf:NAME"}
    if (kind == "text") != name.startswith("hf:") or (kind == "table" and name != "mlp"):
        raise InputError(f"The backbone {name} does not take {kind} data. Give --backbone {wanted[kind]}.")


def default_backbone(shape: tuple[int, ...], kind: Kind = "image") -> str:
    if kind != "image":
        return TEXT_ENCODER if kind == "text" else "mlp"
    channels, height, width = shape
    return "fast-cifar" if channels > 1 and min(height, width) >= 16 else "small-cnn"


_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def timm_with(name: str) -> Any:
    """The library, once it is known to have this model."""
    timm = import_extra("timm", "timm")
    if not name.startswith(_TIMM_SOURCES) and not timm.is_model(name):
        raise InputError(f"timm has no model called {name!r}. timm.list_models() gives the names.")
    return timm


def timm_config(name: str) -> dict[str, Any]:
    timm = timm_with(name)
    if name.startswith(_TIMM_SOURCES):
        return dict(vars(timm_model(name))["pretrained_cfg"])
    try:
        return timm.get_pretrained_cfg(name).to_dict()
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"timm has no pretrained weights called {name!r}. See timm.list_pretrained().") from error


def timm_model(name: str, **arguments: object) -> nn.Module:
    """``timm.create_model``, with a wrong name or a failed download as bad input."""
    timm = timm_with(name)
    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # the hub client's errors share no base class with timm's
        known = name.partition(".")[0] if name not in timm.list_pretrained() else name
        config = None if name.startswith(_TIMM_SOURCES) else timm.get_pretrained_cfg(known)
        repository = (config and config.hf_hub_id) or name.partition(":")[2] or f"timm/{name}"
        raise InputError(
            f"Cannot create timm:{name} ({summary(error)}). Check the name. If the download failed, run "
            f"'hf download {repository}' on a machine with a network and copy ~/.cache/huggingface here."
        ) from error


def _network(name: str, shape: tuple[int, ...], pretrained: bool, rebuilds: bool) -> nn.Module:
    if name == "small-cnn":
        return _small_cnn(*shape)
    if name == "strided-cnn":
        return _strided_cnn(*shape)
    if name == "tiny-cifar":
        return _tiny_cifar(shape[0])
    if name == "fast-cifar":
        return _fast_cifar(shape[0])
    if name == "unet":
        return UNet(shape[0])
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
    if name.startswith("hf:"):
        return Encoder(name.removeprefix("hf:"), pretrained, shape[-1])
    if name in RESNETS:
        return _resnet(name, *shape)
    if name.startswith("timm:"):
        return _timm_backbone(name.removeprefix("timm:"), pretrained, rebuilds, *shape)
    raise unknown("backbone", name, NAMES, "timm:NAME")


def _small_cnn(channels: int, height: int, width: int) -> nn.Module:
    """Two 5×5 convolutions and dense layers of 1024 and 512, with nothing that regularises."""
    padding = 0 if min(height, width) >= 24 else 2
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 5, padding=padding), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        height, width = ((side + 2 * padding - 4 + 1) // 2 for side in (height, width))
    while height * width > 64:  # keeps the first dense layer small for large images
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
        height, width = (height + 1) // 2, (width + 1) // 2
    dense = [nn.Linear(32 * height * width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def _strided_cnn(channels: int, height: int, width: int) -> nn.Module:
    """The layout of Wong and Kolter 2018: so few ReLUs, and no pooling, that it can be certified."""
    convolutions = nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 100), nn.ReLU())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _tiny_cifar(channels: int) -> nn.Module:
    """A strided patch layer and two residual stages: small enough for a whole study on a CPU."""
    layers: list[nn.Module] = [nn.Conv2d(channels, 32, 4, stride=2, padding=1, bias=False)]
    layers += [nn.BatchNorm2d(32), nn.SiLU()]
    for before, after in ((32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(after), nn.SiLU()]
        layers.append(Residual(nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.SiLU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _fast_cifar(channels: int) -> nn.Module:
    """A patch layer, then three stages of two convolutions that pool early, where pixels are dearest."""
    layers: list[nn.Module] = [nn.Conv2d(channels, 24, 3, padding=1), nn.GELU()]
    for before, after in ((24, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(after), nn.GELU()]
        layers += [nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _resnet(name: str, channels: int, height: int, width: int) -> nn.Module:
    from torchvision import models

    net = models.get_model(name)
    net.fc = nn.Identity()
    if max(height, width) <= 64:  # the usual CIFAR stem: ImageNet's would shrink the image fourfold at once
        net.conv1, net.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
    elif channels != 3:
        net.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return net


def _timm_backbone(name: str, pretrained: bool, rebuilds: bool, channels: int, height: int, width: int) -> nn.Module:
    """One of a fixed input size gets its images enlarged to that, unless it ``rebuilds`` its position embeddings."""
    if rebuilds and timm_config(name).get("fixed_input_size"):
        return timm_model(name, pretrained=pretrained, num_classes=0, in_chans=channels, img_size=(height, width))
    net = timm_model(name, pretrained=pretrained, num_classes=0, in_chans=channels)
    config = getattr(net, "pretrained_cfg", {})
    smallest = config["input_size"] if config.get("fixed_input_size") else config.get("min_input_size")
    if smallest and (config.get("fixed_input_size") or min(height, width) < smallest[1]):
        return nn.Sequential(nn.Upsample(tuple(smallest[1:]), mode="bilinear"), net)
    return net
