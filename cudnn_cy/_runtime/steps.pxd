from libc.stdint cimport int64_t
from cpython.pythread cimport PyThread_type_lock

from cudnn_cy.bindings.capi cimport cudnnHandle_t

# An address is a base and a byte offset. The bases are:
cdef enum:
    ABSOLUTE = 0        # NULL: for constants, and for literals in host memory
    ARENA = 1           # this call's temporaries and workspace
    SCALARS = 2         # this call's floats, an array of HostScalar in host memory
    KEY = 3             # this call's random key on the GPU, or NULL
    FIRST_ARRAY = 4     # then the inputs, then the outputs

cdef struct HostScalar:
    double wide
    float narrow

cdef struct Address:
    Py_ssize_t base
    Py_ssize_t offset

cdef struct Frame:
    cudnnHandle_t handle    # already set to `stream`
    void* stream
    void** bases


cdef class Launch:
    cdef Address* addresses
    cdef Py_ssize_t count
    cdef object keep
    cdef int run(self, Frame* frame) except -1 nogil


cdef class BackendLaunch(Launch):
    cdef void* plan
    cdef int64_t* uids
    cdef PyThread_type_lock lock
    cdef void* pack         # the last call's variant pack, guarded by `lock`
    cdef void** packed      # and its addresses


cdef class KernelLaunch(Launch):
    cdef void* function
    cdef unsigned blocks, threads_x, threads_y
    cdef bytes constants
    cdef const char* constants_data
    cdef Py_ssize_t constants_size


cdef class FixedLaunch(Launch):
    cdef void* d[12]        # descriptors
    cdef int64_t n[12]      # enums and sizes
    cdef double r[4]        # reals
    cdef void* one          # alpha and beta, in the precision of the call
    cdef void* zero


cdef inline void* at(Launch step, Frame* frame, Py_ssize_t index) noexcept nogil:
    return <char*>frame.bases[step.addresses[index].base] + step.addresses[index].offset
