"""A user's own model, from its name on the command line to a `Classifier`."""
