"""A DataLoader whose images are already standardised, as a torchvision pipeline leaves them. ε is still in pixels."""

from digits_net import X_TEST, Y_TEST, trained
from torch.utils.data import DataLoader, TensorDataset

import rsbench

MEAN, STD = 0.3, 0.38
loader = DataLoader(TensorDataset((X_TEST - MEAN) / STD, Y_TEST), batch_size=32)

results = rsbench.evaluate(
    trained(MEAN, STD), loader, eps="0,8/255,24/255", mean=MEAN, std=STD, standardised=True, attack="adaptive"
)
print(results)
print(results.to_latex())
