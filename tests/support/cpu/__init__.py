"""The one executor of plans without a GPU. It runs generated kernels from their source, and library calls in NumPy."""
