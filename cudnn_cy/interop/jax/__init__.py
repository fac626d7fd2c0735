"""Our functions within JAX's transformations. It is imported when one of them first meets a tracer."""
