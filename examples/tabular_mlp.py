"""A network on a table, with ε in standard deviations. The attacker cannot change a wine's alcohol content."""

import torch
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from torch import nn

import rsbench

table, labels = load_wine(return_X_y=True, as_frame=True)
train, test, y_train, y_test = train_test_split(table, labels, test_size=0.4, random_state=0)
train, test = ((part - train.mean()) / train.std() for part in (train, test))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(100):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(torch.tensor(train.to_numpy()).float()), torch.tensor([*y_train])).backward()
    optimiser.step()

results = rsbench.evaluate(model, test, y_test, eps=[0, 0.25, 0.5], bounds=(-6, 6), fixed="alcohol", attack="adaptive")
print(results)
print("The largest change of each column:", (results.adversarial() - torch.tensor(test.to_numpy())).abs().amax(0))
