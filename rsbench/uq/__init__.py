"""Uncertainty quantification: scores, the attacks on them, and metrics."""
