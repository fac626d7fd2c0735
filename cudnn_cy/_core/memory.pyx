"""A caching allocator of device memory, with one pool for each stream and for each capture.

The GIL guards the pools. Dropping a Memory only moves its block to a list and never calls the driver, so it is safe in
the middle of a capture, in a forked child and while the interpreter exits.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from cudnn_cy._core cimport driver
from cudnn_cy._core.driver cimport MAX_DEVICES, check, cu

from cudnn_cy._core import foreign_pools

cdef enum:
    SMALLEST_BLOCK = 512
    # Other libraries cannot ask for our cache back, so it is emptied when it passes this fraction of the GPU.
    CACHE_FRACTION = 8
    MAX_POOLS = 256
    USER_OBJECT_NO_SYNC = 1
    USER_OBJECT_MOVE = 1

cdef dict pools = {}        # stream identity * MAX_DEVICES + device -> Pool
cdef dict captures = {}     # capture identity -> Capture
cdef list retired = []      # blocks that only the driver, which waits for the whole GPU, can safely take back
cdef size_t reserved[MAX_DEVICES]
cdef size_t used[MAX_DEVICES]
cdef size_t cached[MAX_DEVICES]
cdef size_t cache_limit[MAX_DEVICES]


@cython.final
@cython.no_gc
cdef class Block:
    pass


@cython.final
@cython.no_gc
cdef class Pool:
    def __cinit__(self, int device, bint captured):
        self.device = device
        self.captured = captured
        self.free = {}


@cython.final
cdef class Capture:
    """What one CUDA graph refers to."""

    cdef int* finished  # set from a thread of the driver's, which must not take the GIL
    cdef dict values
    cdef dict pools


@cython.final
@cython.no_gc
cdef class Memory:
    """Device memory from the pool."""

    def __init__(self):
        raise TypeError("Memory comes from allocate_bytes().")

    def __dealloc__(self):
        if self.block is not None:
            give_back(self.block)

    @property
    def ptr(self):
        return <uintptr_t>self.data

    cdef int used_on(self, void* stream) except -1:
        cdef void* event
        if self.block is None or (stream == self.stream and stream == NULL):
            return 0
        cdef Capture capture = capture_of(stream)
        if capture is not None:
            if stream != self.stream or self.block.pool not in capture.pools.values():
                capture.values[id(self)] = self
                self.block.lent = True  # the graph may be launched on any stream
        elif stream != self.stream or stream != driver.for_any_thread(stream):
            stream = driver.for_any_thread(stream)
            if self.block.events is None:
                self.block.events = {}
            key = <uintptr_t>stream
            if key not in self.block.events:
                check(cu.EventCreate(&event, driver.EVENT_DISABLE_TIMING))
                self.block.events[key] = <uintptr_t>event
            check(cu.EventRecord(<void*><uintptr_t>self.block.events[key], stream))
        return 0

    cdef void lent_to(self, void* stream) noexcept:
        if self.block is not None and stream != self.stream and not self.consumers_wait:
            self.block.lent = True

    cdef void lent_to_any(self) noexcept:
        if self.block is not None:
            self.block.lent = True

    def record_use(self, stream):
        """Keeps the memory from being reused before the work now on `stream` has finished."""
        cdef void* handle = driver.as_stream(stream)
        cdef void* previous
        driver.enter(self.device, &previous)
        try:
            self.used_on(handle)
        finally:
            driver.leave(previous)


cdef int give_back(Block block) except -1:
    cdef Pool pool = block.pool
    pool.in_use -= 1
    used[pool.device] -= block.size
    if pool.closed or (not pool.captured and block.lent):
        retired.append(block)
    else:
        blocks = pool.free.get(block.size)
        if blocks is None:
            blocks = pool.free.setdefault(block.size, [])
        (<list>blocks).append(block)
        if not pool.captured:
            cached[pool.device] += block.size
    return 0


cdef inline size_t size_class(size_t size) noexcept:
    """Rounds up to one of eight sizes between powers of two, which wastes at most an eighth."""
    cdef size_t step = SMALLEST_BLOCK
    while step << 4 < size:
        step <<= 1
    return (size + step - 1) & ~(step - 1)


cdef Memory allocate(size_t size, int device, void* stream):
    cdef Memory memory = Memory.__new__(Memory)
    cdef void* previous
    if size >> 60:
        raise MemoryError(f"Cannot allocate {size:,} bytes on GPU {device}.")
    driver.enter(device, &previous)
    try:
        if size:
            memory.block = take(pool_for(device, stream), size_class(size), stream)
            memory.data = memory.block.data
    finally:
        driver.leave(previous)
    memory.size = size
    memory.device = device
    memory.stream = stream
    return memory


cdef Pool pool_for(int device, void* stream):
    cdef unsigned long long identity = 0
    cdef dict table = pools
    cdef Capture capture = capture_of(stream)
    if capture is not None:
        table, identity = capture.pools, <uintptr_t>stream
    elif stream != NULL:
        # Unlike its handle, a stream's identity is not reused, and tells apart the per-thread default streams.
        if cu.StreamGetId(stream, &identity) != driver.SUCCESS:
            identity = <uintptr_t>stream
        identity += 1
    key = identity * MAX_DEVICES + device
    pool = table.get(key)
    if pool is None:
        pool = table.setdefault(key, Pool(device, capture is not None))
    return <Pool>pool


cdef Block take(Pool pool, size_t size, void* stream):
    cdef Block block
    cdef list blocks = pool.free.get(size)
    pool.in_use += 1  # first, so that release() keeps the pool
    try:
        # An event from outside a capture cannot be waited for inside it.
        if blocks and not (pool.captured and ((<Block>blocks[-1]).events or (<Block>blocks[-1]).lent)):
            block = blocks.pop()
            if not pool.captured:
                cached[pool.device] -= size
            if block.events:
                for event in block.events.values():
                    check(cu.StreamWaitEvent(stream, <void*><uintptr_t>event, 0))
                destroy_events(block)
        else:
            block = new_block(pool, size)
    except BaseException:
        pool.in_use -= 1
        raise
    used[pool.device] += size
    return block


cdef int destroy_events(Block block) except -1:
    events, block.events = block.events, None
    if events:
        for event in events.values():
            cu.EventDestroy(<void*><uintptr_t>event)
    return 0


cdef int reserve(void** data, size_t size) noexcept:
    cdef int mode, result
    with nogil:
        mode = driver.relax_capture_mode()
        result = cu.MemAlloc(data, size)
        driver.restore_capture_mode(mode)
    return result


cdef void* from_driver(size_t size, bint may_release) except NULL:
    cdef void* data = NULL
    cdef int device, result = reserve(&data, size)
    if result == driver.ERROR_OUT_OF_MEMORY and may_release:
        release(True)
        result = reserve(&data, size)
    if result == driver.ERROR_OUT_OF_MEMORY and may_release and size <= capacity()[1]:
        foreign_pools.release_those_of_others()
        result = reserve(&data, size)
    if result == driver.ERROR_OUT_OF_MEMORY:
        available, total = capacity()
        device = driver.current_device()
        raise MemoryError(
            f"Cannot allocate {size:,} bytes on GPU {device}: {available >> 20:,} of its {total >> 20:,} MiB are free, "
            f"and cudnn-cy is using {used[device] >> 20:,}. options(workspace_limit=) picks engines that need less."
        )
    check(result)
    return data


cdef Block new_block(Pool pool, size_t size):
    cdef Block block = Block.__new__(Block)
    cdef int device = pool.device
    cdef size_t total = 0
    if cache_limit[device] == 0:
        check(cu.DeviceTotalMem(&total, device))
        cache_limit[device] = total // CACHE_FRACTION
    if not pool.captured:  # freeing waits for the GPU, which a capture must not do
        release(cached[device] > cache_limit[device] or len(pools) > MAX_POOLS)
    block.data = from_driver(size, not pool.captured)
    block.size = size
    block.pool = pool
    reserved[device] += size
    return block


cdef list drain(Pool pool):
    lists, pool.free = pool.free, {}
    return [block for blocks in lists.values() for block in blocks]


cdef int release(bint cache_too) except -1:
    """Frees the retired blocks, and the cache if asked."""
    cdef Pool pool
    cdef Block block
    forget_finished_captures()
    if cache_too:
        for key, pool in list(pools.items()):
            for block in drain(pool):
                cached[pool.device] -= block.size
                retired.append(block)
            if pool.in_use == 0:
                pools.pop(key, None)
    while retired:
        free_block(retired.pop())
    return 0


cdef int free_block(Block block) except -1:
    cdef void* previous
    cdef int mode, result
    driver.enter(block.pool.device, &previous)
    reserved[block.pool.device] -= block.size
    with nogil:
        mode = driver.relax_capture_mode()
        result = cu.MemFree(block.data)
        driver.restore_capture_mode(mode)
    destroy_events(block)
    driver.leave(previous)
    return check(result)


cdef void on_graph_destroyed(void* finished) noexcept nogil:
    (<int*>finished)[0] = 1


cdef Capture capture_of(void* stream):
    """The capture that `stream` is part of, or None."""
    cdef int status = 0, result
    cdef uint64_t identity = 0
    cdef void* graph = NULL
    cdef void* token = NULL
    cdef Capture capture
    if stream == NULL:
        return None
    check(cu.StreamGetCaptureInfo(stream, &status, &identity, &graph, NULL, NULL))
    if status == 0:
        return None
    if status != 1:
        raise RuntimeError("The stream's CUDA graph capture was invalidated by an earlier error; end it first.")
    capture = captures.get(identity)
    if capture is not None:
        return capture
    capture = Capture()
    capture.values, capture.pools = {}, {}
    capture.finished = <int*>calloc(1, sizeof(int))
    if capture.finished == NULL:
        raise MemoryError()
    check(cu.UserObjectCreate(&token, capture.finished, on_graph_destroyed, 1, USER_OBJECT_NO_SYNC))
    captures[identity] = capture
    result = cu.GraphRetainUserObject(graph, token, 1, USER_OBJECT_MOVE)
    if result != driver.SUCCESS:
        cu.UserObjectRelease(token, 1)
    check(result)
    return capture


cdef int keep_for_capture(void* stream, object value) except -1:
    cdef Capture capture = capture_of(stream)
    if capture is None:
        return 0
    capture.values[id(value)] = value
    return 1


cdef int forget_finished_captures() except -1:
    cdef Capture capture
    cdef Pool pool
    for identity in list(captures):
        capture = captures.get(identity)  # dropping values runs finalizers, and so lets other threads in
        if capture is not None and capture.finished[0]:
            del captures[identity]
            free(capture.finished)
            for pool in capture.pools.values():
                pool.closed = True
                retired.extend(drain(pool))
            capture.values.clear()
    return 0


cdef int refuse_capture(void* stream) except -1 nogil:
    if driver.capturing(stream):
        with gil:
            raise RuntimeError("Host memory cannot be copied to or from the GPU during a CUDA graph capture.")
    return 0


cdef int upload(void* target, const void* source, size_t size, void* stream) except -1 nogil:
    refuse_capture(stream)
    return check(cu.MemcpyHtoDAsync(target, source, size, stream)) if size else 0


cdef int download(void* target, const void* source, size_t size, void* stream) except -1 nogil:
    refuse_capture(stream)
    if size:
        check(cu.MemcpyDtoHAsync(target, source, size, stream))
    return check(cu.StreamSynchronize(stream))


def allocate_bytes(size, device=None, stream=None):
    """`size` bytes on a GPU, the current one by default, for use on `stream`."""
    if size < 0:
        raise ValueError(f"Cannot allocate {size} bytes.")
    if size >> 60:
        raise MemoryError(f"Cannot allocate {size:,} bytes on a GPU.")
    return allocate(size, driver.current_device() if device is None else device, driver.as_stream(stream))


def keep_alive_for_capture(stream, value):
    """If `stream` is being captured, keeps `value` alive as long as the CUDA graph, and returns True."""
    driver.require_device()
    return keep_for_capture(driver.as_stream(stream), value) != 0


def release_cache():
    """Returns to the driver all memory that no array, plan or CUDA graph is using. Waits for the GPU."""
    release(True)


def capacity():
    """Bytes of the current GPU: (free, in all)."""
    cdef size_t available = 0, total = 0
    cdef void* previous
    driver.enter(driver.current_device(), &previous)
    cdef int result = cu.MemGetInfo(&available, &total)
    driver.leave(previous)
    check(result)
    return available, total


def usage(int device=0):
    """Bytes of one GPU: (in use, reserved from the driver)."""
    if not 0 <= device < MAX_DEVICES:
        raise ValueError(f"There is no GPU {device}.")
    return used[device], reserved[device]
