from libc.stdint cimport uint64_t

# Every handle of the driver (context, stream, event, module, function, graph) and every device address is a void*.

cdef enum:
    MAX_DEVICES = 64

    SUCCESS = 0
    ERROR_OUT_OF_MEMORY = 2
    ERROR_NOT_READY = 600

    STREAM_NON_BLOCKING = 1
    EVENT_DISABLE_TIMING = 2
    CAPTURE_MODE_GLOBAL = 0
    CAPTURE_MODE_THREAD_LOCAL = 1
    CAPTURE_MODE_RELAXED = 2
    SET_CAPTURE_DEPENDENCIES = 1

# cu.MemAlloc is cuMemAlloc, and so on. Each returns a CUresult for check(). They work once require_device() or
# activate() has succeeded; before that, and in a forked child, they return "not initialised".
cdef struct Api:
    int (*Init)(unsigned flags) noexcept nogil
    int (*DriverGetVersion)(int* version) noexcept nogil
    int (*GetErrorName)(int result, const char** name) noexcept nogil
    int (*GetErrorString)(int result, const char** text) noexcept nogil
    int (*DeviceGetCount)(int* count) noexcept nogil
    int (*DeviceGetName)(char* name, int capacity, int device) noexcept nogil
    int (*DeviceGetAttribute)(int* value, int attribute, int device) noexcept nogil
    int (*DeviceTotalMem)(size_t* size, int device) noexcept nogil
    int (*DevicePrimaryCtxRetain)(void** context, int device) noexcept nogil
    int (*CtxGetCurrent)(void** context) noexcept nogil
    int (*CtxSetCurrent)(void* context) noexcept nogil
    int (*CtxGetDevice)(int* device) noexcept nogil
    int (*CtxSynchronize)() noexcept nogil
    int (*PointerGetAttribute)(void* value, int attribute, void* address) noexcept nogil
    int (*MemGetInfo)(size_t* free, size_t* total) noexcept nogil
    int (*MemAlloc)(void** address, size_t size) noexcept nogil
    int (*MemFree)(void* address) noexcept nogil
    int (*MemHostAlloc)(void** address, size_t size, unsigned flags) noexcept nogil
    int (*MemcpyHtoDAsync)(void* target, const void* source, size_t size, void* stream) noexcept nogil
    int (*MemcpyDtoHAsync)(void* target, const void* source, size_t size, void* stream) noexcept nogil
    int (*MemcpyDtoDAsync)(void* target, const void* source, size_t size, void* stream) noexcept nogil
    int (*MemsetD8Async)(void* target, unsigned char value, size_t count, void* stream) noexcept nogil
    int (*MemsetD16Async)(void* target, unsigned short value, size_t count, void* stream) noexcept nogil
    int (*MemsetD32Async)(void* target, unsigned value, size_t count, void* stream) noexcept nogil
    int (*EventCreate)(void** event, unsigned flags) noexcept nogil
    int (*EventDestroy)(void* event) noexcept nogil
    int (*EventRecord)(void* event, void* stream) noexcept nogil
    int (*EventQuery)(void* event) noexcept nogil
    int (*EventSynchronize)(void* event) noexcept nogil
    int (*EventElapsedTime)(float* milliseconds, void* start, void* end) noexcept nogil
    int (*StreamCreate)(void** stream, unsigned flags) noexcept nogil
    int (*StreamDestroy)(void* stream) noexcept nogil
    int (*StreamQuery)(void* stream) noexcept nogil
    int (*StreamSynchronize)(void* stream) noexcept nogil
    int (*StreamWaitEvent)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*StreamGetId)(void* stream, unsigned long long* identity) noexcept nogil
    int (*StreamIsCapturing)(void* stream, int* status) noexcept nogil
    int (*StreamGetCaptureInfo)(void* stream, int* status, uint64_t* identity, void** graph, void*** dependencies,
                                size_t* count) noexcept nogil
    int (*StreamBeginCapture)(void* stream, int mode) noexcept nogil
    int (*StreamEndCapture)(void* stream, void** graph) noexcept nogil
    int (*ThreadExchangeStreamCaptureMode)(int* mode) noexcept nogil
    int (*ModuleLoadData)(void** module, const void* image) noexcept nogil
    int (*ModuleUnload)(void* module) noexcept nogil
    int (*ModuleGetFunction)(void** function, void* module, const char* name) noexcept nogil
    int (*LaunchKernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                        void** extra) noexcept nogil
    int (*GraphCreate)(void** graph, unsigned flags) noexcept nogil
    int (*GraphDestroy)(void* graph) noexcept nogil
    int (*GraphInstantiate)(void** executable, void* graph, unsigned long long flags) noexcept nogil
    int (*GraphLaunch)(void* executable, void* stream) noexcept nogil
    int (*GraphExecDestroy)(void* executable) noexcept nogil
    int (*UserObjectCreate)(void** user_object, void* payload, void (*destroy)(void*) noexcept nogil,
                            unsigned references, unsigned flags) noexcept nogil
    int (*UserObjectRelease)(void* user_object, unsigned references) noexcept nogil
    int (*GraphRetainUserObject)(void* graph, void* user_object, unsigned references, unsigned flags) noexcept nogil
    int (*StreamUpdateCaptureDependencies)(void* stream, void** nodes, size_t count, unsigned flags) noexcept nogil

cdef Api cu

# Raises MemoryError or DriverError unless `result` is SUCCESS.
cdef int check(int result) except -1 nogil

cpdef int require_device() except -1 nogil
cpdef int current_device() except -1 nogil
cpdef int activate(int device) except -1 nogil

# activate(), undone by leave(previous), so that a call on another GPU does not change the caller's current one.
cdef int enter(int device, void** previous) except -1 nogil
cdef void leave(void* previous) noexcept nogil
# For a destructor, on a GPU that has been entered before. It returns what leave() takes.
cdef void* enter_quietly(int device) noexcept nogil

cdef bint is_forked() noexcept nogil

# A stream that any thread can use to follow the work on `stream`. The per-thread default stream has one handle in all
# threads, but the legacy default stream waits for each of them.
cdef inline void* for_any_thread(void* stream) noexcept nogil:
    return NULL if <size_t>stream == 2 else stream

# 1 if `stream` is being captured into a CUDA graph.
cdef int capturing(void* stream) except -1 nogil

# Makes later work on `stream` wait for the work now on `other`, without blocking the host.
cdef int wait_for(void* stream, void* other) except -1 nogil

# Lets this thread allocate and load modules while a capture is under way; pass the result to restore_capture_mode.
cdef int relax_capture_mode() noexcept nogil
cdef void restore_capture_mode(int mode) noexcept nogil

# The handle of a stream given as None, an int or any library's stream object. The default stream is always NULL.
cdef void* as_stream(object stream) except? NULL
