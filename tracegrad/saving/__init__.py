"""Files of arrays: the container that checkpoints and exported functions share, and `save` and `load`."""
