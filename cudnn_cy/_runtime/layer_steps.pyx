"""The fixed-function calls for softmax, pooling, dropout, the bilinear sampler and the CTC loss."""

from cudnn_cy._runtime.steps cimport FixedStep, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class Softmax(FixedStep):
    """Addresses: y, x. Descriptors: of both. Integers: the algorithm, the mode."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSoftmaxForward(
                frame.handle, <capi.cudnnSoftmaxAlgorithm_t>self.n[0], <capi.cudnnSoftmaxMode_t>self.n[1],
                self.one, <Tensor>self.d[0], at(self, frame, 1),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class SoftmaxBackward(FixedStep):
    """Addresses: dx, y, dy. Descriptors: of all three. Integers: the algorithm, the mode."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSoftmaxBackward(
                frame.handle, <capi.cudnnSoftmaxAlgorithm_t>self.n[0], <capi.cudnnSoftmaxMode_t>self.n[1],
                self.one, <Tensor>self.d[0], at(self, frame, 1), <Tensor>self.d[0], at(self, frame, 2),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Pool(FixedStep):
    """Addresses: y, x. Descriptors: x, y, the pooling."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnPoolingForward(
                frame.handle, <capi.cudnnPoolingDescriptor_t>self.d[2],
                self.one, <Tensor>self.d[0], at(self, frame, 1),
                self.zero, <Tensor>self.d[1], at(self, frame, 0),
            )
        )


cdef class PoolBackward(FixedStep):
    """Addresses: dx, dy, x, y. Descriptors: x, y, the pooling."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnPoolingBackward(
                frame.handle, <capi.cudnnPoolingDescriptor_t>self.d[2],
                self.one, <Tensor>self.d[1], at(self, frame, 3), <Tensor>self.d[1], at(self, frame, 1),
                <Tensor>self.d[0], at(self, frame, 2),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Draw(FixedStep):
    """The dropout of an array of ones. Addresses: y. Descriptors: y, the dropout."""

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef void* y = at(self, frame, 0)
        check_status(capi.cudnnSetTensor(frame.handle, <Tensor>self.d[0], y, self.one))
        return check_status(
            capi.cudnnDropoutForward(
                frame.handle, <capi.cudnnDropoutDescriptor_t>self.d[1],
                <Tensor>self.d[0], y, <Tensor>self.d[0], y, at(self, frame, 1), self.n[0],
            )
        )


cdef class Sample(FixedStep):
    """Addresses: y, x, the grid. Descriptors: x, y, the transformer."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSpatialTfSamplerForward(
                frame.handle, <capi.cudnnSpatialTransformerDescriptor_t>self.d[2],
                self.one, <Tensor>self.d[0], at(self, frame, 1), at(self, frame, 2),
                self.zero, <Tensor>self.d[1], at(self, frame, 0),
            )
        )


cdef class SampleBackward(FixedStep):
    """Addresses: dx, dgrid, x, the grid, dy. Descriptors: x, y, the transformer."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSpatialTfSamplerBackward(
                frame.handle, <capi.cudnnSpatialTransformerDescriptor_t>self.d[2],
                self.one, <Tensor>self.d[0], at(self, frame, 2), self.zero, <Tensor>self.d[0], at(self, frame, 0),
                self.one, <Tensor>self.d[1], at(self, frame, 4), at(self, frame, 3), self.zero, at(self, frame, 1),
            )
        )


cdef class CTCLoss(FixedStep):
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
