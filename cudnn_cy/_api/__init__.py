"""What users hold: graphs, plans, traced tensors and device arrays."""
