"""The run folder, its store, and the keys under which work is filed."""
