"""All of cuDNN 9 for Python and Cython."""
