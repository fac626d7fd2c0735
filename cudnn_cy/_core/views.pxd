from libc.stdint cimport int64_t

cdef enum:
    MAX_RANK = 8

cdef enum Library:
    LIBRARY_OTHER = 0
    LIBRARY_NUMPY = 1
    LIBRARY_TORCH = 2
    LIBRARY_CUPY = 3
    LIBRARY_JAX = 4

cdef struct View:
    void* data                  # the element at index 0
    int dtype                   # DLPack's type code << 8 | bits; see dtypes.py
    int device                  # the GPU's ordinal, or -1 for host memory
    int rank
    bint read_only
    Library library
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]   # in elements; may be zero or negative

# Fills `view` from an array of any library, and returns what must stay alive while the memory is used.
# TypeError if `array` is not an array.
cdef object read_view(object array, View* view)
