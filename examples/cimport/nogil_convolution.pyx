# cython: language_level=3
"""A float32 NCHW convolution written against cuDNN's C API, and a loop over a compiled Plan.

Every call to cuDNN is made without the GIL.
"""

from libc.stdint cimport uintptr_t

from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status
from cudnn_cy.bindings.descriptors cimport Handle
from cudnn_cy.cython_api cimport ArrayView, bind_plan, current_handle, run_plan, view_array

ctypedef (int, int, int, int) Shape


cdef class Convolution:
    """The descriptors of one convolution. Making them needs no GPU."""

    cdef capi.cudnnTensorDescriptor_t x_desc, y_desc
    cdef capi.cudnnFilterDescriptor_t w_desc
    cdef capi.cudnnConvolutionDescriptor_t conv_desc
    cdef readonly Shape output_shape

    def __cinit__(self, Shape x_shape, Shape w_shape, int padding=0, int stride=1):
        with nogil:
            self.describe(x_shape, w_shape, padding, stride)

    def __dealloc__(self):
        # At this level cuDNN's own rules apply, and a failed constructor leaves some of these null.
        if self.x_desc != NULL:
            capi.cudnnDestroyTensorDescriptor(self.x_desc)
        if self.y_desc != NULL:
            capi.cudnnDestroyTensorDescriptor(self.y_desc)
        if self.w_desc != NULL:
            capi.cudnnDestroyFilterDescriptor(self.w_desc)
        if self.conv_desc != NULL:
            capi.cudnnDestroyConvolutionDescriptor(self.conv_desc)

    cdef int describe(self, Shape x, Shape w, int padding, int stride) except -1 nogil:
        cdef int n, k, height, width

        # check_status takes the GIL only when it has an exception to raise.
        check_status(capi.cudnnCreateTensorDescriptor(&self.x_desc))
        check_status(capi.cudnnCreateTensorDescriptor(&self.y_desc))
        check_status(capi.cudnnCreateFilterDescriptor(&self.w_desc))
        check_status(capi.cudnnCreateConvolutionDescriptor(&self.conv_desc))

        check_status(capi.cudnnSetTensor4dDescriptor(
            self.x_desc, capi.CUDNN_TENSOR_NCHW, capi.CUDNN_DATA_FLOAT, x[0], x[1], x[2], x[3]))
        check_status(capi.cudnnSetFilter4dDescriptor(
            self.w_desc, capi.CUDNN_DATA_FLOAT, capi.CUDNN_TENSOR_NCHW, w[0], w[1], w[2], w[3]))
        check_status(capi.cudnnSetConvolution2dDescriptor(
            self.conv_desc, padding, padding, stride, stride, 1, 1,
            capi.CUDNN_CROSS_CORRELATION, capi.CUDNN_DATA_FLOAT))
        check_status(capi.cudnnSetConvolutionMathType(self.conv_desc, capi.CUDNN_FMA_MATH))  # no rounding to TF32

        check_status(capi.cudnnGetConvolution2dForwardOutputDim(
            self.conv_desc, self.x_desc, self.w_desc, &n, &k, &height, &width))
        check_status(capi.cudnnSetTensor4dDescriptor(
            self.y_desc, capi.CUDNN_TENSOR_NCHW, capi.CUDNN_DATA_FLOAT, n, k, height, width))
        self.output_shape = (n, k, height, width)
        return 0

    def __call__(self, Handle handle not None, uintptr_t x, uintptr_t w, uintptr_t y):
        """Queues the convolution on the handle's stream. x, w and y are device addresses."""
        cdef float one = 1, zero = 0

        if handle.handle == NULL:
            raise ValueError("the handle is closed")
        with nogil:
            # The implicit GEMM algorithm is the one that never needs a workspace.
            check_status(capi.cudnnConvolutionForward(
                handle.handle, &one, self.x_desc, <void *>x, self.w_desc, <void *>w, self.conv_desc,
                capi.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, NULL, 0, &zero, self.y_desc, <void *>y))


def iterate(plan, x, scratch, double rate, int pairs):
    """Applies the plan of a function f(x, rate) to `x` in place, 2 * `pairs` times, on the stream that `x` belongs to.

    The arrays may be of any library, laid out as the plan's input and its output both are.
    """
    cdef ArrayView first, second
    cdef void* there[2]
    cdef void* back[2]
    cdef int _pair

    bound = bind_plan(plan)
    _owners = view_array(x, &first), view_array(scratch, &second)
    # Raw pointers say nothing of their arrays, so run_plan cannot check these.
    for spec in (*plan.inputs.values(), *plan.outputs):
        if not (fits(&first, spec) and fits(&second, spec)):
            raise ValueError(f"both arrays must be writable GPU arrays like {spec}, of float32")
    there[0] = back[1] = first.data
    there[1] = back[0] = second.data
    with nogil:
        for _pair in range(pairs):
            run_plan(bound, there, 2, &rate, 1, first.stream)
            run_plan(bound, back, 2, &rate, 1, first.stream)


cdef bint fits(const ArrayView* view, spec) except -1:
    if view.device < 0 or view.read_only or (view.type_code, view.type_bits, spec.dtype) != (2, 32, "float32"):
        return False
    if view.rank != len(spec.shape):
        return False
    for axis in range(view.rank):
        if view.shape[axis] != spec.shape[axis] or (view.shape[axis] > 1 and view.strides[axis] != spec.strides[axis]):
            return False
    return True


def thread_handle(int device=0):
    """The handle that cudnn-cy keeps for this thread, to use in place of one's own."""
    return Handle.from_ptr(<uintptr_t>current_handle(device, NULL))
