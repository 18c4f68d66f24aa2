"""NCCL: its bindings, and the pass that hands messages to it. `distributed.gpu` decides when each is launched."""
