from libc.stdint cimport int64_t, uint64_t

# In every function `where` names the argument for error messages.

ctypedef int (*Destructor)(void*) noexcept nogil

cdef union Scalar:
    float single
    double double_
    int64_t integer


cdef class Resource:
    cdef void* ptr
    cdef Destructor destroy     # NULL if borrowed
    cdef dict kept              # what the C object points to
    cdef int kind               # of a backend descriptor
    cdef bint finalized
    cdef unsigned forks
    cdef keep(self, key, value)


cdef class Buffer:
    cdef void* data


cdef class Integers(Buffer):
    cdef Py_ssize_t length
    cdef int width
    cdef bint is_signed
    cdef object enum_class
    cdef int64_t item(self, Py_ssize_t index) noexcept
    cdef Py_ssize_t total(self) noexcept
    cdef expect(self, Py_ssize_t length, const char* where)
    cdef tuple first(self, Py_ssize_t count)


cdef Resource resource(void* ptr, Destructor destroy)

cdef int64_t signed_integer(value, int width, const char* where) except? -1
cdef uint64_t unsigned_integer(value, int width, const char* where) except? 1
cdef double real(value, int width, const char* where) except? -1
cdef int enum_value(value, enum_class, const char* where) except? -1
cdef object enum_member(int value, enum_class)
cdef list sequence(values, const char* where)
cdef Integers integers(values, int width, bint is_signed, enum_class, const char* where)
cdef Buffer records(Py_ssize_t count, size_t size, const char* where)
cdef Buffer encoded(value, const char* where)
cdef str text(const char* value)

cdef void* raw_address(value, const char* where) except? NULL
cdef void* address(value, const char* where) except? NULL
cdef void* stream(value, const char* where) except? NULL
cdef int check_aligned(void* pointer, int width, const char* where) except -1
cdef check_reach_back(value, size, const char* where)
cdef void* device_pointer(value, size_t size, dtype, bint written, const char* where) except? NULL
