"""What a call owes PyTorch, when it has PyTorch's tensors."""

import sys

from cudnn_cy._core import stand_ins

cdef object torch = None, is_tracing, increment_version, is_transforming, is_autocasting
cdef dict forward_mode, dispatch_modes  # the globals of two modules, which say whether those are in use


cdef int connect() except -1:
    global torch, is_tracing, increment_version, is_transforming, is_autocasting, forward_mode, dispatch_modes
    module = sys.modules["torch"]
    is_tracing, increment_version = module._C._is_tracing, module._C._increment_version
    is_transforming, is_autocasting = module._C._are_functorch_transforms_active, module._C._is_any_autocast_enabled
    forward_mode, dispatch_modes = vars(module.autograd.forward_ad), vars(module.utils._python_dispatch)
    torch = module
    return 0


cdef int add_autocast(Invocation call) except -1:
    if torch is None:
        connect()
    if is_autocasting() and torch.is_autocast_enabled("cuda"):
        call.add_object(torch.get_autocast_dtype("cuda"))
    return 0


cdef bint has_tangent(Invocation call) except -1:
    cdef Py_ssize_t index
    for index in range(call.slot_count):
        array = <object>call.slots[index].array
        if isinstance(array, torch.Tensor) and forward_mode["unpack_dual"](array).tangent is not None:
            return True
    return False


cdef bint is_transformed(Invocation call, object name) except -1:
    if torch is None:
        connect()
    if is_tracing():
        refuse(name, "torch.jit.trace")
    if forward_mode["_current_level"] >= 0 and has_tangent(call):
        refuse(name, "forward-mode differentiation")
    if call.needs_grad or is_transforming():
        return True
    return dispatch_modes.get("_is_in_torch_dispatch_mode", True) and stand_ins.has_proxies(torch)


cdef int refuse(object name, str transformation) except -1:
    raise ValueError(
        f"{name}: PyTorch's {transformation} cannot see this call, and would take its result for a constant. Make the "
        "call outside it, or use PyTorch's own function there."
    )


cdef int advance_versions(Invocation call, tuple written) except -1:
    cdef Py_ssize_t index
    increment_version([<object>call.slots[index].array for index in written])
    return 0


cdef object new_key(int device):
    return torch.empty((), dtype=torch.int64, device=device).random_()


cdef object untraced(object function):
    dynamo = sys.modules.get("torch._dynamo")
    is_watching = dynamo is not None and sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback()
    return dynamo.disable(function) if is_watching else function
