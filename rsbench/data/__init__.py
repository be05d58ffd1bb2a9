"""One loader for each source of data; all give the same `Dataset`."""
