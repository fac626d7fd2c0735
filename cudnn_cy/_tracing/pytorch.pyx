"""What a call owes PyTorch, when it has PyTorch's tensors."""

from cudnn_cy._core.inspection cimport LIBRARY_TORCH

import sys

cdef object torch = None, is_tracing, increment_version
cdef dict forward_mode, dispatch_modes  # the globals of two modules, which say whether those are in use


cdef int connect() except -1:
    global torch, is_tracing, increment_version, forward_mode, dispatch_modes
    module = sys.modules["torch"]
    is_tracing, increment_version = module._C._is_tracing, module._C._increment_version
    forward_mode, dispatch_modes = vars(module.autograd.forward_ad), vars(module.utils._python_dispatch)
    torch = module
    return 0


cdef str transformation(Invocation call):
    cdef Py_ssize_t index
    if is_tracing():
        return "torch.jit.trace"
    if dispatch_modes.get("_is_in_torch_dispatch_mode", True):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
            return "make_fx"
    if forward_mode["_current_level"] >= 0:
        for index in range(call.slot_count):
            if call.slots[index].view.library == LIBRARY_TORCH:
                if forward_mode["unpack_dual"](<object>call.slots[index].array).tangent is not None:
                    return "forward-mode differentiation"
    return None


cdef int refuse_transformations(Invocation call, object name) except -1:
    if torch is None:
        connect()
    found = transformation(call)
    if found is not None:
        raise ValueError(
            f"{name}: PyTorch's {found} cannot see this call, and would take its result for a constant. Make the call "
            "outside it, or use PyTorch's own function there."
        )
    return 0


cdef int advance_versions(Invocation call, tuple written) except -1:
    cdef Py_ssize_t index
    increment_version([<object>call.slots[index].array for index in written])
    return 0


cdef object new_key(int device):
    return torch.empty((), dtype=torch.int64, device=device).random_()
