"""Attacks from torchattacks, ART and users. They only propose, under the same judge and counter as our own."""
