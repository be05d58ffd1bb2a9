"""``cnn``: softmax and cross-entropy."""

from rsbench.models.competitor import HeadOnBackbone


class CNN(HeadOnBackbone):
    name = "cnn"
    summary = "Softmax and cross-entropy"
    is_softmax = True
