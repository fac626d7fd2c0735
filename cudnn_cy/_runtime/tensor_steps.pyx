"""The fixed-function calls that fill, copy, combine and reduce arrays."""

from cudnn_cy._core.driver cimport check, cu
from cudnn_cy._runtime.steps cimport FixedStep, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class Memcpy(FixedStep):
    """Addresses: y, x. Integers: bytes."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check(cu.MemcpyDtoDAsync(at(self, frame, 0), at(self, frame, 1), self.n[0], frame.stream))


cdef class Memset(FixedStep):
    """Addresses: y. Integers: the bytes of a word, the word, and how many."""

    cdef int run(self, Frame* frame) except -1 nogil:
        if self.n[0] == 1:
            return check(cu.MemsetD8Async(at(self, frame, 0), self.n[1], self.n[2], frame.stream))
        if self.n[0] == 2:
            return check(cu.MemsetD16Async(at(self, frame, 0), self.n[1], self.n[2], frame.stream))
        return check(cu.MemsetD32Async(at(self, frame, 0), self.n[1], self.n[2], frame.stream))


cdef class Set(FixedStep):
    """Addresses: y, the value. Descriptors: y."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnSetTensor(
                frame.handle, <Tensor>self.d[0], at(self, frame, 0), at(self, frame, 1)
            )
        )


cdef class Transform(FixedStep):
    """Addresses and descriptors: y, x."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnTransformTensor(
                frame.handle, self.one, <Tensor>self.d[1], at(self, frame, 1),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Spread(FixedStep):
    """A copy that broadcasts. Addresses and descriptors: y, x."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnAddTensor(
                frame.handle, self.one, <Tensor>self.d[1], at(self, frame, 1),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Binary(FixedStep):
    """Addresses: y, a, b. Descriptors: of all three, the operation."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnOpTensor(
                frame.handle, <capi.cudnnOpTensorDescriptor_t>self.d[1],
                self.one, <Tensor>self.d[0], at(self, frame, 1),
                self.one, <Tensor>self.d[0], at(self, frame, 2),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Activation(FixedStep):
    """Addresses: y, x. Descriptors: of both, the activation."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnActivationForward(
                frame.handle, <capi.cudnnActivationDescriptor_t>self.d[1],
                self.one, <Tensor>self.d[0], at(self, frame, 1),
                self.zero, <Tensor>self.d[0], at(self, frame, 0),
            )
        )


cdef class Reduce(FixedStep):
    """Addresses: x, y. Descriptors: x, y, the reduction."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnReduceTensor(
                frame.handle, <capi.cudnnReduceTensorDescriptor_t>self.d[2], NULL, 0, at(self, frame, 2), self.n[0],
                self.one, <Tensor>self.d[0], at(self, frame, 0),
                self.zero, <Tensor>self.d[1], at(self, frame, 1),
            )
        )
