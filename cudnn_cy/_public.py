"""The names that the package exports."""

from importlib import import_module

from cudnn_cy._api.array import DeviceArray, asarray, empty
from cudnn_cy._api.fuse import fuse
from cudnn_cy._api.grad import grad, value_and_grad
from cudnn_cy._api.graph import Graph
from cudnn_cy._api.plan import Plan
from cudnn_cy._api.spec import Spec
from cudnn_cy._api.tensor import Tensor
from cudnn_cy._compiler.report import Step
from cudnn_cy._compiler.target import describe_gpu
from cudnn_cy._core.errors import DriverError, LibraryError, NoDeviceError, VerificationError
from cudnn_cy._core.pickling import rebuild, rebuilds
from cudnn_cy._ops import exports as _operations
from cudnn_cy._ops.exports import *  # noqa: F403
from cudnn_cy._ops.ordering import Sorted
from cudnn_cy._runtime.generator import manual_seed
from cudnn_cy._tracing.constants import constant
from cudnn_cy._tracing.options import options
from cudnn_cy._tracing.vjp import vjp
from cudnn_cy.bindings import errors as _errors
from cudnn_cy.bindings.errors import *  # noqa: F403
from cudnn_cy.layers import Pipeline

__all__ = ["DeviceArray", "DriverError", "LibraryError", "NoDeviceError", "asarray", "empty"]
__all__ += ["Sorted", "Step", "Tensor", "VerificationError", "describe_gpu", "grad", "value_and_grad"]
__all__ += ["Graph", "Pipeline", "Plan", "Spec", "constant", "fuse", "manual_seed", "options", "rebuild", "vjp"]
__all__ += vars(_operations)["__all__"]
__all__ += _errors.__all__

for _function in (asarray, constant, describe_gpu, empty, fuse, grad, manual_seed, options, value_and_grad, vjp):
    _function.__module__ = "cudnn_cy"  # as pickle is to name them
Sorted.__module__ = "cudnn_cy"

# Its module is imported only when such a pickle is loaded.
rebuilds("converted layer")(lambda description: import_module("cudnn_cy.interop.torch._converted").rebuilt(description))
