"""Tables, figures and sentences, all derived from stored per-sample results."""
