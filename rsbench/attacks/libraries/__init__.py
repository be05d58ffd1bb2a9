"""Attacks from torchattacks and ART. They only propose, under the same judge and tally as our own."""
