"""The part of a call that depends on whose arrays it has: its stream, their ordering, and the arrays of its results."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uintptr_t

from cudnn_cy._core cimport driver
from cudnn_cy._core.array cimport ArrayBase, new_array, whole
from cudnn_cy._core.dlpack cimport DLExchangeApi, DLTensor
from cudnn_cy._core.driver cimport check, cu
from cudnn_cy._core.memory cimport keep_for_capture
from cudnn_cy._core.inspection cimport (
    LIBRARY_CUPY,
    LIBRARY_JAX,
    LIBRARY_NUMPY,
    LIBRARY_OTHER,
    LIBRARY_TORCH,
    element_count,
    exchange_api,
    item_size,
    last_stream,
    read_view,
    read_view_on,
    stream_of,
)
from cudnn_cy._tracing.signature cimport Slot

import sys
import threading
from collections import deque
from functools import partial

import numpy as np

from cudnn_cy._core import array as arrays
from cudnn_cy._core import dtypes, foreign_pools, host
from cudnn_cy._core.memory import release_cache

# (event, what must live until it has happened), oldest first. DLPack cannot tell a producer to wait for its consumer.
cdef object in_flight = deque()
cdef bint is_reaping = False


cdef inline void replace(PyObject** field, object value) noexcept:
    cdef PyObject* old = field[0]
    Py_INCREF(value)
    field[0] = <PyObject*>value
    Py_XDECREF(old)


cdef void survey(Invocation call, Placement* place) noexcept:
    cdef Py_ssize_t index
    cdef const View* view
    place.input_count = call.slot_count
    place.leader = place.device = -1
    place.library = LIBRARY_NUMPY if call.slot_count else LIBRARY_OTHER
    place.uniform, place.staged = True, False
    for index in range(call.slot_count):
        view = &call.slots[index].view
        if view.device < 0:
            place.staged = True
        elif place.leader < 0:
            place.leader, place.device, place.library = index, view.device, view.library
        elif view.library != place.library:
            place.uniform = False
    if place.staged or (place.library != LIBRARY_TORCH and place.library != LIBRARY_CUPY):
        place.uniform = False


cdef int choose_stream(Invocation call, Placement* place, Settings settings) except -1:
    place.home = NULL
    if place.leader >= 0:
        place.home = stream_of(<object>call.slots[place.leader].array, &call.slots[place.leader].view)
    place.stream = place.home if settings.stream is None else settings.handle
    return 0


cdef object stream_owner(Invocation call, const Placement* place, Settings settings):
    """The object whose death would destroy the call's stream."""
    if settings.stream is not None or place.stream == NULL:
        return settings.stream
    leader = <object>call.slots[place.leader].array
    if isinstance(leader, ArrayBase):
        return whole(<ArrayBase>leader).stream_owner
    if place.library == LIBRARY_CUPY:
        return sys.modules["cupy"].cuda.get_current_stream(place.device)
    return None if place.library == LIBRARY_TORCH else getattr(leader, "stream", leader)


cdef int stage(Invocation call, const Placement* place) except -1:
    """Copies the host arrays to the GPU."""
    cdef Py_ssize_t index
    cdef Slot* slot
    cdef ArrayBase copy
    for index in range(place.input_count):
        slot = &call.slots[index]
        if slot.view.device < 0:
            copy = arrays.from_host(*host.to_storage(<object>slot.array), place.device, <uintptr_t>place.stream)
            replace(&slot.owner, copy)
            slot.view = copy.view
            slot.view.library = LIBRARY_NUMPY
    return 0


@cython.final
cdef class Output:
    """How to allocate one result, for callers of one library."""

    def __init__(self, Library library, int device, tuple shape, tuple strides, str dtype):
        self.layout.device = device
        self.layout.dtype = dtypes.code(dtype)
        self.layout.rank = len(shape)
        for axis in range(len(shape)):
            self.layout.shape[axis], self.layout.strides[axis] = shape[axis], strides[axis]
        self.library = library
        if library == LIBRARY_TORCH:
            torch = sys.modules["torch"]
            self.arguments = shape, strides, getattr(torch, dtype)
            self.fallback = partial(torch_empty, torch, torch.device("cuda", device))
            # What PyTorch's own compiled code allocates with: no argument parser and no dispatcher.
            guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
            self.make = getattr(guards, "_empty_strided_cuda", self.fallback)
        elif library == LIBRARY_CUPY and host.storage_dtype(dtype).name != dtype and not cupy_has(dtype):
            self.library = LIBRARY_OTHER
        elif library == LIBRARY_CUPY:
            cupy = sys.modules["cupy"]
            self.nbytes = element_count(&self.layout) * item_size(&self.layout)
            self.make, self.fallback = cupy.ndarray, cupy.cuda.alloc
            self.arguments = shape, np.dtype(dtype), tuple([stride * item_size(&self.layout) for stride in strides])


def torch_empty(torch, device, shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


cdef bint cupy_has(str dtype) except -1:
    try:
        sys.modules["cupy"].empty(0, np.dtype(dtype))
    except (TypeError, ValueError):
        return False
    return True


cdef int add_output(Invocation call, const Placement* place, Output output, Settings settings) except -1:
    try:
        return allocate_output(call, place, output, settings)
    except (MemoryError, RuntimeError) as error:
        if output.library != LIBRARY_TORCH and output.library != LIBRARY_CUPY or not foreign_pools.is_exhaustion(error):
            raise
    if not driver.capturing(place.stream):  # no library can take back what another has cached
        release_cache()
        foreign_pools.release_those_of_others()
    try:
        return allocate_output(call, place, output, settings)
    except RuntimeError as error:
        raise foreign_pools.as_memory_error(error) from None


cdef inline int allocate_output(Invocation call, const Placement* place, Output output, Settings settings) except -1:
    cdef const DLExchangeApi* api
    cdef DLTensor tensor
    cdef View view
    cdef void* data
    if output.library == LIBRARY_TORCH:
        array = output.make(*<tuple>output.arguments)
        api = exchange_api(array)
        if api != NULL and api.view_object != NULL:
            api.view_object(<void*>array, &tensor)
            data, view.device = <char*>tensor.data + tensor.byte_offset, tensor.device_id
        else:
            data, view.device = <void*><uintptr_t>array.data_ptr(), array.get_device()
        if view.device != place.device:
            array = output.fallback(*<tuple>output.arguments)
            read_view(array, &view)
            data = view.data
    elif output.library == LIBRARY_CUPY:
        shape, dtype, strides = <tuple>output.arguments
        if output.nbytes:
            memory = output.fallback(output.nbytes)
            array, data = output.make(shape, dtype, memory, strides), <void*><uintptr_t>memory.ptr
        else:
            array, data = output.make(shape, dtype), NULL
    else:
        array = new_array(&output.layout, place.stream, stream_owner(call, place, settings))
        data = (<ArrayBase>array).view.data
    cdef Slot* slot = call.add_slot(array)
    slot.view.data = data
    slot.view.library = output.library
    return 0


cdef int join(void* stream, void* other) except -1:
    # Work inside a capture and work outside it cannot wait for each other.
    if stream != other and driver.capturing(stream) == driver.capturing(other):
        driver.wait_for(stream, other)
    return 0


cdef inline bint is_exported(const Slot* slot) noexcept:
    """Whether the array came as a DLPack capsule from a producer that has no current stream."""
    return slot.owner != slot.array and (slot.view.library == LIBRARY_JAX or slot.view.library == LIBRARY_OTHER)


cdef int order_before(Invocation call, const Placement* place) except -1:
    """Makes the call's stream wait for the work that its arrays' own libraries have queued."""
    cdef Py_ssize_t index
    cdef Slot* slot
    cdef View view
    cdef void* joined = place.stream
    if place.uniform:
        return join(place.stream, place.home)
    for index in range(call.slot_count):
        slot = &call.slots[index]
        array = <object>slot.array
        slot.stream = place.stream
        if isinstance(array, ArrayBase):
            (<ArrayBase>array).ready_on(place.stream)
            if (<ArrayBase>array).memory is None:
                slot.stream = last_stream(<ArrayBase>array)
        elif index >= place.input_count:
            slot.stream = place.home
        elif is_exported(slot):
            if place.stream != call.read_stream and not driver.capturing(place.stream):
                replace(&slot.owner, read_view_on(array, &view, place.stream))
        elif slot.view.library != LIBRARY_NUMPY:
            slot.stream = stream_of(array, &slot.view)
            if slot.stream != joined:
                join(place.stream, slot.stream)
                joined = slot.stream
    return 0


cdef int order_after(Invocation call, const Placement* place, tuple written, Settings settings) except -1:
    """Keeps those libraries from reading a result, or reusing an array's memory, before the call has run."""
    cdef Py_ssize_t index
    cdef Slot* slot
    cdef void* joined = place.stream
    cdef list exported = None
    if place.uniform and place.stream == place.home:
        return 0
    for index in range(call.slot_count):
        slot = &call.slots[index]
        array = <object>slot.array
        if place.uniform:
            slot.stream = place.home
        if isinstance(array, ArrayBase):
            if (index >= place.input_count or index in written) and last_stream(<ArrayBase>array) != place.stream:
                (<ArrayBase>array).queued_on(place.stream, True, stream_owner(call, place, settings))
            else:
                (<ArrayBase>array).queued_on(place.stream, False, None)
        elif index < place.input_count and is_exported(slot):
            exported = exported or []
            exported.append(<object>slot.owner)
        if slot.stream != place.stream:
            if keep_for_capture(place.stream, array) == 0 and slot.stream != joined:
                join(slot.stream, place.stream)
                joined = slot.stream
    if exported is not None:
        hold_until_done(exported, place.stream)
    return 0


cdef int hold_until_done(list values, void* stream) except -1:
    cdef void* event
    if not keep_for_capture(stream, values):
        check(cu.EventCreate(&event, driver.EVENT_DISABLE_TIMING))
        cu.EventRecord(event, stream)
        in_flight.append((<uintptr_t>event, values))
    return 0


cdef inline bint has_happened(void* event) noexcept:
    return cu.EventQuery(event) != driver.ERROR_NOT_READY


cdef int release_finished() except -1:
    """What is still in flight is left to a thread: JAX refuses to donate an array that we hold."""
    global is_reaping
    if not in_flight or is_reaping:
        return 0
    cdef int mode = driver.relax_capture_mode()
    try:
        while in_flight and not is_reaping and has_happened(<void*><uintptr_t>in_flight[0][0]):
            cu.EventDestroy(<void*><uintptr_t>in_flight.popleft()[0])
    finally:
        driver.restore_capture_mode(mode)
    if in_flight and not is_reaping:
        is_reaping = True
        threading.Thread(target=reap, args=(driver.current_device(),), name="cudnn-cy arrays in flight").start()
    return 0


def reap(int device):
    global is_reaping
    cdef void* event
    try:
        driver.activate(device)
        driver.relax_capture_mode()
        while in_flight:
            event = <void*><uintptr_t>in_flight[0][0]
            with nogil:
                cu.EventSynchronize(event)
            in_flight.popleft()
            cu.EventDestroy(event)
    finally:
        is_reaping = False


cdef int deliver(Invocation call, const Placement* place, tuple outputs, tuple written) except -1:
    """Copies stores back to host arrays, and turns the results for NumPy and JAX into their arrays."""
    cdef Py_ssize_t index
    cdef Slot* slot
    for index in written:
        slot = &call.slots[index]
        if slot.view.library == LIBRARY_NUMPY:
            np.copyto(<object>slot.array, (<object>slot.owner).numpy())
    for index in range(len(outputs)):
        slot = &call.slots[place.input_count + index]
        if slot.view.library == LIBRARY_NUMPY:
            replace(&slot.array, (<object>slot.array).numpy())
        elif slot.view.library == LIBRARY_JAX:
            arrays.promise_consumers_wait(<object>slot.array)
            replace(&slot.array, sys.modules["jax"].numpy.from_dlpack(<object>slot.array))
    return 0
