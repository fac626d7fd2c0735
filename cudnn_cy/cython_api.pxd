# Compiled extensions depend on what is declared here, so nothing in it is ever changed or removed: only added.

from libc.stdint cimport int32_t, int64_t

from cudnn_cy.bindings.capi cimport cudnnHandle_t

cdef struct ArrayView:
    void* data              # the element at index 0
    void* stream            # the stream that work on the array belongs to; NULL is the default stream
    int32_t device          # the GPU's ordinal, or -1 for host memory
    int32_t type_code       # DLPack's: 0 int, 1 unsigned, 2 float, 4 bfloat, 6 bool, 10 float8_e4m3fn, 12 float8_e5m2
    int32_t type_bits
    int32_t read_only
    int64_t rank
    int64_t shape[8]
    int64_t strides[8]      # in elements; they may be zero or negative


# This thread's handle for `device`, set to `stream`. The device becomes current. Do not destroy the handle, or pass it
# to another thread; ask for it again after any other call into cudnn-cy, which may set another stream.
cdef cudnnHandle_t current_handle(int device, void* stream) except NULL nogil

# Fills `view` from any library's array, and returns an object to hold for as long as the memory is used.
cdef object view_array(object array, ArrayView* view)

# What run_plan takes in place of a cudnn_cy.Plan. It keeps the plan and its closed-over arrays alive.
cdef object bind_plan(object plan)

# Queues a bound plan on `stream`. `arrays` holds the device addresses of `plan.inputs`, then of `plan.outputs`, laid
# out as those say; `scalars` holds its float arguments. An array that is written must not overlap another.
cdef int run_plan(object bound, void** arrays, Py_ssize_t array_count, const double* scalars, Py_ssize_t scalar_count,
                  void* stream) except -1 nogil
