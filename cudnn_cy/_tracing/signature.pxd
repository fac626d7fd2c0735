cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from cudnn_cy._core.inspection cimport View


cdef class Symbol:
    cdef public object trace        # None for a constant
    cdef object __weakref__


cdef class Identity:
    cdef readonly object target


@cython.final
cdef class Settings:
    cdef readonly object policy
    cdef readonly object stream
    cdef int64_t token              # equal tokens mean equal policies
    cdef void* handle


cdef struct Slot:
    View view
    PyObject* array
    PyObject* owner                 # keeps the memory alive; for a host array, its copy on the GPU once there is one
    void* stream                    # the stream of the array's own library


@cython.final
@cython.no_gc
cdef class Invocation:
    cdef int64_t* words             # the signature
    cdef Slot* slots                # the arrays
    cdef void** addresses           # room for one for each slot
    cdef double* scalars
    cdef PyObject** objects         # arguments that the words stand for only by their hash
    cdef Py_ssize_t word_count, slot_count, scalar_count, object_count
    cdef Py_ssize_t word_capacity, slot_capacity, scalar_capacity, object_capacity
    cdef bint symbolic              # an argument belongs to a trace
    cdef bint has_tensors           # of PyTorch
    cdef bint needs_grad            # one of those does, and autograd is on
    cdef Py_ssize_t stand_ins       # arrays without memory, of a transformation; their views are not filled in
    cdef void* read_stream          # what producers without a current stream were told to order
    cdef list watched               # if not None, collects the arguments that the words stand for by their address

    cdef int add_word(self, int64_t word) except -1
    cdef int add_object(self, object value) except -1
    cdef int add_argument(self, object value, int depth) except -1
    cdef int add_other(self, object value, int depth) except -1
    cdef int add_scalar(self, double value) except -1
    cdef Slot* add_slot(self, object array) except NULL
    cdef int add_array(self, object array) except -1
    cdef int add_stand_in(self, object array, object error) except -1
    cdef int reorder(self, tuple arrays, tuple scalars) except -1
    cdef void drop_slots(self, Py_ssize_t kept) noexcept
    cdef void clear(self) noexcept


cdef Invocation take_call()
cdef void give_back_call(Invocation call) noexcept
cdef Settings current_settings()
cdef bint is_tracing() except -1
cdef int alignment_of(const View* view) noexcept
