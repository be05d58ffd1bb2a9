"""Attacks propose and one judge decides. Tensors in, tensors out: this package knows only `rsbench.core`."""
