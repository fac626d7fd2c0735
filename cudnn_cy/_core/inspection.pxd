from libc.stdint cimport int64_t

from cudnn_cy._core.dlpack cimport DLExchangeApi

cdef enum:
    MAX_RANK = 8

cdef enum Library:
    LIBRARY_OTHER = 0
    LIBRARY_NUMPY = 1
    LIBRARY_TORCH = 2
    LIBRARY_CUPY = 3
    LIBRARY_JAX = 4

cdef struct View:
    void* data                  # the element at index 0
    int dtype                   # DLPack's type code << 8 | bits; see dtypes.py
    int device                  # the GPU's ordinal, or -1 for host memory
    int rank
    bint read_only
    Library library
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]   # in elements; may be zero or negative

# Fills `view` from an array of any library, and returns what must stay alive while the memory is used.
# TypeError if `array` is not an array.
cdef object read_view(object array, View* view)

# The same for use on `stream`. Producers that have no current stream (JAX, plain DLPack) make that stream wait for the
# array; read_view has them do so for the default stream. Neither blocks the host.
cdef object read_view_on(object array, View* view, void* stream)

# The stream on which work on a GPU array belongs: PyTorch's or CuPy's current one, the one that a DeviceArray or a
# __cuda_array_interface__ names, else the default stream (NULL).
cdef void* stream_of(object array, const View* view) except? NULL

# DLPack's C exchange table for the array's type, or NULL.
cdef const DLExchangeApi* exchange_api(object array) except? NULL

cpdef bint is_array(object value) except -1

# The base of our own arrays, which read_view copies directly.
cdef class Viewable:
    cdef View view
    cdef void* stream           # the stream of the last work that wrote it, unless it has a base
    cdef Viewable base          # the array that it is a view of, or None

cdef inline void* last_stream(Viewable array) noexcept:
    return array.stream if array.base is None else array.base.stream

cdef inline int64_t item_size(const View* view) noexcept nogil:
    return (view.dtype & 0xFF) >> 3

cdef inline int64_t element_count(const View* view) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(view.rank):
        count *= view.shape[axis]
    return count

# The bytes that a view touches are data + low up to, and not including, data + high.
cdef inline void byte_bounds(const View* view, int64_t* low, int64_t* high) noexcept nogil:
    cdef int64_t reach
    cdef int axis
    low[0] = 0
    high[0] = item_size(view)
    for axis in range(view.rank):
        if view.shape[axis] == 0:
            low[0] = high[0] = 0
            return
        reach = (view.shape[axis] - 1) * view.strides[axis] * item_size(view)
        if reach < 0:
            low[0] += reach
        else:
            high[0] += reach
