cimport cython

from cudnn_cy._core.views cimport Library, View
from cudnn_cy._tracing.signature cimport Call, Settings


# Where the work of one call goes.
cdef struct Place:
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


cdef void survey(Call call, Place* place) noexcept
cdef int choose_stream(Call call, Place* place, Settings settings) except -1
cdef int stage(Call call, const Place* place) except -1
cdef int add_output(Call call, const Place* place, Output output, Settings settings) except -1
cdef int order_before(Call call, const Place* place) except -1
cdef int order_after(Call call, const Place* place, tuple written, Settings settings) except -1
cdef int deliver(Call call, const Place* place, tuple outputs, tuple written) except -1
