"""From a trained network's features to the sets of classes that it tends to mix up."""
