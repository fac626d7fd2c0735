"""Needs no CUDA toolkit, no cuDNN header and no linker flag: the cimported functions find cuDNN at run time."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import setup

import cudnn_cy

# Cython searches sys.path for .pxd files, which is not where an editable install always keeps them.
setup(ext_modules=cythonize("nogil_convolution.pyx", include_path=[str(Path(cudnn_cy.__file__).parents[1])]))
