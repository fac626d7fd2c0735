"""What the wrappers learn from a tensor's descriptor, and the arguments whose type or size depends on it."""

from libc.string cimport memcpy

from cudnn_cy._core cimport marshal
from cudnn_cy._core.marshal cimport Buffer, Scalar
from cudnn_cy.bindings cimport capi

import numpy as np

from cudnn_cy.bindings import enums

cdef struct Layout:
    capi.cudnnDataType_t data_type
    int rank
    int dims[capi.CUDNN_DIM_MAX]
    int strides[capi.CUDNN_DIM_MAX]

_ELEMENTS = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "HALF": "float16",
    "BFLOAT16": "bfloat16",
    "INT8": "int8",
    "INT8x4": "int8",
    "INT8x32": "int8",
    "UINT8": "uint8",
    "UINT8x4": "uint8",
    "INT32": "int32",
    "INT64": "int64",
}
cdef dict DTYPES = {int(member): _ELEMENTS[member.name] for member in enums.DataType if member.name in _ELEMENTS}


cdef Layout layout(void* tensor) except *:
    cdef Layout found
    with nogil:
        capi.check_status(
            capi.cudnnGetTensorNdDescriptor(
                <capi.cudnnTensorDescriptor_t>tensor, capi.CUDNN_DIM_MAX, &found.data_type, &found.rank, found.dims,
                found.strides
            )
        )
    return found


cdef int tensor_type(void* descriptor) except -1:
    return layout(descriptor).data_type


cdef int filter_type(void* descriptor) except -1:
    cdef Layout found
    cdef capi.cudnnTensorFormat_t order
    with nogil:
        capi.check_status(
            capi.cudnnGetFilterNdDescriptor(
                <capi.cudnnFilterDescriptor_t>descriptor, capi.CUDNN_DIM_MAX, &found.data_type, &order, &found.rank,
                found.dims
            )
        )
    return found.data_type


cdef int double_if_either(int first, int second) noexcept:
    return second if second == capi.CUDNN_DATA_DOUBLE else first


cdef int rank(void* tensor) except -1:
    return layout(tensor).rank


cdef int checked_rank(Py_ssize_t length, const char* where) except -1:
    # Some setters copy an array into a fixed one before they look at its length.
    if length > capi.CUDNN_DIM_MAX:
        raise ValueError(f"{marshal.text(where)} has {length} elements, but at most {<int>capi.CUDNN_DIM_MAX} fit")
    return length


cdef int dim(void* tensor, int axis) except -1:
    cdef Layout found = layout(tensor)
    if axis >= found.rank:
        raise ValueError(f"the tensor descriptor has {found.rank} dimensions, but at least {axis + 1} are needed")
    return found.dims[axis]


cdef int steps(void* sequence) except -1:
    cdef int dims[capi.CUDNN_SEQDATA_DIM_COUNT]
    cdef capi.cudnnSeqDataAxis_t axes[capi.CUDNN_SEQDATA_DIM_COUNT]
    with nogil:
        capi.check_status(
            capi.cudnnGetSeqDataDescriptor(
                <capi.cudnnSeqDataDescriptor_t>sequence, NULL, NULL, capi.CUDNN_SEQDATA_DIM_COUNT, dims, axes, NULL, 0,
                NULL, NULL
            )
        )
    return dims[<int>capi.CUDNN_SEQDATA_TIME_DIM]


cdef void* tensor_data(value, void* descriptor, bint written, const char* where) except? NULL:
    cdef size_t size = 0
    if value is None or descriptor == NULL or isinstance(value, int):
        return marshal.device_pointer(value, 0, None, written, where)
    with nogil:
        capi.check_status(capi.cudnnGetTensorSizeInBytes(<capi.cudnnTensorDescriptor_t>descriptor, &size))
    cdef Layout found = layout(descriptor)
    cdef void* data = marshal.device_pointer(value, size, DTYPES.get(found.data_type), written, where)
    cdef int axis
    for axis in range(found.rank):
        if found.strides[axis] < 0 and found.dims[axis] > 1:  # cuDNN's size counts it as a step forwards
            marshal.check_reach_back(value, reach_back(found, size), where)
            break
    return data


cdef object reach_back(Layout found, size):
    """The bytes of a tensor of `size` that lie before its first element."""
    spans = [(<object>found.dims[axis] - 1) * found.strides[axis] for axis in range(found.rank)]
    return size * -sum([min(span, 0) for span in spans]) // (1 + sum([max(span, -span) for span in spans]))


cdef void* filter_data(value, void* descriptor, bint written, const char* where) except? NULL:
    cdef size_t size = 0
    if value is None or descriptor == NULL or isinstance(value, int):
        return marshal.device_pointer(value, 0, None, written, where)
    with nogil:
        capi.check_status(capi.cudnnGetFilterSizeInBytes(<capi.cudnnFilterDescriptor_t>descriptor, &size))
    return marshal.device_pointer(value, size, DTYPES.get(filter_type(descriptor)), written, where)


cdef Scalar scale(value, int data_type, const char* where) except *:
    cdef Scalar made
    made.integer = 0
    if data_type == capi.CUDNN_DATA_DOUBLE:
        made.double_ = marshal.real(value, 8, where)
    else:
        made.single = marshal.real(value, 4, where)
    return made


cdef Buffer pack(value, int data_type, bint optional, const char* where):
    """One element of a tensor, in host memory."""
    if value is None and optional:
        return Buffer()
    dtype = DTYPES.get(data_type)
    if dtype is None:
        member = marshal.enum_member(data_type, enums.DataType)
        raise ValueError(f"{marshal.text(where)} cannot be stored as {member!r}")
    if dtype == "bfloat16":
        bits = int(np.float32(marshal.real(value, 4, where)).view(np.uint32))
        element = np.uint16(bits + 0x7FFF + (bits >> 16 & 1) >> 16 if value == value else 0x7FC0)
    elif dtype.startswith("float"):
        number = marshal.real(value, 8, where)
        if float(np.finfo(dtype).max) < abs(number) < np.inf:
            raise OverflowError(f"{marshal.text(where)} does not fit {dtype}: {number}")
        element = np.array(number, dtype)
    elif dtype.startswith("int"):
        element = np.array(marshal.signed_integer(value, np.dtype(dtype).itemsize, where), dtype)
    else:
        element = np.array(marshal.unsigned_integer(value, np.dtype(dtype).itemsize, where), dtype)
    cdef bytes content = element.tobytes() * 32  # a vectorized type has up to 32 lanes
    cdef Buffer buffer = Buffer(len(content))
    memcpy(buffer.data, <char*>content, len(content))
    return buffer


cdef object unpack(Buffer buffer, int data_type):
    cdef bytes content = (<char*>buffer.data)[:sizeof(Scalar)]
    dtype = DTYPES.get(data_type, "int64")
    if dtype == "bfloat16":
        content, dtype = bytes(2) + content, "float32"
    return np.frombuffer(content, dtype, 1)[0].item()
