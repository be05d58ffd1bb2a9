"""Attacks on models that classify each element of a sample: each pixel, or each label."""
