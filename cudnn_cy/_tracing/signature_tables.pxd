cimport cython

from cudnn_cy._runtime.executable cimport Executable
from cudnn_cy._tracing.placement cimport Placement
from cudnn_cy._tracing.signature cimport Invocation


@cython.final
cdef class Variant:
    cdef Executable executable
    cdef object verifier            # None once it has passed
    cdef tuple outputs              # of Output
    cdef bint is_random


# What is known about one signature. With `guards` it only says which floats complete the signature.
@cython.final
cdef class Entry:
    cdef bytes key
    cdef tuple objects
    cdef tuple guards
    cdef object recording, result
    cdef tuple closed, written, array_order, scalar_order
    cdef bytes closed_key
    cdef object viewer              # if not None, it makes the results, which are views of the one array
    cdef tuple written_tensors
    cdef Placement place
    cdef Variant usual              # when no arrays overlap, and all are on a GPU
    cdef dict variants              # otherwise
    cdef list watchers
    cdef object table               # a weak reference
    cdef bint used
    cdef tuple conditions           # of callables that must all return true
    cdef object __weakref__


@cython.final
cdef class Table:
    cdef dict entries
    cdef Entry last
    cdef object __weakref__

    # On success the closed-over arrays have been added to `call`. Otherwise its words are the key that is missing, and
    # `guarded`, unless None, has been extended by the floats that are part of them.
    cdef Entry find(self, Invocation call, list guarded)
    cdef Entry add(self, Invocation call, list guarded, object recording)
    cdef int insert(self, Entry entry, Invocation call) except -1
    cdef int remove(self, Entry entry) except -1


# Counts host memory that the entry now holds against the bound.
cdef int weigh(Entry entry, Py_ssize_t size) except -1
