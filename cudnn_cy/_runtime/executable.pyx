"""Runs the steps of a compiled program on raw addresses."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from cudnn_cy._core cimport driver
from cudnn_cy._core.driver cimport cu
from cudnn_cy._core.memory cimport Memory, allocate, keep_for_capture
from cudnn_cy._runtime.handles cimport handle_on
from cudnn_cy._runtime.steps cimport ABSOLUTE, ARENA, FIRST_ARRAY, KEY, SCALARS, Frame, HostScalar, Launch

cdef enum:
    STACK_WORDS = 256


cdef void* zeroed(size_t size) except NULL nogil:
    cdef void* memory = calloc(size + 1, 1)
    if memory == NULL:
        with gil:
            raise MemoryError
    return memory


cdef double* doubles(values) except NULL:
    cdef double* numbers = <double*>zeroed(len(values) * sizeof(double))
    try:
        for index, value in enumerate(values):
            numbers[index] = value
    except BaseException:
        free(numbers)
        raise
    return numbers


cdef set last_nodes(void* stream):
    """The nodes of the graph under capture that the stream's next work would follow."""
    cdef int status
    cdef void** nodes = NULL
    cdef size_t index, count = 0
    driver.check(cu.StreamGetCaptureInfo(stream, &status, NULL, NULL, &nodes, &count))
    return {<uintptr_t>nodes[index] for index in range(count)}


cdef int follow(void* stream, set nodes) except -1:
    cdef void** handles = <void**>zeroed(len(nodes) * sizeof(void*))
    for index, node in enumerate(sorted(nodes)):
        handles[index] = <void*><uintptr_t>node
    cdef int result = cu.StreamUpdateCaptureDependencies(stream, handles, len(nodes), driver.SET_CAPTURE_DEPENDENCIES)
    free(handles)
    return driver.check(result)


cdef int capture_branches(tuple steps, predecessors, Frame* frame) except -1:
    cdef Launch step
    cdef set start = last_nodes(frame.stream), loose = set(start)
    cdef list ends = []
    try:
        for step, before in zip(steps, predecessors):
            nodes = set().union(*[ends[index] for index in before]) if before else start
            follow(frame.stream, nodes)
            with nogil:
                step.run(frame)
            ends.append(last_nodes(frame.stream))
            loose = loose - nodes | ends[-1]
    finally:  # whatever the stream does next comes after every branch
        follow(frame.stream, loose)
    return 0


@cython.final
cdef class Executable:
    """Steps in order. It holds nothing of a call, so any number of threads may run it at once.

    `derive` maps the tuple of a call's floats to further floats, which the steps find after them. `keep` is what the
    steps point to. `predecessors` has the indices of the steps that each must wait for: in a CUDA graph, which can hold
    such branches, the others may run beside it.
    """

    def __init__(self, int device, steps, size_t arena_size, Py_ssize_t array_count, Py_ssize_t scalar_count,
                 derive=None, keep=None, predecessors=None):
        self.device = device
        self.steps = tuple(steps)
        self.arena_size = arena_size
        self.array_count = array_count
        self.scalar_count = scalar_count
        self.derive = derive
        self.keep = keep
        self.predecessors = predecessors
        self.needs_python = arena_size != 0 or derive is not None
        self.step_pointers = <void**>zeroed(len(self.steps) * sizeof(void*))
        for index, step in enumerate(self.steps):
            if not isinstance(step, Launch):
                raise TypeError(f"Expected a Launch, not {type(step).__name__}.")
            self.step_pointers[index] = <void*>step
        self.step_count = len(self.steps)

    def __dealloc__(self):
        free(self.step_pointers)

    cdef int queue(self, void** arrays, const double* scalars, Py_ssize_t count, void* arena, void* key,
                   void* stream, bint branches) except -1 nogil:
        cdef void* stack[STACK_WORDS]
        cdef Py_ssize_t index
        cdef size_t size = (FIRST_ARRAY + self.array_count) * sizeof(void*) + count * sizeof(HostScalar)
        cdef Frame frame
        frame.handle = handle_on(self.device, stream)
        frame.stream = stream
        frame.bases = stack
        if size > sizeof(stack):
            frame.bases = <void**>zeroed(size)
        cdef HostScalar* host = <HostScalar*>&frame.bases[FIRST_ARRAY + self.array_count]
        frame.bases[<int>ABSOLUTE] = NULL
        frame.bases[<int>ARENA] = arena
        frame.bases[<int>SCALARS] = host
        frame.bases[<int>KEY] = key
        memcpy(&frame.bases[<int>FIRST_ARRAY], arrays, self.array_count * sizeof(void*))
        for index in range(count):
            host[index].wide = scalars[index]
            host[index].narrow = <float>scalars[index]
        try:
            if branches:
                with gil:
                    capture_branches(self.steps, self.predecessors, &frame)
            else:
                for index in range(self.step_count):
                    (<Launch>self.step_pointers[index]).run(&frame)
        finally:
            if size > sizeof(stack):
                free(frame.bases)
        return 0

    cdef int launch(self, void** arrays, const double* scalars, void* key, void* stream) except -1:
        cdef Memory arena
        cdef void* arena_data = NULL
        cdef double* derived = NULL
        cdef Py_ssize_t index, count = self.scalar_count
        cdef int mode = -1
        cdef bint branches
        if self.arena_size:
            arena = allocate(self.arena_size, self.device, stream)
            arena_data = arena.data
        if self.derive is not None:
            given = tuple([scalars[index] for index in range(count)])
            given += tuple(self.derive(given))
            count = len(given)
            scalars = derived = doubles(given)
        try:
            if stream != NULL and keep_for_capture(stream, self):
                mode = driver.relax_capture_mode()  # cuDNN loads kernels on their first use
            branches = mode != -1 and self.predecessors is not None
            with nogil:
                self.queue(arrays, scalars, count, arena_data, key, stream, branches)
        finally:
            if mode != -1:
                driver.restore_capture_mode(mode)
            free(derived)
        return 0

    cdef int launch_nogil(self, void** arrays, const double* scalars, void* stream) except -1 nogil:
        cdef void* previous
        driver.enter(self.device, &previous)
        try:
            if self.needs_python or driver.capturing(stream):
                with gil:
                    self.launch(arrays, scalars, NULL, stream)
            else:
                self.queue(arrays, scalars, self.scalar_count, NULL, NULL, stream, False)
        finally:
            driver.leave(previous)
        return 0

    def run(self, addresses, scalars=(), stream=None):
        """Queues the steps on `stream`. `addresses` are those of the inputs, then of the outputs."""
        cdef void* handle = driver.as_stream(stream)
        cdef void** arrays = NULL
        if len(addresses) != self.array_count or len(scalars) != self.scalar_count:
            raise ValueError(
                f"Expected {self.array_count} addresses and {self.scalar_count} floats, "
                f"not {len(addresses)} and {len(scalars)}."
            )
        cdef double* numbers = doubles(scalars)
        try:
            arrays = <void**>zeroed(self.array_count * sizeof(void*))
            for index, address in enumerate(addresses):
                arrays[index] = <void*><uintptr_t>address
            with nogil:
                self.launch_nogil(arrays, numbers, handle)
        finally:
            free(arrays)
            free(numbers)
