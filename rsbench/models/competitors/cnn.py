"""``cnn``: softmax and cross-entropy."""

from rsbench.models.competitor import HeadOnBackbone


class CNN(HeadOnBackbone):
    name = "cnn"
    classifies_elements = True
    summary = "Softmax and cross-entropy"
    is_softmax = True
