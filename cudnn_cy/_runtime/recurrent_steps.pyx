"""The fixed-function calls of recurrent networks.

Descriptors: the network, x, y, h, c. The first addresses: the lengths, the weight space, x, hx, cx. The first integer
is the size of the weight space.
"""

from libc.stdint cimport int32_t

from cudnn_cy._core cimport driver
from cudnn_cy._core.driver cimport cu
from cudnn_cy._runtime.steps cimport FixedLaunch, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnRNNDescriptor_t Network
ctypedef capi.cudnnRNNDataDescriptor_t Sequences
ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class Forward(FixedLaunch):
    """Further addresses: y, hy, cy."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnRNNForward(
                frame.handle, <Network>self.d[0], capi.CUDNN_FWD_MODE_INFERENCE, <int32_t*>at(self, frame, 0),
                <Sequences>self.d[1], at(self, frame, 2), <Sequences>self.d[2], at(self, frame, 5),
                <Tensor>self.d[3], at(self, frame, 3), at(self, frame, 6),
                <Tensor>self.d[4], at(self, frame, 4), at(self, frame, 7),
                self.n[0], at(self, frame, 1), self.n[1], at(self, frame, 8), 0, NULL,
            )
        )


cdef class Backward(FixedLaunch):
    """Further addresses: dy, dhy, dcy, dx, dhx, dcx, and the weights' gradient or NULL.

    The workspace holds cuDNN's workspace, its reserve space and y. Further integers: the sizes of the first two.
    """

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef Network network = <Network>self.d[0]
        cdef Sequences inputs = <Sequences>self.d[1], outputs = <Sequences>self.d[2]
        cdef Tensor h = <Tensor>self.d[3], c = <Tensor>self.d[4]
        cdef int32_t* lengths = <int32_t*>at(self, frame, 0)
        cdef void* weights = at(self, frame, 1)
        cdef void* x = at(self, frame, 2)
        cdef void* hx = at(self, frame, 3)
        cdef void* cx = at(self, frame, 4)
        cdef char* work = <char*>at(self, frame, 12)
        cdef char* reserve = work + self.n[1]
        cdef char* y = reserve + self.n[2]
        check_status(
            capi.cudnnRNNForward(
                frame.handle, network, capi.CUDNN_FWD_MODE_TRAINING, lengths, inputs, x, outputs, y,
                h, hx, NULL, c, cx, NULL, self.n[0], weights, self.n[1], work, self.n[2], reserve,
            )
        )
        check_status(
            capi.cudnnRNNBackwardData_v8(
                frame.handle, network, lengths, outputs, y, at(self, frame, 5), inputs, at(self, frame, 8),
                h, hx, at(self, frame, 6), at(self, frame, 9), c, cx, at(self, frame, 7), at(self, frame, 10),
                self.n[0], weights, self.n[1], work, self.n[2], reserve,
            )
        )
        if at(self, frame, 11) == NULL:
            return 0
        # cuDNN can only add to the gradient.
        driver.check(cu.MemsetD8Async(at(self, frame, 11), 0, self.n[0], frame.stream))
        return check_status(
            capi.cudnnRNNBackwardWeights_v8(
                frame.handle, network, capi.CUDNN_WGRAD_MODE_ADD, lengths, inputs, x, h, hx, outputs, y,
                self.n[0], at(self, frame, 11), self.n[1], work, self.n[2], reserve,
            )
        )
