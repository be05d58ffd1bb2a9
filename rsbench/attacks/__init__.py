"""Attacks propose points, and one judge decides. This package knows only `rsbench.core`."""
