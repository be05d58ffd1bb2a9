"""From settings or tensors to the models and the data of a run."""
