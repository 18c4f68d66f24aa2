"""Schedules the loop IR for NVIDIA GPUs, and emits it as PTX. Nothing here needs a GPU or a CUDA package."""
