"""What stands for an array while a function is traced or a graph is built."""

from cudnn_cy._api.operators import Operators
from cudnn_cy._tracing import Traced, set_tensor_class


class Tensor(Traced, Operators):
    """An array of a graph: it has a shape and a dtype, but no elements yet. Operations on it extend the graph."""

    __module__ = "cudnn_cy"
    __slots__ = ()
    __array_ufunc__ = None  # NumPy's and CuPy's own functions have no elements to work on

    def __format__(self, spec: str) -> str:
        if spec:
            self._no_elements("as a formatted number")
        return str(self)


set_tensor_class(Tensor)
