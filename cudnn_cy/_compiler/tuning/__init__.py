"""`autotune=True`: measures the choices that the cost model makes by default."""
