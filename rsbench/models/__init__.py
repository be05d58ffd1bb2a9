"""Backbones, one competitor a file, and the loading of a user's own model."""
