"""The CUDA driver API, opened on first use."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from cudnn_cy._core.errors import DriverError, NoDeviceError

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

cdef enum:
    ERROR_NOT_INITIALIZED = 3
    ERROR_STUB_LIBRARY = 34
    ERROR_NO_DEVICE = 100
    ERROR_NOT_FOUND = 500
    ATTRIBUTE_MULTIPROCESSORS = 16
    ATTRIBUTE_CAPABILITY_MAJOR = 75
    ATTRIBUTE_CAPABILITY_MINOR = 76

# In the order of the fields of Api.
cdef list SYMBOLS = b"""
    cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString
    cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain
    cuCtxGetCurrent cuCtxSetCurrent cuCtxGetDevice cuCtxSynchronize
    cuPointerGetAttribute cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD8Async cuMemsetD16Async cuMemsetD32Async
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime
    cuStreamCreate cuStreamDestroy_v2 cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuStreamGetId
    cuStreamIsCapturing cuStreamGetCaptureInfo_v2 cuStreamBeginCapture_v2 cuStreamEndCapture
    cuThreadExchangeStreamCaptureMode
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel
    cuGraphCreate cuGraphDestroy cuGraphInstantiateWithFlags cuGraphLaunch cuGraphExecDestroy
    cuUserObjectCreate cuUserObjectRelease cuGraphRetainUserObject cuStreamUpdateCaptureDependencies
""".split()

cdef str FORKED = (
    "CUDA was initialised before this process was forked, and cannot be used in the child. Start processes with "
    "multiprocessing's 'spawn' or 'forkserver' method, or fork before the first use of the GPU."
)

cdef bint opened = False
cdef bint forked = False
cdef int devices = 0  # above zero once the driver works
cdef void* contexts[MAX_DEVICES]


cdef int not_initialized() noexcept nogil:
    return ERROR_NOT_INITIALIZED


cdef int not_found() noexcept nogil:
    return ERROR_NOT_FOUND


cdef void disconnect() noexcept nogil:
    cdef size_t i
    for i in range(sizeof(Api) // sizeof(void*)):
        (<void**>&cu)[i] = <void*>not_initialized


cdef void after_fork() noexcept nogil:
    global devices, forked
    if devices:
        devices = 0
        forked = True
        disconnect()


assert len(SYMBOLS) * sizeof(void*) == sizeof(Api)
disconnect()
pthread_atfork(NULL, NULL, after_fork)


cdef str open_driver():
    """Fills `cu`; returns why it could not, or None."""
    global opened
    cdef void* library
    cdef void* function
    cdef Py_ssize_t i
    if opened:
        return None
    library = dlopen(b"libcuda.so.1", RTLD_NOW)
    if library == NULL:
        return f"There is no NVIDIA driver on this machine ({dlerror().decode(errors='replace')})."
    for i in range(len(SYMBOLS)):
        function = dlsym(library, <bytes>SYMBOLS[i])
        (<void**>&cu)[i] = function if function != NULL else <void*>not_found
    opened = True
    return None


cdef str initialize():
    """Starts the driver; returns why there is no GPU, or None."""
    global devices
    cdef int result, count = 0
    if devices:
        return None
    if forked:
        return FORKED
    problem = open_driver()
    if problem is not None:
        return problem
    with nogil:
        result = cu.Init(0)
        if result == SUCCESS:
            result = cu.DeviceGetCount(&count)
    if result == ERROR_STUB_LIBRARY:
        return "The libcuda.so.1 that was loaded is NVIDIA's stub, not a driver: it can plan, but run nothing."
    if result == ERROR_NOT_INITIALIZED:  # another library started CUDA in the parent
        return f"The CUDA driver did not start. The usual cause: {FORKED}"
    if result == ERROR_NO_DEVICE or (result == SUCCESS and count == 0):
        return "The NVIDIA driver found no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    if result != SUCCESS:
        return f"The CUDA driver did not start: {describe(result)}."
    devices = min(count, <int>MAX_DEVICES)
    return None


cdef str describe(int result):
    cdef const char* name = NULL
    cdef const char* text = NULL
    if cu.GetErrorName(result, &name) != SUCCESS or cu.GetErrorString(result, &text) != SUCCESS:
        return f"CUDA error {result}"
    return f"{text.decode()} ({name.decode()})"


cdef int fail(int result) except -1:
    if forked:
        raise NoDeviceError(FORKED)
    if result == ERROR_OUT_OF_MEMORY:
        raise MemoryError("The GPU is out of memory.")
    raise DriverError(f"The CUDA driver reported: {describe(result)}", result)


cdef int check(int result) except -1 nogil:
    if result != SUCCESS:
        with gil:
            fail(result)
    return 0


cdef int start() except -1:
    problem = initialize()
    if problem is not None:
        raise NoDeviceError(problem)
    return 0


cpdef int require_device() except -1 nogil:
    """Raises NoDeviceError, with the reason, unless this process can use a GPU."""
    if devices == 0:
        with gil:
            start()
    return 0


def device_count():
    """How many GPUs this process can use; 0 if there is no driver."""
    initialize()
    return devices


def is_loadable():
    """Whether a libcuda.so.1 loads. NVIDIA's stub counts: cuDNN needs no more than that to plan."""
    return open_driver() is None


def version():
    """The newest CUDA that the driver supports, such as 12080; 0 if there is no driver."""
    cdef int value = 0
    return value if open_driver() is None and cu.DriverGetVersion(&value) == SUCCESS else 0


cpdef int current_device() except -1 nogil:
    """The GPU of this thread's current context; 0 if it has none."""
    cdef int device = 0
    require_device()
    return device if cu.CtxGetDevice(&device) == SUCCESS else 0


cdef int no_such_device(int device) except -1:
    raise ValueError(f"There is no GPU {device}: this process sees {devices}, numbered from 0.")


cdef int check_ordinal(int device) except -1 nogil:
    require_device()
    if device < 0 or device >= devices:
        with gil:
            no_such_device(device)
    return 0


cdef int enter(int device, void** previous) except -1 nogil:
    cdef void* context = NULL
    if device < 0 or device >= devices or contexts[device] == NULL:
        check_ordinal(device)
        check(cu.DevicePrimaryCtxRetain(&context, device))
        contexts[device] = context
    previous[0] = NULL
    cu.CtxGetCurrent(&context)
    if context != contexts[device]:
        check(cu.CtxSetCurrent(contexts[device]))
        previous[0] = context if context != NULL else <void*>&contexts
    return 0


cdef void leave(void* previous) noexcept nogil:
    if previous != NULL:
        cu.CtxSetCurrent(NULL if previous == <void*>&contexts else previous)


cdef void* enter_quietly(int device) noexcept nogil:
    cdef void* context = NULL
    cu.CtxGetCurrent(&context)
    if context == contexts[device] or cu.CtxSetCurrent(contexts[device]) != SUCCESS:
        return NULL
    return context if context != NULL else <void*>&contexts


cdef bint is_forked() noexcept nogil:
    return forked


cpdef int activate(int device) except -1 nogil:
    """Makes the primary context of `device` current on this thread."""
    cdef void* previous
    return enter(device, &previous)


cdef int capturing(void* stream) except -1 nogil:
    cdef int status = 0
    if stream == NULL:  # the default stream cannot be captured
        return 0
    check(cu.StreamIsCapturing(stream, &status))
    return status != 0


cdef int wait_for(void* stream, void* other) except -1 nogil:
    cdef void* event
    cdef int result
    if stream == other:
        return 0
    check(cu.EventCreate(&event, EVENT_DISABLE_TIMING))
    result = cu.EventRecord(event, other)
    if result == SUCCESS:
        result = cu.StreamWaitEvent(stream, event, 0)
    cu.EventDestroy(event)
    return check(result)


cdef int relax_capture_mode() noexcept nogil:
    cdef int mode = CAPTURE_MODE_RELAXED
    cu.ThreadExchangeStreamCaptureMode(&mode)
    return mode


cdef void restore_capture_mode(int mode) noexcept nogil:
    cu.ThreadExchangeStreamCaptureMode(&mode)


cdef void* as_stream(object stream) except? NULL:
    if stream is None:
        return NULL
    if isinstance(stream, int):
        handle = stream
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream"):  # PyTorch
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr") and hasattr(stream, "synchronize"):  # CuPy
        handle = stream.ptr
    elif hasattr(stream, "handle") and hasattr(stream, "synchronize"):  # Numba
        handle = int(getattr(stream.handle, "value", stream.handle) or 0)
    else:
        raise TypeError(f"A stream must be a CUDA stream object or its handle as an int, not {type(stream).__name__}.")
    # 0, 1 and 2 are the default streams; any other handle is an address, and none lies in the first page.
    if isinstance(handle, bool) or not (0 <= handle <= 2 or 4096 <= handle < 2 ** 63):
        raise ValueError(f"{handle} is not the handle of a CUDA stream.")
    return NULL if handle == 1 else <void*><uintptr_t>handle


def stream_handle(stream):
    """The handle of any library's stream as an int; 0 for the default stream."""
    return <uintptr_t>as_stream(stream)


def synchronize(stream=None):
    """Waits for the work on `stream`, or with None for all work on the current GPU."""
    cdef void* handle = as_stream(stream)
    cdef bint everything = stream is None
    cdef int result
    cdef void* previous
    enter(current_device(), &previous)
    with nogil:
        result = cu.CtxSynchronize() if everything else cu.StreamSynchronize(handle)
    leave(previous)
    check(result)


cdef int attribute(int which, int device) except? -1:
    cdef int value = 0
    check_ordinal(device)
    check(cu.DeviceGetAttribute(&value, which, device))
    return value


def compute_capability(int device):
    """(major, minor) of a GPU."""
    return attribute(ATTRIBUTE_CAPABILITY_MAJOR, device), attribute(ATTRIBUTE_CAPABILITY_MINOR, device)


def multiprocessor_count(int device):
    return attribute(ATTRIBUTE_MULTIPROCESSORS, device)


def device_name(int device):
    cdef char name[256]
    check_ordinal(device)
    check(cu.DeviceGetName(name, sizeof(name), device))
    return name.decode()


def total_memory(int device):
    """A GPU's memory in bytes."""
    cdef size_t size = 0
    check_ordinal(device)
    check(cu.DeviceTotalMem(&size, device))
    return size
