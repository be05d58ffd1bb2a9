"""A small network for the other examples, trained in a second on all of scikit-learn's digits but the first 200."""

import torch
from sklearn.datasets import load_digits
from torch import nn

_DIGITS = load_digits()
_X, _Y = torch.tensor(_DIGITS.images[:, None] / 16).float(), torch.tensor(_DIGITS.target)
X_TEST, Y_TEST, X_VAL, Y_VAL = _X[:100], _Y[:100], _X[100:200], _Y[100:200]


def trained(mean=0.0, std=1.0, rejects_noise=False):
    """With ``rejects_noise`` it has an eleventh output, which it learns to give for very noisy digits."""
    torch.manual_seed(0)
    x, y = _X[200:], _Y[200:]
    if rejects_noise:
        x, y = torch.cat([x, (x + 0.3 * torch.randn_like(x)).clamp(0, 1)]), torch.cat([y, torch.full_like(y, 10)])
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10 + rejects_noise))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model((x - mean) / std), y).backward()
        optimiser.step()
    return model
