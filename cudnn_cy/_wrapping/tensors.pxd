from cudnn_cy._core.marshal cimport Buffer, Scalar

cdef int tensor_type(void* descriptor) except -1
cdef int filter_type(void* descriptor) except -1
cdef int double_if_either(int first, int second) noexcept
cdef int rank(void* tensor) except -1
cdef int checked_rank(Py_ssize_t length, const char* where) except -1
cdef int dim(void* tensor, int axis) except -1
cdef int steps(void* sequence) except -1

cdef void* tensor_data(value, void* descriptor, bint written, const char* where) except? NULL
cdef void* filter_data(value, void* descriptor, bint written, const char* where) except? NULL

cdef Scalar scale(value, int data_type, const char* where) except *
cdef Buffer pack(value, int data_type, bint optional, const char* where)
cdef object unpack(Buffer buffer, int data_type)
