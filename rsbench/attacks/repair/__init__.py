"""Unsaturated scores and usable gradients from a model whose code may not be changed."""
