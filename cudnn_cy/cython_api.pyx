"""For Cython extensions to cimport: this thread's handle, the view of any array, and a Plan on raw pointers."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memset

from cudnn_cy._core cimport driver
from cudnn_cy._core.inspection cimport View, read_view, stream_of
from cudnn_cy._runtime.executable cimport Executable
from cudnn_cy._runtime.handles cimport lend_handle

from cudnn_cy._api.plan import Plan

cdef enum:
    STACK_ARRAYS = 128

cdef struct Source:
    Py_ssize_t index        # among the caller's addresses, or -1 for a closed-over array
    void* data              # of a closed-over array
    uintptr_t alignment     # 0 if the array is empty

cdef struct Guard:
    Py_ssize_t index
    double value


cdef cudnnHandle_t current_handle(int device, void* stream) except NULL nogil:
    driver.activate(device)
    return lend_handle(device, stream)


cdef object view_array(object array, ArrayView* view):
    cdef View own
    cdef int axis
    owner = read_view(array, &own)
    memset(view, 0, sizeof(ArrayView))
    view.data = own.data
    view.stream = stream_of(array, &own)
    view.device = own.device
    view.type_code, view.type_bits = own.dtype >> 8, own.dtype & 0xFF
    view.read_only = own.read_only
    view.rank = own.rank
    for axis in range(own.rank):
        view.shape[axis], view.strides[axis] = own.shape[axis], own.strides[axis]
    return owner


@cython.final
@cython.internal
cdef class BoundPlan:
    cdef Executable executable
    cdef object keep
    cdef Source* sources
    cdef Guard* guards
    cdef Py_ssize_t source_count, guard_count, passed_count

    def __dealloc__(self):
        free(self.sources)
        free(self.guards)

    cdef int run(self, void** arrays, Py_ssize_t count, const double* scalars, Py_ssize_t scalar_count,
                 void* stream) except -1 nogil:
        cdef void* stack[STACK_ARRAYS]
        cdef void** addresses = stack
        cdef Source* source
        cdef Py_ssize_t index
        if count != self.passed_count or scalar_count != self.executable.scalar_count:
            with gil:
                raise ValueError(
                    f"run_plan: the plan takes {self.passed_count} addresses and {self.executable.scalar_count} "
                    f"floats, not {count} and {scalar_count}."
                )
        for index in range(self.guard_count):
            if memcmp(&scalars[self.guards[index].index], &self.guards[index].value, sizeof(double)):
                with gil:
                    raise ValueError(
                        f"run_plan: float {self.guards[index].index} must be {self.guards[index].value}, which the "
                        "plan was compiled for."
                    )
        for index in range(self.source_count):
            source = &self.sources[index]
            if source.index >= 0 and source.alignment:
                if arrays[source.index] == NULL or <uintptr_t>arrays[source.index] & (source.alignment - 1):
                    with gil:
                        raise ValueError(
                            f"run_plan: address {source.index} is null or not a multiple of {source.alignment} bytes."
                        )
        if self.source_count > STACK_ARRAYS:
            addresses = <void**>zeroed(self.source_count, sizeof(void*))
        for index in range(self.source_count):
            source = &self.sources[index]
            addresses[index] = source.data if source.index < 0 else arrays[source.index]
        try:
            self.executable.launch_nogil(addresses, scalars, stream)
        finally:
            if self.source_count > STACK_ARRAYS:
                free(addresses)
        return 0


cdef void* zeroed(size_t count, size_t size) except NULL nogil:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        with gil:
            raise MemoryError
    return memory


cdef PyTypeObject* bound_type = <PyTypeObject*>BoundPlan


cdef object bind_plan(object plan):
    cdef BoundPlan bound = BoundPlan()
    cdef Py_ssize_t index
    if not isinstance(plan, Plan):
        raise TypeError(f"bind_plan: expected a Plan, not {type(plan).__name__}.")
    bound.executable, sources, guards, bound.keep = plan._raw()
    bound.sources = <Source*>zeroed(len(sources), sizeof(Source))
    bound.guards = <Guard*>zeroed(len(guards), sizeof(Guard))
    for index, (address, alignment) in enumerate(sources):
        bound.sources[index].alignment = alignment
        if address is None:
            bound.sources[index].index = bound.passed_count
            bound.passed_count += 1
        else:
            bound.sources[index].index = -1
            bound.sources[index].data = <void*><uintptr_t>address
    for index, (scalar, value) in enumerate(guards):
        bound.guards[index].index, bound.guards[index].value = scalar, value
    bound.source_count, bound.guard_count = len(sources), len(guards)
    return bound


cdef int run_plan(object bound, void** arrays, Py_ssize_t array_count, const double* scalars, Py_ssize_t scalar_count,
                  void* stream) except -1 nogil:
    if (<PyObject*>bound).ob_type != bound_type:
        with gil:
            raise TypeError(f"run_plan: expected the result of bind_plan, not {type(bound).__name__}.")
    return (<BoundPlan>bound).run(arrays, array_count, scalars, scalar_count, stream)
