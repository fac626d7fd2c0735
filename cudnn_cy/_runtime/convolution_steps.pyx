"""The fixed-function convolutions. The fourth descriptor is the convolution, and the integer the algorithm."""

from cudnn_cy._runtime.steps cimport FixedLaunch, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor
ctypedef capi.cudnnFilterDescriptor_t Filter
ctypedef capi.cudnnConvolutionDescriptor_t Convolution


cdef class Forward(FixedLaunch):
    """Addresses and descriptors: x, w, y."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnConvolutionForward(
                frame.handle, self.one,
                <Tensor>self.d[0], at(self, frame, 0),
                <Filter>self.d[1], at(self, frame, 1),
                <Convolution>self.d[3], <capi.cudnnConvolutionFwdAlgo_t>self.n[0], at(self, frame, 3), self.n[1],
                self.zero, <Tensor>self.d[2], at(self, frame, 2),
            )
        )


cdef class BackwardData(FixedLaunch):
    """Addresses and descriptors: dy, w, dx."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnConvolutionBackwardData(
                frame.handle, self.one,
                <Filter>self.d[1], at(self, frame, 1),
                <Tensor>self.d[0], at(self, frame, 0),
                <Convolution>self.d[3], <capi.cudnnConvolutionBwdDataAlgo_t>self.n[0], at(self, frame, 3), self.n[1],
                self.zero, <Tensor>self.d[2], at(self, frame, 2),
            )
        )


cdef class BackwardFilter(FixedLaunch):
    """Addresses and descriptors: x, dy, dw."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnConvolutionBackwardFilter(
                frame.handle, self.one,
                <Tensor>self.d[0], at(self, frame, 0),
                <Tensor>self.d[1], at(self, frame, 1),
                <Convolution>self.d[3], <capi.cudnnConvolutionBwdFilterAlgo_t>self.n[0], at(self, frame, 3), self.n[1],
                self.zero, <Filter>self.d[2], at(self, frame, 2),
            )
        )
