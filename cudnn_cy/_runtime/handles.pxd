from cudnn_cy.bindings.capi cimport cudnnHandle_t


# This thread's handle for `device`, which must be current, set to `stream`.
cdef cudnnHandle_t handle_on(int device, void* stream) except NULL nogil

# The same for code that may set another stream on the handle.
cdef cudnnHandle_t lend_handle(int device, void* stream) except NULL nogil
