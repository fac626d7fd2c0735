# Raises IndexError if a kernel has reported an index out of range since the last time.
cpdef int check() except -1
cdef bint has_report() noexcept nogil
