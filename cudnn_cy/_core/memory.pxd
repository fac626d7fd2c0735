cimport cython


cdef class Pool
cdef class Block


# Device memory, aligned to 256 bytes. When the last reference goes it is reused at once, but only by later work on the
# stream that it was allocated for, so it may be dropped as soon as the work that uses it is queued there.
@cython.final
@cython.no_gc
cdef class Memory:
    cdef void* data             # NULL if the size is 0
    cdef readonly size_t size
    cdef readonly int device
    cdef void* stream
    cdef Block block
    # Set when whoever imports it through DLPack holds it until its own work has finished, as JAX does.
    cdef public bint consumers_wait

    # Call after queueing work that uses it on any stream; free if that is its own.
    cdef int used_on(self, void* stream) except -1
    # Call on handing it to another library that will use it on `stream` for an unknown time.
    cdef void lent_to(self, void* stream) noexcept
    cdef void lent_to_any(self) noexcept


@cython.final
@cython.no_gc
cdef class Block:
    cdef void* data
    cdef size_t size
    cdef Pool pool
    cdef dict events            # other stream -> the event after its last use there
    cdef bint lent


@cython.final
@cython.no_gc
cdef class Pool:
    cdef int device
    cdef dict free              # size -> list of Block
    cdef Py_ssize_t in_use
    cdef bint captured          # a CUDA graph refers to its blocks, the free ones too
    cdef bint closed            # that graph is gone


cdef Memory allocate(size_t size, int device, void* stream)

# Memory of the current GPU that belongs to no pool. If it is full, the caches are emptied first, if that is allowed.
cdef void* from_driver(size_t size, bint may_release) except NULL

# If `stream` is being captured, keeps `value` alive as long as the CUDA graph or any instance of it, and returns 1.
cdef int keep_for_capture(void* stream, object value) except -1

# The device must be current. `upload` may return before a page-locked source has been read; `download` waits.
cdef int upload(void* target, const void* source, size_t size, void* stream) except -1 nogil
cdef int download(void* target, const void* source, size_t size, void* stream) except -1 nogil
