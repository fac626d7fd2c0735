cimport cython


@cython.final
cdef class Executable:
    cdef readonly int device
    cdef readonly tuple steps
    cdef readonly size_t arena_size
    cdef readonly Py_ssize_t array_count, scalar_count
    cdef readonly object derive
    cdef object keep, predecessors
    cdef void** step_pointers
    cdef Py_ssize_t step_count
    cdef bint needs_python
    cdef object __weakref__

    # `arrays` are the addresses of the program's inputs, then of its outputs. `key` is that of its random key, or NULL.
    # For a caller that holds the GIL, which is released meanwhile, and has made the device current.
    cdef int launch(self, void** arrays, const double* scalars, void* key, void* stream) except -1
    # For any other. It takes the GIL only for the pool, for `derive` and under a capture.
    cdef int launch_nogil(self, void** arrays, const double* scalars, void* stream) except -1 nogil

    cdef int queue(self, void** arrays, const double* scalars, Py_ssize_t count, void* arena, void* key,
                   void* stream, bint branches) except -1 nogil
