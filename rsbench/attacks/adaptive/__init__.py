"""The attack ``adaptive``."""
