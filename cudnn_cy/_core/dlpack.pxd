"""The DLPack 1.x ABI."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    DEVICE_CPU = 1
    DEVICE_CUDA = 2
    DEVICE_CUDA_HOST = 3
    DEVICE_CUDA_MANAGED = 13
    FLAG_READ_ONLY = 1
    FLAG_IS_COPIED = 2

cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLManagedTensor:
    DLTensor tensor
    void* manager
    void (*deleter)(DLManagedTensor*) noexcept nogil

cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* manager
    void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

ctypedef void (*DLSetError)(void* context, const char* kind, const char* message) noexcept

# What `__dlpack_c_exchange_api__` points to. All but `allocate` set a Python exception when they return non-zero.
cdef struct DLExchangeApi:
    uint32_t major
    uint32_t minor
    DLExchangeApi* previous
    int (*allocate)(DLTensor* prototype, DLManagedTensorVersioned** out, void* context, DLSetError set_error) noexcept
    int (*export_object)(void* array, DLManagedTensorVersioned** out) except -1
    int (*import_object)(DLManagedTensorVersioned* tensor, void** array) except -1
    int (*view_object)(void* array, DLTensor* out) except -1
    int (*current_stream)(int32_t device_type, int32_t device_id, void** stream) except -1
