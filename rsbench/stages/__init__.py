"""The stages, each of which is also a command. `rsbench.pipeline.registry` lists them."""
