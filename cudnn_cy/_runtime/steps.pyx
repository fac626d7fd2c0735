"""The kinds of step. Each is given its addresses as (base, offset) pairs, and queues its work without the GIL."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cudnn_cy._core cimport driver
from cudnn_cy._core.driver cimport cu
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.capi cimport check_status

cdef enum:
    MAX_KERNEL_WORDS = 512
    MAX_KERNEL_BYTES = 8 * MAX_KERNEL_WORDS

BASE_ABSOLUTE, BASE_ARENA, BASE_SCALARS, BASE_KEY, BASE_FIRST_ARRAY = ABSOLUTE, ARENA, SCALARS, KEY, FIRST_ARRAY

cdef HostScalar ONE = HostScalar(1, 1), ZERO = HostScalar(0, 0)


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef class Launch:
    def __init__(self, addresses, keep=None):
        self.count = len(addresses)
        self.addresses = <Address*>zeroed(self.count, sizeof(Address))
        for index, (base, offset) in enumerate(addresses):
            self.addresses[index] = Address(base, offset)
        self.keep = keep

    def __dealloc__(self):
        PyMem_Free(self.addresses)

    cdef int run(self, Frame* frame) except -1 nogil:
        return 0


cdef class PlanLock:
    """An execution plan serves one thread at a time, and may be part of many steps."""

    cdef PyThread_type_lock lock

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)


cdef class BackendLaunch(Launch):
    """One execution plan. The addresses are those of `uids`, then the workspace."""

    def __init__(self, plan, PlanLock lock not None, uids, addresses):
        Launch.__init__(self, addresses, (plan, lock))
        self.plan = <void*><size_t>plan.ptr
        self.lock = lock.lock
        self.uids = <int64_t*>zeroed(len(uids), sizeof(int64_t))
        for index, uid in enumerate(uids):
            self.uids[index] = uid
        self.packed = <void**>zeroed(self.count, sizeof(void*))

    def __dealloc__(self):
        if self.pack != NULL:
            capi.cudnnBackendDestroyDescriptor(self.pack)
        PyMem_Free(self.packed)
        PyMem_Free(self.uids)

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef capi.cudnnStatus_t status = capi.CUDNN_STATUS_SUCCESS
        cdef Py_ssize_t index
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        # A finalized variant pack cannot be changed, but a loop's addresses seldom change either.
        cdef bint same = self.pack != NULL
        for index in range(self.count):
            same &= self.packed[index] == at(self, frame, index)
            self.packed[index] = at(self, frame, index)
        if not same:
            status = repack(&self.pack, self.uids, self.packed, self.count - 1)
        if status == capi.CUDNN_STATUS_SUCCESS:
            status = capi.cudnnBackendExecute(frame.handle, self.plan, self.pack)
        PyThread_release_lock(self.lock)
        return check_status(status)


cdef capi.cudnnStatus_t repack(void** pack, int64_t* uids, void** pointers, Py_ssize_t count) noexcept nogil:
    """Replaces `pack`, which is NULL after a failure."""
    cdef void* made = NULL
    cdef capi.cudnnStatus_t status = capi.cudnnBackendCreateDescriptor(
        capi.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &made
    )
    if pack[0] != NULL:
        capi.cudnnBackendDestroyDescriptor(pack[0])
    if status == capi.CUDNN_STATUS_SUCCESS:
        status = fill(made, uids, pointers, count)
        if status != capi.CUDNN_STATUS_SUCCESS:
            capi.cudnnBackendDestroyDescriptor(made)
    pack[0] = made if status == capi.CUDNN_STATUS_SUCCESS else NULL
    return status


cdef inline capi.cudnnStatus_t fill(void* pack, int64_t* uids, void** pointers, Py_ssize_t count) noexcept nogil:
    cdef capi.cudnnStatus_t status = capi.cudnnBackendSetAttribute(
        pack, capi.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, capi.CUDNN_TYPE_INT64, count, uids
    )
    if status == capi.CUDNN_STATUS_SUCCESS:
        status = capi.cudnnBackendSetAttribute(
            pack, capi.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, capi.CUDNN_TYPE_VOID_PTR, count, pointers
        )
    if status == capi.CUDNN_STATUS_SUCCESS:
        status = capi.cudnnBackendSetAttribute(
            pack, capi.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, capi.CUDNN_TYPE_VOID_PTR, 1, &pointers[count]
        )
    return capi.cudnnBackendFinalize(pack) if status == capi.CUDNN_STATUS_SUCCESS else status


cdef class Module:
    """A function of a cubin, loaded on the current GPU."""

    cdef void* module
    cdef void* function
    cdef int device

    def __init__(self, bytes cubin not None, str name not None):
        self.device = driver.current_device()
        cdef bytes symbol = name.encode()
        cdef int mode = driver.relax_capture_mode()
        try:
            driver.check(cu.ModuleLoadData(&self.module, <char*>cubin))
            driver.check(cu.ModuleGetFunction(&self.function, self.module, symbol))
        finally:
            driver.restore_capture_mode(mode)

    def __dealloc__(self):
        cdef int mode
        cdef void* previous
        if self.module != NULL:
            previous, mode = driver.enter_quietly(self.device), driver.relax_capture_mode()
            cu.ModuleUnload(self.module)  # waits for launches that are still queued
            driver.restore_capture_mode(mode)
            driver.leave(previous)


cdef class KernelLaunch(Launch):
    """One launch of a kernel with one struct parameter: eight bytes for each address, then `constants`.

    For an address among the host scalars, the eight bytes are those that it points to.
    """

    def __init__(self, Module kernel not None, unsigned blocks, threads, addresses, bytes constants not None):
        Launch.__init__(self, addresses, kernel)
        if 8 * self.count + len(constants) > MAX_KERNEL_BYTES:
            raise ValueError(f"a kernel takes at most {<int>MAX_KERNEL_BYTES} bytes of arguments")
        self.function = kernel.function
        self.blocks = blocks
        self.threads_x, self.threads_y = threads
        self.constants = constants
        self.constants_data = constants
        self.constants_size = len(constants)

    cdef int run(self, Frame* frame) except -1 nogil:
        cdef void* words[MAX_KERNEL_WORDS]
        cdef void* parameter = words
        cdef Py_ssize_t index
        for index in range(self.count):
            words[index] = at(self, frame, index)
            if self.addresses[index].base == SCALARS:
                memcpy(&words[index], words[index], 8)
        memcpy(&words[self.count], self.constants_data, self.constants_size)
        return driver.check(cu.LaunchKernel(
            self.function, self.blocks, 1, 1, self.threads_x, self.threads_y, 1, 0, frame.stream, &parameter, NULL
        ))


cdef class FixedLaunch(Launch):
    """The base of the fixed-function calls. Each subclass says what it finds in `d`, `n`, `r` and the addresses."""

    def __init__(self, descriptors, integers, reals, addresses, bint is_double):
        Launch.__init__(self, addresses, tuple(descriptors))
        if len(descriptors) > 12 or len(integers) > 12 or len(reals) > 4:
            raise ValueError("too many arguments for a fixed-function step")
        for index, descriptor in enumerate(descriptors):
            self.d[index] = NULL if descriptor is None else <void*><size_t>descriptor.ptr
        for index, integer in enumerate(integers):
            self.n[index] = integer
        for index, real in enumerate(reals):
            self.r[index] = real
        self.one = <void*>&ONE.wide if is_double else <void*>&ONE.narrow
        self.zero = <void*>&ZERO.wide if is_double else <void*>&ZERO.narrow
