"""Planted faults. Each wraps a network, and makes its gradients useless without making it robust."""

import copy
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F


class Around(nn.Module):
    """``after(net(before(x)), x)``."""

    def __init__(self, net, before=lambda x: x, after=lambda z, x: z):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)), x)


def at_last_relu(net, change):
    """A copy of the network in which ``change`` follows the last ReLU."""
    net = copy.deepcopy(net)
    last = [part for part in net.modules() if isinstance(part, nn.ReLU)][-1]
    last.register_forward_hook(lambda *call: change(call[2]))
    return net


def at_every_relu(net, change):
    net = copy.deepcopy(net)
    for part in net.modules():
        if isinstance(part, nn.ReLU):
            part.register_forward_hook(lambda *call: change(call[2]))
    return net


def jpeg(x):
    decoded = []
    for pixels in (x.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze()).save(file, "JPEG", quality=90)
        decoded.append(np.asarray(Image.open(file)).reshape(pixels.shape))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(x).contiguous() / 255


def winners(share):
    def keep(h):
        flat = h.flatten(1)
        least = flat.topk(max(1, round(share * flat.shape[1]))).values[:, -1:]
        return (flat * (flat >= least)).view_as(h)

    return keep


def squashed(z, x):
    """Centred between the two best classes, so that the decision stays and every output is 0 or 1."""
    return torch.sigmoid(2000 * (z - z.topk(2).values.mean(1, keepdim=True)))


def ripples(z, x):
    directions = torch.randn(x[0].numel(), z.shape[1], generator=torch.Generator().manual_seed(0)).to(x)
    return z + 0.01 * torch.sin(1000 * x.flatten(1) @ directions)


class Fault(NamedTuple):
    plant: Callable[[nn.Module], nn.Module]
    cause: str
    keeps_decisions: bool = False


SATURATION, STEP, ROUGH = "saturated outputs", "a non-differentiable step", "a rough loss surface"
FAULTS = {
    "scaled logits": Fault(lambda net: Around(net, after=lambda z, x: 1000 * z), SATURATION, True),
    "softmax for logits": Fault(
        lambda net: Around(net, after=lambda z, x: z.softmax(1)), "probabilities taken for logits", True
    ),
    "cold softmax": Fault(lambda net: Around(net, after=lambda z, x: (1000 * z).softmax(1)), SATURATION, True),
    "saturated sigmoid": Fault(lambda net: Around(net, after=squashed), SATURATION, True),
    "labels only": Fault(lambda net: Around(net, after=lambda z, x: F.one_hot(z.argmax(1), 10).float()), STEP, True),
    "rounded inputs": Fault(lambda net: Around(net, lambda x: (x * 32).round() / 32), STEP),
    "8-bit inputs": Fault(lambda net: Around(net, lambda x: (x * 255 + 0.5).to(torch.uint8) / 255), STEP),
    "JPEG": Fault(lambda net: Around(net, jpeg), STEP),
    "rounded activations": Fault(lambda net: at_every_relu(net, lambda h: (h * 64).round() / 64), STEP),
    "k-winners-take-all": Fault(lambda net: at_every_relu(net, winners(0.1)), ROUGH),
    "input noise": Fault(lambda net: Around(net, lambda x: x + 0.1 * torch.randn_like(x)), "randomness"),
    "dropout left on": Fault(lambda net: at_last_relu(net, lambda h: F.dropout(h, 0.5)), "randomness"),
    "high-frequency term": Fault(lambda net: Around(net, after=ripples), ROUGH),
}
