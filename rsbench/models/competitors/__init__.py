"""The models that rsbench trains and compares."""
