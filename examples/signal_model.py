"""A 1-D network on signals [n, channels, time]: the rows of each digit, read as 8 channels. ε is in grey levels."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import rsbench

digits = load_digits()
x, y = torch.tensor(digits.images).float(), torch.tensor(digits.target)  # from 0 to 16

torch.manual_seed(0)
model = nn.Sequential(nn.BatchNorm1d(8), nn.Conv1d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 10))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(60):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(x[100:]), y[100:]).backward()
    optimiser.step()

results = rsbench.evaluate(model, x[:100], y[:100], eps=[0, 4, 8], bounds=(0, 16), norm="L2", attack="adaptive")
print(results)
