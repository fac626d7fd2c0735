"""A matrix product on cuBLASLt, whose functions _core/cublas.py finds."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from cudnn_cy._runtime.steps cimport Frame, HostScalar, Launch, at

from cudnn_cy._core import cublas

cdef enum:
    BIAS_POINTER = 8

ctypedef int (*Multiply)(void* handle, void* operation, const void* alpha, const void* a, void* a_layout, const void* b,
                         void* b_layout, const void* beta, const void* c, void* c_layout, void* d, void* d_layout,
                         const void* algorithm, void* workspace, size_t size, void* stream) noexcept nogil
ctypedef int (*SetAttribute)(void* operation, int attribute, const void* value, size_t size) noexcept nogil


cdef class Matmul(Launch):
    """Addresses: a, b, c, d, the bias, the workspace."""

    cdef Multiply multiply
    cdef SetAttribute set_attribute
    cdef void* handle
    cdef void* layouts[3]
    cdef uint64_t operation[64]
    cdef uint64_t algorithm[8]
    cdef size_t workspace
    cdef HostScalar scales[2]
    cdef void* alpha
    cdef void* beta

    def __init__(self, product, algorithm, double alpha, double beta, addresses):
        Launch.__init__(self, addresses, product)
        self.multiply = <Multiply><uintptr_t>cublas.function_address("cublasLtMatmul")
        self.set_attribute = <SetAttribute><uintptr_t>cublas.function_address("cublasLtMatmulDescSetAttribute")
        self.handle = <void*><uintptr_t>product.handle
        for index, address in enumerate(product.layout_addresses):
            self.layouts[index] = <void*><uintptr_t>address
        cdef bytes operation = bytes(product.operation), choice = algorithm.choice
        memcpy(self.operation, <char*>operation, sizeof(self.operation))
        memcpy(self.algorithm, <char*>choice, sizeof(self.algorithm))
        self.workspace = algorithm.workspace
        self.scales[0], self.scales[1] = HostScalar(alpha, <float>alpha), HostScalar(beta, <float>beta)
        self.alpha = <void*>&self.scales[0].wide if product.is_double else <void*>&self.scales[0].narrow
        self.beta = <void*>&self.scales[1].wide if product.is_double else <void*>&self.scales[1].narrow

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef uint64_t operation[64]  # a copy for this call's bias, since threads share the step
        cdef void* bias = at(self, frame, 4)
        memcpy(operation, self.operation, sizeof(operation))
        cdef int status = self.set_attribute(operation, BIAS_POINTER, &bias, sizeof(bias))
        if status == 0:
            status = self.multiply(
                self.handle, operation, self.alpha, at(self, frame, 0), self.layouts[0], at(self, frame, 1),
                self.layouts[1], self.beta, at(self, frame, 2), self.layouts[2], at(self, frame, 3), self.layouts[2],
                self.algorithm, at(self, frame, 5), self.workspace, frame.stream,
            )
        if status != 0:
            with gil:
                cublas.check(status)
        return 0
