# cython: cdivision=True
"""Reads where any library's array is and how it is laid out, by the cheapest route that its type offers."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport intptr_t, uint64_t, uintptr_t

from cudnn_cy._core cimport driver
from cudnn_cy._core.dlpack cimport (
    DEVICE_CPU,
    DEVICE_CUDA,
    DEVICE_CUDA_HOST,
    DEVICE_CUDA_MANAGED,
    FLAG_IS_COPIED,
    FLAG_READ_ONLY,
    DLManagedTensor,
    DLManagedTensorVersioned,
    DLTensor,
)

import sys

import numpy as np

from cudnn_cy._core import dtypes

cdef enum Method:
    OWN
    EXCHANGE
    CUPY
    NUMPY
    DLPACK
    CUDA_INTERFACE
    BY_INSTANCE  # the type offers nothing, but its instances may

cdef enum:
    MAX_ROUTES = 256
    POINTER_DEVICE_ORDINAL = 9
    NUMPY_NOT_SWAPPED = 0x200
    NUMPY_WRITEABLE = 0x400

# What NumPy's __array_struct__ points to.
cdef struct NumpyInterface:
    int two
    int rank
    char kind
    int item_size
    int flags
    intptr_t* shape
    intptr_t* strides
    void* data


# A std::vector of sizes.
cdef struct Vector:
    intptr_t* begin
    intptr_t* end
    intptr_t* limit

# How CuPy's arrays hold their layout.
cdef struct CupyLayout:
    intptr_t size
    Vector shape
    Vector strides


cdef class Viewable:
    pass


@cython.final
cdef class Route:
    """How to read the arrays of one type."""

    cdef object kind
    cdef Method method
    cdef Library library
    cdef const DLExchangeApi* api
    cdef object is_negated      # PyTorch's Tensor.is_neg
    cdef object current_stream  # CuPy's get_current_stream
    cdef Py_ssize_t layout_at   # of the CupyLayout in an instance; 0 until it is looked for, -1 if there is none
    cdef bint unversioned       # __dlpack__ is too old for max_version


cdef dict routes = {}
cdef dict numpy_codes = {}
cdef Route last_route = Route()


cdef inline Route route_of(object array):
    global last_route
    if type(array) is not last_route.kind:
        route = routes.get(type(array))
        last_route = new_route(type(array)) if route is None else <Route>route
    return last_route


cdef bint derives_from(object kind, str module, str name) except -1:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


cdef Route new_route(object kind):
    cdef Route route = Route()
    route.kind = kind
    if derives_from(kind, "torch", "Tensor"):
        route.library = LIBRARY_TORCH
        route.is_negated = sys.modules["torch"].Tensor.is_neg
    elif str(kind.__module__).partition(".")[0] in ("jax", "jaxlib"):
        route.library = LIBRARY_JAX
    route.api = find_exchange_api(kind)

    if issubclass(kind, Viewable):
        route.method = OWN
    elif issubclass(kind, np.ndarray):
        if derives_from(kind, "numpy.ma", "MaskedArray"):
            raise TypeError("A masked array cannot be used, since its mask would be ignored. Pass array.filled(value).")
        route.method, route.library = NUMPY, LIBRARY_NUMPY
    elif derives_from(kind, "cupy", "ndarray"):
        route.method, route.library = CUPY, LIBRARY_CUPY
        route.current_stream = sys.modules["cupy"].cuda.get_current_stream
    elif route.api != NULL and route.api.view_object != NULL:
        route.method = EXCHANGE
    elif hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic):
        route.method = DLPACK
    elif hasattr(kind, "__cuda_array_interface__"):
        route.method = CUDA_INTERFACE
    else:
        route.method = BY_INSTANCE
    if len(routes) >= MAX_ROUTES:
        routes.clear()
    routes[kind] = route
    return route


cdef const DLExchangeApi* find_exchange_api(object kind) except? NULL:
    cdef const DLExchangeApi* api = NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        api = <const DLExchangeApi*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
    while api != NULL and api.major != 1:
        api = api.previous
    return api


cdef const DLExchangeApi* exchange_api(object array) except? NULL:
    return route_of(array).api


cpdef bint is_array(object value) except -1:
    """Whether `value` is an array of some library. NumPy's scalars are not."""
    if route_of(value).method != BY_INSTANCE:
        return True
    if isinstance(value, (type, np.generic)):
        return False
    return hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack__")


cdef object read_view(object array, View* view):
    return read_view_on(array, view, NULL)


cdef object read_view_on(object array, View* view, void* stream):
    cdef Route route = route_of(array)
    view.library = route.library
    view.read_only = route.library == LIBRARY_JAX
    if route.method == EXCHANGE:
        return read_exchange(route, array, view)
    if route.method == OWN:
        view[0] = (<Viewable>array).view
        return array
    if route.method == CUPY:
        return read_cupy(route, array, view)
    if route.method == NUMPY:
        return read_numpy(array, view)
    if route.method == DLPACK:
        return read_dlpack(route, array, view, stream)
    if route.method == BY_INSTANCE and not is_array(array):
        raise TypeError(
            f"Expected an array (NumPy, DLPack or __cuda_array_interface__), not {type(array).__name__}."
        )
    if route.method == CUDA_INTERFACE or hasattr(array, "__cuda_array_interface__"):
        return read_cuda_interface(array, view)
    return read_dlpack(route, array, view, stream)


cdef void* stream_of(object array, const View* view) except? NULL:
    cdef Route route = route_of(array)
    cdef void* stream = NULL
    if view.device < 0:
        return NULL
    if route.method == OWN:
        return last_stream(<Viewable>array)
    if route.method == CUPY:
        stream = <void*><uintptr_t>route.current_stream(view.device).ptr
    elif route.api != NULL:
        route.api.current_stream(DEVICE_CUDA, view.device, &stream)
    elif route.library == LIBRARY_TORCH:
        stream = <void*><uintptr_t>sys.modules["torch"]._C._cuda_getCurrentRawStream(view.device)
    elif route.method != DLPACK and hasattr(array, "__cuda_array_interface__"):
        return driver.as_stream(array.__cuda_array_interface__.get("stream"))
    return NULL if <uintptr_t>stream == 1 else stream


cdef inline int set_rank(View* view, Py_ssize_t rank) except -1:
    if rank > MAX_RANK or rank < 0:
        raise ValueError(f"The array has {rank} dimensions; cuDNN takes at most {<int>MAX_RANK}.")
    view.rank = <int>rank
    return 0


cdef void set_dense_strides(View* view) noexcept:
    cdef int64_t step = 1
    cdef int axis
    for axis in range(view.rank - 1, -1, -1):
        view.strides[axis] = step
        step *= max(view.shape[axis], 1)


cdef bint divide_strides(View* view) noexcept:
    """Turns strides in bytes into strides in elements; false if one that matters does not divide."""
    cdef int64_t size = item_size(view)
    cdef bint exact = True
    cdef int axis
    if size == 2 or size == 4:  # a division takes as long as all the rest
        for axis in range(view.rank):
            exact &= view.strides[axis] & (size - 1) == 0 or view.shape[axis] <= 1
            view.strides[axis] >>= size >> 1
        return exact
    for axis in range(view.rank):
        if view.strides[axis] % size != 0 and view.shape[axis] > 1:
            exact = False
        view.strides[axis] //= size
    return exact


cdef int set_layout(View* view, tuple shape, tuple byte_strides) except -1:
    cdef int axis
    set_rank(view, len(shape))
    for axis in range(view.rank):
        view.shape[axis] = shape[axis]
        if view.shape[axis] < 0:
            raise ValueError(f"The array's shape {shape} has a negative size.")
    if byte_strides is None:
        set_dense_strides(view)
        return 0
    if len(byte_strides) != view.rank:
        raise ValueError(f"The array's strides {byte_strides} do not match its shape {shape}.")
    for axis in range(view.rank):
        view.strides[axis] = byte_strides[axis]
    if not divide_strides(view):
        raise ValueError(
            f"The array's strides, {byte_strides} bytes, are not multiples of its {item_size(view)}-byte elements. "
            "Pass a copy of it."
        )
    return 0


cdef inline int check_address(const View* view) except -1:
    cdef uintptr_t size = <uintptr_t>item_size(view)
    if view.data == NULL and element_count(view) != 0:
        raise TypeError("The array has no memory behind it.")
    # A misaligned access is a fault from which the whole CUDA context never recovers.
    if view.device >= 0 and 1 < size <= 8 and <uintptr_t>view.data & (size - 1):
        raise ValueError(f"The array's address is not a multiple of its {size}-byte elements. Pass a copy of it.")
    return 0


cdef inline int numpy_code(object dtype) except -1:
    code = numpy_codes.get(dtype)
    if code is None:
        code = numpy_codes[dtype] = dtypes.code_of_numpy(dtype)
    return code


cdef int read_tensor(const DLTensor* tensor, View* view) except -1:
    cdef int axis
    cdef int64_t size
    if tensor.device_type == DEVICE_CUDA or tensor.device_type == DEVICE_CUDA_MANAGED:
        view.device = tensor.device_id
    elif tensor.device_type == DEVICE_CPU or tensor.device_type == DEVICE_CUDA_HOST:
        view.device = -1
    else:
        raise TypeError(f"The array is neither on a CUDA GPU nor on the host (DLPack device {tensor.device_type}).")
    if tensor.lanes != 1 or tensor.bits == 0 or tensor.bits % 8 != 0:
        raise TypeError("Arrays of packed or vector elements are not supported.")
    set_rank(view, tensor.ndim)
    view.data = <char*>tensor.data + tensor.byte_offset
    if tensor.device_type == DEVICE_CUDA_MANAGED:  # DLPack gives all such memory the device 0
        driver.require_device()
        driver.cu.PointerGetAttribute(&view.device, POINTER_DEVICE_ORDINAL, view.data)
    view.dtype = tensor.code << 8 | tensor.bits
    for axis in range(view.rank):
        view.shape[axis] = tensor.shape[axis]
    if tensor.strides == NULL:
        set_dense_strides(view)
    else:
        size = item_size(view)
        for axis in range(view.rank):
            view.strides[axis] = tensor.strides[axis]
            if view.strides[axis] >> 56 > 0:  # CuPy divides a negative stride in bytes as an unsigned number
                view.strides[axis] = <int64_t>(<uint64_t>view.strides[axis] * <uint64_t>size) // size
    return check_address(view)


cdef int check_not_negated(Route route, object tensor) except -1:
    # The other lazy flag, conjugation, exists only on complex tensors, which no operation takes.
    if route.is_negated(tensor):
        raise ValueError("The tensor is a lazily negated view of its memory. Pass tensor.resolve_neg().")
    return 0


cdef inline int check_storage(object tensor, const View* view) except -1:
    """A slice of a tensor that has no memory has its offset for an address. Real addresses are mostly far larger."""
    if <uintptr_t>view.data >> 40 == 0 and element_count(view) != 0:
        if <uintptr_t>view.data == tensor.storage_offset() * item_size(view):
            raise TypeError("The array has no memory behind it.")
    return 0


cdef object unreadable(Route route, object array, object error):
    reason = str(error).partition("\n")[0]
    if route.library == LIBRARY_TORCH:
        if array.is_meta:
            reason = "it is a meta tensor, which has no memory"
        elif array.is_nested or str(array.layout) != "torch.strided":
            reason = "it is sparse or nested, and only dense tensors are supported"
    return TypeError(f"The {type(array).__name__} cannot be used as an array: {reason}")


cdef object read_exchange(Route route, object array, View* view):
    cdef DLTensor tensor
    try:
        route.api.view_object(<void*>array, &tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        raise unreadable(route, array, error) from None
    read_tensor(&tensor, view)
    if route.library == LIBRARY_TORCH:
        check_not_negated(route, array)
        check_storage(array, view)
    return array


cdef bint is_vector(const Vector* vector, Py_ssize_t length) noexcept:
    cdef uintptr_t begin = <uintptr_t>vector.begin, end = <uintptr_t>vector.end
    return begin != 0 and end - begin == length * sizeof(intptr_t) and <uintptr_t>vector.limit - end < 4096


cdef Py_ssize_t find_cupy_layout(object array) except -2:
    """CuPy declares these fields for cimport, which would need CuPy to build. So they are told by their values."""
    cdef const CupyLayout* layout
    cdef Py_ssize_t offset, axis, rank = array.ndim, end = type(array).__basicsize__
    if type(array) is not sys.modules["cupy"].ndarray:
        return -1
    if rank == 0 or array.size <= 1 or array.shape == array.strides:
        return 0
    for offset in range(sizeof(void*), end - <Py_ssize_t>sizeof(CupyLayout) + 1, sizeof(void*)):
        layout = <const CupyLayout*>(<char*><void*>array + offset)
        if layout.size == array.size and is_vector(&layout.shape, rank) and is_vector(&layout.strides, rank):
            found = [(layout.shape.begin[axis], layout.strides.begin[axis]) for axis in range(rank)]
            if found == list(zip(array.shape, array.strides)):
                return offset
    return -1


cdef bint read_cupy_layout(const CupyLayout* layout, View* view) except -1:
    cdef int axis
    set_rank(view, layout.shape.end - layout.shape.begin)
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = layout.shape.begin[axis], layout.strides.begin[axis]
    return divide_strides(view)


cdef object read_cupy(Route route, object array, View* view):
    # Its attributes cost less than its __dlpack__, which also rounds strides that are not whole elements.
    memory = array.data
    view.data = <void*><uintptr_t>memory.ptr
    view.device = memory.device_id
    if view.device < 0:
        view.device = driver.current_device()
    view.dtype = numpy_code(array.dtype)
    if route.layout_at == 0:
        route.layout_at = find_cupy_layout(array)
    if route.layout_at <= 0 or not read_cupy_layout(<const CupyLayout*>(<char*><void*>array + route.layout_at), view):
        set_layout(view, array.shape, array.strides)
    check_address(view)
    return array


cdef object read_numpy(object array, View* view):
    cdef int axis
    view.dtype = numpy_code(array.dtype)
    capsule = array.__array_struct__
    cdef NumpyInterface* interface = <NumpyInterface*>PyCapsule_GetPointer(capsule, NULL)
    set_rank(view, interface.rank)
    view.data = interface.data
    view.device = -1
    view.read_only = not interface.flags & NUMPY_WRITEABLE
    for axis in range(view.rank):
        view.shape[axis] = interface.shape[axis]
        view.strides[axis] = interface.strides[axis]
    if divide_strides(view) and interface.flags & NUMPY_NOT_SWAPPED:
        return array
    # A view cannot describe this memory, so it describes a copy, in which a write would be lost.
    copy = read_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="K"), view)
    view.read_only = True
    return copy


cdef object export(Route route, object array, object stream):
    if not route.unversioned:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
            route.unversioned = True
            return capsule
    return array.__dlpack__(stream=stream)


cdef object read_dlpack(Route route, object array, View* view, void* stream):
    cdef DLManagedTensorVersioned* versioned
    if route.library == LIBRARY_TORCH:
        check_not_negated(route, array)
        array = array.detach()
    try:
        if array.__dlpack_device__()[0] not in (DEVICE_CUDA, DEVICE_CUDA_MANAGED):
            consumer = None
        elif route.library == LIBRARY_TORCH:
            consumer = -1  # the work will run on PyTorch's own stream
        else:
            consumer = <uintptr_t>stream or 1
        capsule = export(route, array, consumer)
    except (RuntimeError, BufferError, ValueError) as error:
        raise unreadable(route, array, error) from None

    # The capsule is left unconsumed: it holds the memory, and its destructor lets go of it.
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        if versioned.major != 1:
            raise TypeError(f"The array uses DLPack {versioned.major}; only version 1 is supported.")
        read_tensor(&versioned.tensor, view)
        if versioned.flags & (FLAG_READ_ONLY | FLAG_IS_COPIED):
            view.read_only = True
    elif PyCapsule_IsValid(capsule, b"dltensor"):
        read_tensor(&(<DLManagedTensor*>PyCapsule_GetPointer(capsule, b"dltensor")).tensor, view)
    else:
        raise TypeError(f"{type(array).__name__}.__dlpack__ did not return an unused DLPack capsule.")
    if route.library == LIBRARY_TORCH:
        check_storage(array, view)
    return capsule


cdef object read_cuda_interface(object array, View* view):
    interface = array.__cuda_array_interface__
    try:
        address, view.read_only = interface["data"]
        dtype = np.dtype(interface["typestr"])
        shape = tuple(interface["shape"])
    except KeyError as error:
        raise TypeError(f"{type(array).__name__}.__cuda_array_interface__ lacks {error}.") from None
    if interface.get("mask") is not None:
        raise TypeError("A masked array cannot be used, since its mask would be ignored.")
    if not dtype.isnative:
        raise TypeError(f"The GPU array's elements ({dtype.str}) are not in the GPU's byte order.")
    strides = interface.get("strides")
    view.data = <void*><uintptr_t>(address or 0)
    view.dtype = numpy_code(dtype)
    set_layout(view, shape, None if strides is None else tuple(strides))
    view.device = driver.current_device()
    check_address(view)
    if element_count(view) != 0:
        if driver.cu.PointerGetAttribute(&view.device, POINTER_DEVICE_ORDINAL, view.data) != driver.SUCCESS:
            raise ValueError(f"The array's address {address:#x} is not in memory that CUDA knows.")
    return array


def describe(array):
    """The view of an array, and the stream that it belongs to, as a dict."""
    cdef View view
    owner = read_view(array, &view)
    return {
        "ptr": <uintptr_t>view.data,
        "shape": tuple([view.shape[axis] for axis in range(view.rank)]),
        "strides": tuple([view.strides[axis] for axis in range(view.rank)]),
        "dtype": dtypes.name(view.dtype),
        "device": view.device,
        "read_only": view.read_only,
        "library": ("other", "numpy", "torch", "cupy", "jax")[view.library],
        "stream": <uintptr_t>stream_of(array, &view),
        "owner": owner,
    }
