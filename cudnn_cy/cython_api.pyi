"""For Cython extensions to cimport; it has nothing for Python. See cython_api.pxd."""
