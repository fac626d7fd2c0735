"""The fixed-function calls of local response normalization."""

from cudnn_cy._runtime.steps cimport FixedStep, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class ResponseNorm(FixedStep):
    """Addresses: y, x. Descriptors: of both, the normalization."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnLRNCrossChannelForward(
                frame.handle, <capi.cudnnLRNDescriptor_t>self.d[1], capi.CUDNN_LRN_CROSS_CHANNEL_DIM1,
                self.one, <Tensor>self.d[0], at(self, frame, 1),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class ResponseNormBackward(FixedStep):
    """Addresses: dx, dy, x, y. Descriptors: of all four, the normalization."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnLRNCrossChannelBackward(
                frame.handle, <capi.cudnnLRNDescriptor_t>self.d[1], capi.CUDNN_LRN_CROSS_CHANNEL_DIM1,
                self.one, <Tensor>self.d[0], at(self, frame, 3),
                <Tensor>self.d[0], at(self, frame, 1),
                <Tensor>self.d[0], at(self, frame, 2),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )
