"""An array in GPU memory, and the protocols through which other libraries take it."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from cudnn_cy._core cimport driver, mailbox
from cudnn_cy._core.dlpack cimport (
    DEVICE_CPU,
    DEVICE_CUDA,
    FLAG_IS_COPIED,
    FLAG_READ_ONLY,
    DLManagedTensor,
    DLManagedTensorVersioned,
    DLTensor,
)
from cudnn_cy._core.memory cimport allocate, download, keep_for_capture, upload
from cudnn_cy._core.inspection cimport (
    LIBRARY_CUPY,
    LIBRARY_OTHER,
    MAX_RANK,
    byte_bounds,
    element_count,
    item_size,
    last_stream,
    read_view,
    stream_of,
)

import sys

import numpy as np

from cudnn_cy._core import dtypes, host

cdef extern from "Python.h":
    int Py_IsInitialized() nogil


cdef class ArrayBase(Viewable):
    """The memory, layout and protocols of a DeviceArray."""

    def __init__(self, *args, **kwargs):
        raise TypeError(f"A {type(self).__name__} is made by cudnn_cy.asarray or cudnn_cy.empty.")

    cdef int ready_on(self, void* stream) except -1:
        # A capture cannot wait for work outside it; whoever starts one has to finish that work first.
        cdef void* own = last_stream(self)
        if stream != own and driver.capturing(stream) == driver.capturing(own):
            driver.wait_for(stream, own)
        return 0

    cdef int queued_on(self, void* stream, bint wrote, object stream_owner) except -1:
        if self.memory is not None:
            self.memory.used_on(stream)
        elif stream != NULL:
            keep_for_capture(stream, self.owner)
        cdef ArrayBase base = whole(self)
        if wrote and driver.for_any_thread(stream) != base.stream:
            base.stream = driver.for_any_thread(stream)
            base.stream_owner = stream_owner
        return 0

    @property
    def shape(self):
        return tuple([self.view.shape[axis] for axis in range(self.view.rank)])

    @property
    def strides(self):
        """The step along each axis, in elements."""
        return tuple([self.view.strides[axis] for axis in range(self.view.rank)])

    @property
    def dtype(self):
        """The name of the element type, such as "float16"."""
        return dtypes.Name(dtypes.name(self.view.dtype))

    @property
    def ndim(self):
        return self.view.rank

    @property
    def size(self):
        """The number of elements."""
        return element_count(&self.view)

    @property
    def nbytes(self):
        return element_count(&self.view) * item_size(&self.view)

    @property
    def device(self):
        """The ordinal of its GPU."""
        return self.view.device

    @property
    def ptr(self):
        """The device address of the element at index 0."""
        return <uintptr_t>self.view.data

    def numpy(self):
        return host.from_storage(to_host(self), self.dtype)

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("An array on the GPU cannot become a NumPy array without a copy.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self):
        storage = host.storage_dtype(self.dtype)
        if storage.name != self.dtype:
            raise AttributeError(f"__cuda_array_interface__ cannot describe {self.dtype}; use DLPack.")
        strides = tuple([stride * storage.itemsize for stride in self.strides])
        if self.memory is not None:  # the consumer does not say on which stream it will use the array
            self.memory.lent_to_any()
        return {
            "version": 3,
            "data": (self.ptr if self.size else 0, self.view.read_only),
            "shape": self.shape,
            "strides": None if is_row_major(&self.view) else strides,
            "typestr": storage.str,
            "stream": <uintptr_t>last_stream(self) or 1,
        }

    def __dlpack_device__(self):
        return <int>DEVICE_CUDA, self.view.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        cdef ArrayBase array = self
        cdef void* consumer
        cdef void* previous
        cdef bint versioned = max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != DEVICE_CPU or copy is False:
                raise BufferError(f"The array is on GPU {self.device}, not on DLPack device {tuple(dl_device)}.")
            return self.numpy().__dlpack__(max_version=max_version) if versioned else self.numpy().__dlpack__()
        if self.view.read_only and not versioned and not copy:
            raise BufferError("The array is read-only, which DLPack before version 1 cannot say.")
        driver.enter(self.view.device, &previous)
        try:
            if copy:
                array = duplicate(self)
            if stream != -1:
                consumer = driver.as_stream(stream)
                array.ready_on(consumer)
                if array.memory is not None:
                    array.memory.lent_to(consumer)
        finally:
            driver.leave(previous)
        return export_versioned(array, copy) if versioned else export_unversioned(array)


cdef type array_class = ArrayBase


def set_array_class(type cls not None):
    """Names the subclass of which new arrays are made, so that floors below its own can return it."""
    global array_class
    if not issubclass(cls, ArrayBase):
        raise TypeError(f"{cls.__name__} is not a subclass of ArrayBase.")
    array_class = cls


cdef ArrayBase new_array(const View* layout, void* stream, object stream_owner):
    cdef ArrayBase array = ArrayBase.__new__(array_class)
    cdef int64_t low, high
    byte_bounds(layout, &low, &high)
    array.memory = allocate(high - low, layout.device, stream)
    array.view = layout[0]
    array.view.data = <char*>array.memory.data - low
    array.view.library = LIBRARY_OTHER
    array.view.read_only = False
    array.stream = driver.for_any_thread(stream)
    array.stream_owner = stream_owner
    return array


cdef ArrayBase duplicate(ArrayBase source):
    cdef ArrayBase array = new_array(&source.view, last_stream(source), whole(source).stream_owner)
    cdef int64_t low, high
    byte_bounds(&source.view, &low, &high)
    if high > low:
        driver.check(driver.cu.MemcpyDtoDAsync(array.memory.data, <char*>source.view.data + low, high - low,
                                               array.stream))
    return array


cdef bint is_row_major(const View* view) noexcept:
    cdef int64_t step = 1
    cdef int axis
    for axis in range(view.rank - 1, -1, -1):
        if view.shape[axis] != 1 and view.strides[axis] != step:
            return element_count(view) == 0
        step *= view.shape[axis]
    return True


def uninitialized(tuple shape, tuple strides, dtype, device=None, stream=None):
    """A new array. The caller has checked that sizes and strides are not negative and do not overflow."""
    cdef View layout
    cdef int axis
    if len(shape) > MAX_RANK:
        raise ValueError(f"The shape has {len(shape)} dimensions; cuDNN takes at most {<int>MAX_RANK}.")
    layout.rank = len(shape)
    layout.dtype = dtypes.code(dtype)
    for axis in range(layout.rank):
        layout.shape[axis] = shape[axis]
        layout.strides[axis] = strides[axis]
    layout.device = driver.current_device() if device is None else device
    return new_array(&layout, driver.as_stream(stream), stream)


def from_host(storage, dtype, device=None, stream=None):
    """A copy on the GPU of dense storage from host.to_storage. It is complete, for any stream, on return."""
    cdef View source
    cdef View layout
    cdef void* previous
    cdef ArrayBase array
    cdef size_t size
    storage = read_view(storage, &source)
    layout = source
    layout.dtype = dtypes.code(dtype)
    if source.device >= 0 or item_size(&source) != item_size(&layout):
        raise TypeError(f"Expected host storage for {dtype}.")
    if not host.is_dense(storage.shape, storage.strides, storage.itemsize):
        raise ValueError("Expected dense storage.")
    make_unused_strides_positive(&layout)
    layout.device = driver.current_device() if device is None else device
    array = new_array(&layout, driver.as_stream(stream), stream)
    size = array.memory.size
    driver.enter(layout.device, &previous)
    try:
        with nogil:
            upload(array.view.data, source.data, size, array.stream)
            driver.check(driver.cu.StreamSynchronize(array.stream))
    finally:
        driver.leave(previous)
    return array


cdef void make_unused_strides_positive(View* view) noexcept:
    """NumPy leaves any stride, zero or negative too, on an axis of size 1 or in an empty array."""
    cdef int axis
    for axis in range(view.rank - 1, -1, -1):
        if view.strides[axis] <= 0:
            view.strides[axis] = 1 if axis == view.rank - 1 else view.strides[axis + 1] * max(view.shape[axis + 1], 1)


def to_host(ArrayBase array not None):
    """The array's storage, as host.from_storage takes it."""
    cdef View target
    cdef int64_t low, high
    cdef void* previous
    cdef void* stream = last_stream(array)
    storage = host.storage_dtype(array.dtype)
    byte_bounds(&array.view, &low, &high)
    if high == low:
        return np.empty(array.shape, storage)
    span = np.empty(high - low, np.uint8)
    read_view(span, &target)
    driver.enter(array.view.device, &previous)
    try:
        with nogil:
            download(target.data, <char*>array.view.data + low, high - low, stream)
    finally:
        driver.leave(previous)
    mailbox.check()
    strides = [stride * storage.itemsize for stride in array.strides]
    result = np.ndarray(array.shape, storage, span, -low, strides)
    return result if host.is_dense(array.shape, array.strides) else result.copy(order="K")


def wrap(source):
    """An array on the memory of another library's GPU array; None if `source` is on the host."""
    cdef ArrayBase array = ArrayBase.__new__(array_class)
    if isinstance(source, ArrayBase):
        return source
    array.owner = read_view(source, &array.view)
    if array.view.device < 0:
        return None
    dtypes.name(array.view.dtype)  # refuses an unsupported type
    array.stream = driver.for_any_thread(stream_of(source, &array.view))
    if array.view.library == LIBRARY_CUPY:
        array.stream_owner = sys.modules["cupy"].cuda.get_current_stream(array.view.device)
    array.view.library = LIBRARY_OTHER
    return array


def view_of(ArrayBase source not None, tuple shape, tuple strides, int64_t offset):
    """An array on part of the same memory. The caller has checked that it lies within `source`."""
    cdef ArrayBase array = ArrayBase.__new__(array_class)
    array.base, array.memory, array.owner = whole(source), source.memory, source.owner
    array.view = source.view
    array.view.data = <char*>source.view.data + offset * item_size(&source.view)
    array.view.rank = len(shape)
    for axis in range(array.view.rank):
        array.view.shape[axis], array.view.strides[axis] = shape[axis], strides[axis]
    return array


def memory_of(ArrayBase array not None):
    """The addresses of the array that this one is a view of."""
    cdef int64_t low, high
    array = whole(array)
    byte_bounds(&array.view, &low, &high)
    return range(<int64_t>array.view.data + low, <int64_t>array.view.data + high)


def promise_consumers_wait(ArrayBase array not None):
    """Declares that only a library that holds memory until its work is done, as JAX does, will import the array.

    Memory that was lent to another stream otherwise goes back to the driver instead of the pool.
    """
    if array.memory is not None:
        array.memory.consumers_wait = True


# DLPack export. The tensor holds a reference to the array, and points into its view for the shape and strides.

cdef void describe(ArrayBase array, DLTensor* tensor) noexcept:
    tensor.data = array.view.data
    tensor.device_type = DEVICE_CUDA
    tensor.device_id = array.view.device
    tensor.ndim = array.view.rank
    tensor.code = array.view.dtype >> 8
    tensor.bits = array.view.dtype & 0xFF
    tensor.lanes = 1
    tensor.shape = array.view.shape
    tensor.strides = array.view.strides


cdef void drop(void* array) noexcept with gil:
    Py_DECREF(<object>array)


cdef void delete_unversioned(DLManagedTensor* managed) noexcept nogil:
    if Py_IsInitialized():  # a consumer may outlive the interpreter
        drop(managed.manager)
    free(managed)


cdef void delete_versioned(DLManagedTensorVersioned* managed) noexcept nogil:
    if Py_IsInitialized():
        drop(managed.manager)
    free(managed)


cdef void destroy_capsule(object capsule) noexcept:
    # A consumer renames the capsule when it takes over the tensor.
    if PyCapsule_IsValid(capsule, b"dltensor"):
        delete_unversioned(<DLManagedTensor*>PyCapsule_GetPointer(capsule, b"dltensor"))
    elif PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        delete_versioned(<DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned"))


cdef object export_unversioned(ArrayBase array):
    cdef DLManagedTensor* managed = <DLManagedTensor*>calloc(1, sizeof(DLManagedTensor))
    if managed == NULL:
        raise MemoryError()
    describe(array, &managed.tensor)
    managed.manager = <void*>array
    managed.deleter = delete_unversioned
    Py_INCREF(array)
    return PyCapsule_New(managed, b"dltensor", destroy_capsule)


cdef object export_versioned(ArrayBase array, bint copied):
    cdef DLManagedTensorVersioned* managed = <DLManagedTensorVersioned*>calloc(1, sizeof(DLManagedTensorVersioned))
    if managed == NULL:
        raise MemoryError()
    describe(array, &managed.tensor)
    managed.major, managed.minor = 1, 1
    managed.flags = (FLAG_READ_ONLY if array.view.read_only else 0) | (FLAG_IS_COPIED if copied else 0)
    managed.manager = <void*>array
    managed.deleter = delete_versioned
    Py_INCREF(array)
    return PyCapsule_New(managed, b"dltensor_versioned", destroy_capsule)
