"""The fixed-function calls of batch normalization."""

from cudnn_cy._runtime.steps cimport FixedStep, Frame, at
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

ctypedef capi.cudnnTensorDescriptor_t Tensor


cdef class BatchNorm(FixedStep):
    """Addresses: y, mean, 1 / deviation, x, scale, bias, then, or else NULL: the new running mean and variance, the old
    ones, the momentum. Descriptors: of x and y, of the others. Reals: eps.
    """

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef double* momentum = <double*>at(self, frame, 10)
        cdef Py_ssize_t new
        for new in range(6, 8):  # cuDNN moves them in place
            if at(self, frame, new) != at(self, frame, new + 2):
                check_status(
                    capi.cudnnTransformTensor(
                        frame.handle, self.one, <Tensor>self.d[1], at(self, frame, new + 2),
                        self.zero, <Tensor>self.d[1], at(self, frame, new),
                    )
                )
        return check_status(
            capi.cudnnBatchNormalizationForwardTraining(
                frame.handle, capi.CUDNN_BATCHNORM_SPATIAL, self.one, self.zero,
                <Tensor>self.d[0], at(self, frame, 3), <Tensor>self.d[0], at(self, frame, 0),
                <Tensor>self.d[1], at(self, frame, 4), at(self, frame, 5),
                0 if momentum == NULL else momentum[0], at(self, frame, 6), at(self, frame, 7),
                self.r[0], at(self, frame, 1), at(self, frame, 2),
            )
        )


cdef class BatchNormBackward(FixedStep):
    """Addresses: dx, dscale, dbias, dy, x, scale, mean, 1 / deviation. Descriptors: as in BatchNorm."""

    cdef int run(self, Frame* frame) except -1 nogil:
        return check_status(
            capi.cudnnBatchNormalizationBackward(
                frame.handle, capi.CUDNN_BATCHNORM_SPATIAL, self.one, self.zero, self.one, self.zero,
                <Tensor>self.d[0], at(self, frame, 4), <Tensor>self.d[0], at(self, frame, 3),
                <Tensor>self.d[0], at(self, frame, 0),
                <Tensor>self.d[1], at(self, frame, 5), at(self, frame, 1), at(self, frame, 2),
                1e-5, at(self, frame, 6), at(self, frame, 7),  # eps is not used, since the statistics are given
            )
        )
