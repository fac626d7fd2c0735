cimport cython

from cudnn_cy._core.inspection cimport Library, View
from cudnn_cy._tracing.signature cimport Invocation, Settings


# Where the work of one call goes.
cdef struct Placement:
    Py_ssize_t leader           # the slot of the first GPU array, or -1
    Py_ssize_t input_count
    Library library             # of the results
    int device
    bint uniform                # the arrays are all PyTorch's or all CuPy's, so they share a current stream
    bint staged                 # some are on the host
    void* stream
    void* home                  # the leader's own stream


@cython.final
cdef class Output:
    cdef View layout
    cdef Library library
    cdef object make, arguments, fallback
    cdef Py_ssize_t nbytes


cdef void survey(Invocation call, Placement* place) noexcept
cdef int choose_stream(Invocation call, Placement* place, Settings settings) except -1
cdef int stage(Invocation call, const Placement* place) except -1
cdef int add_output(Invocation call, const Placement* place, Output output, Settings settings) except -1
cdef int order_before(Invocation call, const Placement* place) except -1
cdef int order_after(Invocation call, const Placement* place, tuple written, Settings settings) except -1
cdef int deliver(Invocation call, const Placement* place, tuple outputs, tuple written) except -1
cdef int release_finished() except -1
