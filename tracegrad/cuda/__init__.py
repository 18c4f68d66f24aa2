"""The CUDA driver and cuBLAS: devices, streams, memory and launches."""
