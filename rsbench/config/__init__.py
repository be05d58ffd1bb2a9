"""Settings: their sections, their sources, and grids of them."""
