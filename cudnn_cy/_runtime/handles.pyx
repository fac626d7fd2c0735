"""One cuDNN handle for each thread and GPU.

A thread that ends leaves its handles to the next one. None is ever destroyed: cudnnDestroy waits for the whole GPU, and
is not safe during another thread's capture or while the process exits.
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

from cudnn_cy._core cimport driver
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

from cudnn_cy.bindings.descriptors import Handle

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned pthread_key_t
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_key_create(pthread_key_t* key, void (*destroy)(void*) noexcept nogil)
    void* pthread_getspecific(pthread_key_t key)
    int pthread_setspecific(pthread_key_t key, const void* value)
    int pthread_mutex_init(pthread_mutex_t* mutex, const void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef struct Held:
    cudnnHandle_t handle
    void* stream
    bint lent       # `stream` may be out of date
    int device
    Held* next      # of the same thread, or among the spare ones

cdef pthread_key_t mine
cdef pthread_mutex_t mutex
cdef Held* spare = NULL
cdef Py_ssize_t created = 0


cdef void on_thread_exit(void* first) noexcept nogil:
    global spare
    cdef Held* last = <Held*>first
    while last.next != NULL:
        last = last.next
    pthread_mutex_lock(&mutex)
    last.next = spare
    spare = <Held*>first
    pthread_mutex_unlock(&mutex)


if pthread_mutex_init(&mutex, NULL) or pthread_key_create(&mine, on_thread_exit):
    raise OSError("The process has no thread-local storage left.")


cdef Held* take_spare(int device) noexcept nogil:
    cdef Held** link = &spare
    pthread_mutex_lock(&mutex)
    while link[0] != NULL and link[0].device != device:
        link = &link[0].next
    cdef Held* found = link[0]
    if found != NULL:
        link[0] = found.next
    pthread_mutex_unlock(&mutex)
    return found


cdef Held* create(int device) except NULL nogil:
    global created
    cdef Held* held = <Held*>calloc(1, sizeof(Held))
    if held == NULL:
        with gil:
            raise MemoryError
    cdef int mode = driver.relax_capture_mode()
    cdef capi.cudnnStatus_t status = capi.cudnnCreate(&held.handle)
    driver.restore_capture_mode(mode)
    if status != capi.CUDNN_STATUS_SUCCESS:
        free(held)
        check_status(status)
    held.device = device
    pthread_mutex_lock(&mutex)
    created += 1
    pthread_mutex_unlock(&mutex)
    return held


cdef inline Held* held_for(int device) except NULL nogil:
    cdef Held* first = <Held*>pthread_getspecific(mine)
    cdef Held* held = first
    while held != NULL and held.device != device:
        held = held.next
    if held == NULL:
        held = take_spare(device)
        if held == NULL:
            held = create(device)
        held.next = first
        pthread_setspecific(mine, held)
    return held


cdef inline int set_stream(Held* held, void* stream) except -1 nogil:
    cdef int mode
    cdef capi.cudnnStatus_t status
    if held.lent:
        check_status(capi.cudnnGetStream(held.handle, <capi.cudaStream_t*>&held.stream))
    if held.stream != stream:
        mode = driver.relax_capture_mode()  # cuDNN may make helper streams of the same priority
        status = capi.cudnnSetStream(held.handle, <capi.cudaStream_t>stream)
        driver.restore_capture_mode(mode)
        check_status(status)
        held.stream = stream
    return 0


cdef cudnnHandle_t handle_on(int device, void* stream) except NULL nogil:
    cdef Held* held = held_for(device)
    set_stream(held, stream)
    return held.handle


cdef cudnnHandle_t lend_handle(int device, void* stream) except NULL nogil:
    cdef Held* held = held_for(device)
    held.lent = True
    set_stream(held, stream)
    return held.handle


def current_handle(int device):
    """This thread's handle for a GPU, borrowed, and set to the default stream, which the borrower must not change."""
    cdef void* previous
    cdef cudnnHandle_t handle
    driver.enter(device, &previous)
    try:
        with nogil:
            handle = handle_on(device, NULL)
    finally:
        driver.leave(previous)
    return Handle.from_ptr(<uintptr_t>handle)


def handle_count():
    """How many handles exist, in use or spare."""
    return created
