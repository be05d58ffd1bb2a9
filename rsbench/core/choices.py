"""The values that settings may take. They stand here so that ``--help`` need not import torch."""

from typing import Literal

Kind = Literal["image", "table", "text", "array"]
Effort = Literal["quick", "standard", "thorough"]
Augmentation = Literal["none", "shift", "shift+flip"]
OptimiserName = Literal["adam", "sgd", "muon"]
NoiseKind = Literal["uniform", "asymmetric"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
MAX_SIDE = 4096
Background = Literal["white", "black", "ignore"]
TaskName = Literal["classification", "segmentation", "multilabel"]
