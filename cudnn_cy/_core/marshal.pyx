"""Checked conversions from Python values to what a C function takes. The generated wrappers are made of these."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.float cimport FLT_MAX
from libc.math cimport fabs, isfinite
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from cudnn_cy._core.driver cimport relax_capture_mode, restore_capture_mode
from cudnn_cy._core.inspection cimport View, byte_bounds, is_array, read_view

from enum import Enum
from numbers import Number

from cudnn_cy._core import driver, dtypes

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept, void (*parent)() noexcept, void (*child)() noexcept)

cdef enum:
    SLACK = 16  # spare elements after a host array: some calls touch the greatest rank, whatever length they are told
    MAX_RECORDS = 65536

cdef unsigned forks = 0


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


pthread_atfork(NULL, NULL, count_fork)


@cython.final
@cython.no_gc_clear
cdef class Resource:
    """Owns one C object. Its Python wrapper, objects that point to it and running calls each hold a reference, so it
    is destroyed once, after the last of them."""

    def __dealloc__(self):
        cdef int mode
        if self.destroy != NULL and self.forks == forks:  # a forked child must leave its parent's GPU state alone
            with nogil:
                mode = relax_capture_mode()  # a plan unloads its kernels, and may be collected during a capture
                self.destroy(self.ptr)
                restore_capture_mode(mode)

    cdef keep(self, key, value):
        if self.kept is None:
            self.kept = {}
        self.kept[key] = value


cdef Resource resource(void* ptr, Destructor destroy):
    cdef Resource made = Resource.__new__(Resource)
    made.ptr = ptr
    made.destroy = destroy
    made.forks = forks
    return made


cdef class Buffer:
    """Zeroed host memory. Without a size, the null pointer."""

    def __init__(self, Py_ssize_t size=-1):
        if size >= 0:
            self.data = PyMem_Calloc(size + 1, 1)
            if self.data == NULL:
                raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.data)


@cython.final
cdef class Integers(Buffer):
    """A host array of integers or enums."""

    def __init__(self, Py_ssize_t length, int width, bint is_signed, enum_class):
        if length > 2**31:
            raise OverflowError(f"an array of {length} elements is more than cuDNN can count")
        self.length = max(length, 0)
        self.width = width
        self.is_signed = is_signed
        self.enum_class = enum_class
        Buffer.__init__(self, (self.length + SLACK) * width)

    cdef int64_t item(self, Py_ssize_t index) noexcept:
        cdef int64_t value = 0
        cdef int spare = 64 - 8 * self.width
        memcpy(&value, <char*>self.data + index * self.width, self.width)
        return <int64_t>(<uint64_t>value << spare) >> spare if self.is_signed else value

    cdef Py_ssize_t total(self) noexcept:
        cdef Py_ssize_t index, total = 0
        for index in range(self.length):
            total += max(self.item(index), 0)
        return total

    cdef expect(self, Py_ssize_t length, const char* where):
        if self.length != max(length, 0):
            raise ValueError(f"{text(where)} has {self.length} elements, but the other arguments call for {length}")

    cdef tuple first(self, Py_ssize_t count):
        values = [self.item(index) for index in range(min(count, self.length))]
        if self.enum_class is None:
            return tuple(values)
        return tuple([enum_member(value, self.enum_class) for value in values])


cdef object wrong_type(value, str expected, const char* where):
    found = "None" if value is None else type(value).__name__
    return TypeError(f"{text(where)} must be {expected}, not {found}")


cdef object bounded(value, low, high, const char* where):
    try:
        number = PyNumber_Index(value)
    except TypeError:
        raise wrong_type(value, "an integer", where) from None
    if not low <= number <= high:
        raise OverflowError(f"{text(where)} must be between {low} and {high}, not {number}")
    return number


cdef int64_t signed_integer(value, int width, const char* where) except? -1:
    cdef int64_t high = <int64_t>((<uint64_t>1 << (8 * width - 1)) - 1)
    return bounded(value, -high - 1, high, where)


cdef uint64_t unsigned_integer(value, int width, const char* where) except? 1:
    return bounded(value, 0, <uint64_t>-1 >> (64 - 8 * width), where)


cdef double real(value, int width, const char* where) except? -1:
    cdef double number
    try:
        number = value
    except TypeError:
        raise wrong_type(value, "a number", where) from None
    if width == 4 and isfinite(number) and fabs(number) > FLT_MAX:
        raise OverflowError(f"{text(where)} does not fit a 32-bit float: {number}")
    return number


cdef int enum_value(value, enum_class, const char* where) except? -1:
    if type(value) is enum_class:
        return value
    # A member of another enum nearly always means two arguments were swapped.
    if isinstance(value, Enum) or not PyIndex_Check(value):
        raise wrong_type(value, f"a {enum_class.__name__}", where)
    try:
        return enum_class(PyNumber_Index(value))
    except ValueError:
        raise ValueError(f"{text(where)} must be a {enum_class.__name__}, which has no value {value}") from None


cdef object enum_member(int value, enum_class):
    # A library newer than the headers may answer with a value that has no name here.
    return enum_class._value2member_map_.get(value, value)


cdef list sequence(values, const char* where):
    if not isinstance(values, (str, bytes, set, frozenset, dict)):
        try:
            return list(values)
        except TypeError:
            pass
    raise wrong_type(values, "a sequence", where)


cdef Integers integers(values, int width, bint is_signed, enum_class, const char* where):
    cdef list items = sequence(values, where)
    cdef Integers array = Integers(len(items), width, is_signed, enum_class)
    cdef int64_t number
    cdef Py_ssize_t index
    for index, item in enumerate(items):
        if enum_class is not None:
            number = enum_value(item, enum_class, where)
        elif is_signed:
            number = signed_integer(item, width, where)
        else:
            number = <int64_t>unsigned_integer(item, width, where)
        memcpy(<char*>array.data + index * width, &number, width)  # every CUDA host is little-endian
    return array


cdef Buffer records(Py_ssize_t count, size_t size, const char* where):
    if not 1 <= count <= MAX_RECORDS:
        raise ValueError(f"{text(where)} must be between 1 and {<int>MAX_RECORDS}, not {count}")
    return Buffer((count + SLACK) * size)


cdef Buffer encoded(value, const char* where):
    if not isinstance(value, str):
        raise wrong_type(value, "a str", where)
    cdef bytes content = value.encode()
    cdef Buffer buffer = Buffer(len(content))
    memcpy(buffer.data, <char*>content, len(content))
    return buffer


cdef str text(const char* value):
    return "" if value == NULL else value.decode("utf-8", "replace")


cdef void* raw_address(value, const char* where) except? NULL:
    if isinstance(value, (bool, Enum)):
        raise wrong_type(value, "an address", where)
    return <void*>unsigned_integer(value, sizeof(void*), where)


cdef void* address(value, const char* where) except? NULL:
    is_number = PyIndex_Check(value) or isinstance(value, Number) or hasattr(value, "dtype")
    if not is_number and hasattr(value, "__int__"):  # an object of cuda.bindings, say
        value = int(value)
    cdef void* pointer = raw_address(value, where)
    if pointer == NULL:
        raise ValueError(f"{text(where)} is the null address")
    return pointer


cdef void* stream(value, const char* where) except? NULL:
    if value is None:
        return NULL
    if isinstance(value, int):
        return raw_address(value, where)
    try:
        return raw_address(driver.stream_handle(value), where)
    except TypeError:
        raise wrong_type(value, "a CUDA stream, its address or None", where) from None


cdef int check_aligned(void* pointer, int width, const char* where) except -1:
    """A misaligned access would end the CUDA context."""
    if <size_t>pointer % width:
        raise ValueError(f"{text(where)} is at {<size_t>pointer:#x}, which is not aligned to {width} bytes")
    return 0


cdef check_reach_back(value, size, const char* where):
    """An array must have `size` bytes before its first element."""
    cdef View view
    cdef int64_t low, high
    if is_array(value):
        read_view(value, &view)
        byte_bounds(&view, &low, &high)
        if -low < size:
            raise ValueError(f"{text(where)} does not reach the {size} bytes back that negative strides call for")


cdef void* device_pointer(value, size_t size, dtype, bint written, const char* where) except? NULL:
    """An address is taken on trust. An array must hold `size` bytes, of `dtype` if that is given."""
    cdef View view
    cdef int64_t low, high
    if value is None:
        return NULL
    if isinstance(value, int) or not is_array(value):
        if not PyIndex_Check(value):
            raise wrong_type(value, "a GPU array, an address or None", where)
        return raw_address(value, where)
    read_view(value, &view)
    if view.device < 0:
        raise TypeError(f"{text(where)} must be on the GPU, but this {type(value).__name__} is in host memory")
    if written and view.read_only:
        raise ValueError(f"{text(where)} is written to, but the array is read-only")
    byte_bounds(&view, &low, &high)
    if <size_t>high < size:
        raise ValueError(f"{text(where)} holds {high} bytes, but {size} are needed")
    if dtype is not None and view.dtype != dtypes.CODES.get(dtype):
        found = dtypes.NAMES.get(view.dtype, "another type")
        if found not in ("uint8", "int8"):  # bytes are untyped storage
            raise TypeError(f"{text(where)} must hold {dtype}, not {found}")
    if dtype in dtypes.CODES:
        check_aligned(view.data, (dtypes.CODES[dtype] & 0xFF) // 8, where)
    return view.data
