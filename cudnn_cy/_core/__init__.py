"""Finds and loads cuDNN and the CUDA driver; array views, device memory and streams."""
