"""The fixed-function calls for the gradient of the bilinear sampler, and for the CTC loss."""

from cudnn_cy._runtime.steps cimport FixedLaunch, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class SampleBackward(FixedLaunch):
    """Addresses: dx, dgrid, x, the grid, dy. Descriptors: x, y, the transformer."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSpatialTfSamplerBackward(
                frame.handle, <capi.cudnnSpatialTransformerDescriptor_t>self.d[2],
                self.one, <Tensor>self.d[0], at(self, frame, 2), self.zero, <Tensor>self.d[0], at(self, frame, 0),
                self.one, <Tensor>self.d[1], at(self, frame, 4), at(self, frame, 3), self.zero, at(self, frame, 1),
            )
        )


cdef class CTCLoss(FixedLaunch):
    """Addresses: the losses, the gradient, the scores, the labels, their lengths, those of the inputs.

    Descriptors: of the scores and the gradient, the loss. Integers: the algorithm.
    """

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnCTCLoss_v8(
                frame.handle, <capi.cudnnCTCLossAlgo_t>self.n[0], <capi.cudnnCTCLossDescriptor_t>self.d[1],
                <Tensor>self.d[0], at(self, frame, 2),
                <int*>at(self, frame, 3), <int*>at(self, frame, 4), <int*>at(self, frame, 5),
                at(self, frame, 0), <Tensor>self.d[0], at(self, frame, 1), self.n[1], at(self, frame, 6),
            )
        )
