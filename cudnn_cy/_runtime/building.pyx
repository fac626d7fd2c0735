"""What building a plan needs of the GPU, apart from the caller's streams and from any capture under way on them."""

from cudnn_cy._core cimport driver
from cudnn_cy._core.array cimport ArrayBase
from cudnn_cy._core.driver cimport cu
from cudnn_cy._core.memory cimport download, from_driver, upload

cdef enum:
    TIMED_RUNS = 4


cdef class Stream:
    cdef void* handle

    def __init__(self):
        driver.check(cu.StreamCreate(&self.handle, driver.STREAM_NON_BLOCKING))


cdef list idle_streams = [[] for _ in range(driver.MAX_DEVICES)]


cdef class Workshop:
    """Inside `with`, the device is current and this thread may allocate and compile during a capture."""

    cdef int device, mode
    cdef void* previous
    cdef Stream own

    def __init__(self, int device):
        self.device = device

    def __enter__(self):
        driver.enter(self.device, &self.previous)
        self.mode = driver.relax_capture_mode()
        return self

    def __exit__(self, *exception):
        if self.own is not None:
            idle_streams[self.device].append(self.own)  # never destroyed: the memory pool knows it
            self.own = None
        driver.restore_capture_mode(self.mode)
        driver.leave(self.previous)

    @property
    def stream(self):
        """A stream that nobody else uses meanwhile."""
        if self.own is None:
            self.own = idle_streams[self.device].pop() if idle_streams[self.device] else Stream()
        return <size_t>self.own.handle

    def wait_for(self, ArrayBase array not None):
        if array.view.device != self.device:
            raise ValueError(f"a constant is on GPU {array.view.device}, but the call is on GPU {self.device}")
        array.ready_on(<void*><size_t>self.stream)

    def upload(self, size_t address, bytes content not None):
        upload(<void*>address, <char*>content, len(content), <void*><size_t>self.stream)

    def download(self, size_t address, size_t size):
        content = bytearray(size)
        cdef char* target = content
        cdef void* stream = <void*><size_t>self.stream
        with nogil:
            download(target, <void*>address, size, stream)
        return content

    def tile(self, size_t address, size_t size, bytes pattern not None):
        """Fills memory with repeats of `pattern`."""
        cdef size_t done = min(size, <size_t>len(pattern))
        cdef void* stream = <void*><size_t>self.stream
        upload(<void*>address, <char*>pattern, done, stream)
        while done < size:
            driver.check(cu.MemcpyDtoDAsync(<void*>(address + done), <void*>address, min(done, size - done), stream))
            done *= 2

    def time(self, executable, addresses, scalars):
        """The GPU's seconds for one run. It is timed as a CUDA graph, so that the host's share does not count."""
        cdef void* stream = <void*><size_t>self.stream
        cdef void* graph = NULL
        cdef void* instance = NULL
        cdef void* start = NULL
        cdef void* end = NULL
        cdef float milliseconds = 0
        executable.run(addresses, scalars, self.stream)  # loads its kernels
        try:
            driver.check(cu.StreamBeginCapture(stream, driver.CAPTURE_MODE_RELAXED))
            try:
                for _ in range(TIMED_RUNS):
                    executable.run(addresses, scalars, self.stream)
            finally:
                cu.StreamEndCapture(stream, &graph)
            with nogil:
                driver.check(cu.GraphInstantiate(&instance, graph, 0))
                driver.check(cu.EventCreate(&start, 0))
                driver.check(cu.EventCreate(&end, 0))
                driver.check(cu.GraphLaunch(instance, stream))
                driver.check(cu.EventRecord(start, stream))
                driver.check(cu.GraphLaunch(instance, stream))
                driver.check(cu.EventRecord(end, stream))
                driver.check(cu.EventSynchronize(end))
                driver.check(cu.EventElapsedTime(&milliseconds, start, end))
        finally:
            cu.StreamSynchronize(stream)
            if end != NULL:
                cu.EventDestroy(end)
            if start != NULL:
                cu.EventDestroy(start)
            if instance != NULL:
                cu.GraphExecDestroy(instance)
            if graph != NULL:
                cu.GraphDestroy(graph)
        return milliseconds / 1000.0 / <int>TIMED_RUNS

    def finish(self):
        """Waits for the stream."""
        cdef void* handle = NULL if self.own is None else self.own.handle
        if handle != NULL:
            with nogil:
                driver.check(cu.StreamSynchronize(handle))


cdef class Allocation:
    """Memory of the current GPU that any stream may use. Freeing it waits for the GPU."""

    cdef void* data
    cdef int device

    def __init__(self, size_t size):
        if size:
            self.device = driver.current_device()
            self.data = from_driver(size, True)

    def __dealloc__(self):
        cdef int mode
        cdef void* previous
        if self.data != NULL:
            previous, mode = driver.enter_quietly(self.device), driver.relax_capture_mode()
            cu.MemFree(self.data)
            driver.restore_capture_mode(mode)
            driver.leave(previous)

    @property
    def ptr(self):
        return <size_t>self.data
