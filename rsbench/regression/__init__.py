"""Regression with uncertainty: the heads, the four competitors, their training and the attacks on them."""
