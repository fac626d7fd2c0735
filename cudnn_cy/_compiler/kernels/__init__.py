"""Generated kernels: a loop IR, how a graph becomes one, its schedules, and the renderer to CUDA source."""
