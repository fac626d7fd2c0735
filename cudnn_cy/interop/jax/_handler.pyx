"""The handler that XLA calls through its foreign function interface. It queues a plan on XLA's stream, with no GIL.

The structs follow xla/ffi/api/c_api.h, whose fields are only ever added at the end.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.stdlib cimport free, malloc

from cudnn_cy._core cimport driver, mailbox
from cudnn_cy._runtime.executable cimport Executable

cdef extern from "Python.h":
    """
    /* An exception lives in its thread's state, which a thread of XLA's would lose whenever it drops the GIL. */
    static void keep_thread_state(void) {
        if (PyGILState_GetThisThreadState() == NULL) {
            PyGILState_Ensure();
            PyEval_SaveThread();
        }
    }
    static int raise_pending(void) { return -1; }
    """
    void keep_thread_state() noexcept nogil
    int raise_pending() except -1

cdef enum:
    NEWEST_MINOR = 4  # of the interface's versions that these structs were compared with
    BUCKETS = 1024
    METADATA_EXTENSION = 1
    FAILED_PRECONDITION = 9
    CREATE_ERROR = 0, GET_STREAM = 4, GET_DEVICE = 17  # places among the API's functions

cdef struct Extension:
    size_t size
    int kind
    Extension* next
    Metadata* metadata  # if it is of that kind

cdef struct Header:
    size_t size
    Extension* extension

cdef struct Version:
    Header header
    int major, minor

cdef struct Metadata:
    size_t size
    Version version
    uint32_t traits

ctypedef void* (*ApiFunction)(void* arguments) noexcept nogil

cdef struct Api:
    Header header
    Version version
    void* internal
    ApiFunction functions[18]

cdef struct Buffer:
    Header header
    int dtype
    void* data

cdef struct Buffers:
    Header header
    int64_t count
    int* kinds
    Buffer** items

cdef struct Attributes:
    Header header
    int64_t count
    int* kinds
    void** names
    void** items  # in the order of their names: numbers, token

cdef struct ScalarAttribute:
    int dtype
    int64_t* value

cdef struct ArrayAttribute:
    int dtype
    size_t count
    double* values

cdef struct Frame:
    Header header
    Api* api
    void* context
    int stage
    Buffers arguments, results
    Attributes attributes

cdef struct ErrorRequest:
    Header header
    const char* message
    int code

cdef struct StreamRequest:
    Header header
    void* context
    void* stream

cdef struct DeviceRequest:
    Header header
    void* context
    int32_t device

# `run`, for a caller that handles the exception itself: Cython has no `except` without the GIL.
ctypedef int (*QuietRun)(Frame* frame, void** error) noexcept nogil

# Entries are added at the head of a bucket and never removed, since XLA may keep a program for ever.
cdef struct Entry:
    int64_t token
    int device
    void* executable
    Entry* next

cdef Entry* buckets[BUCKETS]
cdef dict compilers = {}  # by token: what compiles it for a GPU, and its first executable
cdef list executables = []


def capsule():
    return PyCapsule_New(<void*>handle, NULL, NULL)


def find(int64_t token):
    return compilers.get(token, (None, None))[1]


def register(int64_t token, compile, int device):
    executable = add(token, compile(device))
    return compilers.setdefault(token, (compile, executable))[1]


cdef Executable add(int64_t token, Executable executable):
    cdef Entry* entry = <Entry*>malloc(sizeof(Entry))
    if entry == NULL:
        raise MemoryError
    executables.append(executable)
    entry[0] = Entry(token, executable.device, <void*>executable, buckets[token & (BUCKETS - 1)])
    buckets[token & (BUCKETS - 1)] = entry
    return executable


cdef void* executable_of(int64_t token, int device) except NULL nogil:
    cdef Entry* entry = buckets[token & (BUCKETS - 1)]
    while entry != NULL and (entry.token != token or entry.device != device):
        entry = entry.next
    if entry != NULL:
        return entry.executable
    with gil:
        if token not in compilers:
            raise ValueError("this process has not traced the call that the program holds. Trace the function here.")
        compile, first = compilers[token]
        made = compile(device)
        if made.arena_size > first.arena_size:
            raise ValueError(f"GPU {device} needs more memory for it than GPU {first.device}, where it was traced.")
        add(token, made)
        return <void*>made


cdef int run(Frame* frame, void** error) except -1 nogil:
    """`error` gets one that XLA itself reports."""
    cdef StreamRequest stream = StreamRequest(Header(sizeof(StreamRequest), NULL), frame.context, NULL)
    cdef DeviceRequest device = DeviceRequest(Header(sizeof(DeviceRequest), NULL), frame.context, 0)
    cdef ArrayAttribute* numbers = <ArrayAttribute*>frame.attributes.items[0]
    cdef int64_t index, inputs = frame.arguments.count, outputs = frame.results.count - 1
    cdef void* previous
    error[0] = frame.api.functions[<int>GET_DEVICE](&device)
    if error[0] != NULL:
        return 0
    cdef void* executable = executable_of((<ScalarAttribute*>frame.attributes.items[1]).value[0], device.device)
    error[0] = frame.api.functions[<int>GET_STREAM](&stream)
    if error[0] != NULL:
        return 0
    if mailbox.has_report():
        with gil:
            mailbox.check()
    cdef void** arrays = <void**>malloc((inputs + outputs + 1) * sizeof(void*))
    if arrays == NULL:
        with gil:
            raise MemoryError
    for index in range(inputs):
        arrays[index] = frame.arguments.items[index].data
    for index in range(outputs + 1):
        arrays[inputs + index] = frame.results.items[index].data
    try:
        driver.enter(device.device, &previous)
        try:
            (<Executable>executable).queue(
                arrays, numbers.values, numbers.count, arrays[inputs + outputs], NULL, stream.stream, False
            )
        finally:
            driver.leave(previous)
    finally:
        free(arrays)
    return 0


cdef void* pending_error(Frame* frame) noexcept with gil:
    cdef ErrorRequest request = ErrorRequest(Header(sizeof(ErrorRequest), NULL), NULL, FAILED_PRECONDITION)
    try:
        raise_pending()
    except BaseException as error:
        message = f"cudnn_cy: {type(error).__name__}: {error}".encode()
    request.message = message
    return frame.api.functions[<int>CREATE_ERROR](&request)


cdef void* handle(Frame* frame) noexcept nogil:
    cdef Extension* extension = frame.header.extension
    cdef void* error = NULL
    if extension != NULL and extension.kind == METADATA_EXTENSION:
        extension.metadata.version.major, extension.metadata.traits = 0, 0
        extension.metadata.version.minor = min(frame.api.version.minor, NEWEST_MINOR)
        return NULL
    keep_thread_state()
    return pending_error(frame) if (<QuietRun><void*>run)(frame, &error) == -1 else error
