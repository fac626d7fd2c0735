"""Reads the arguments of a call into C buffers: its signature as words, its arrays as views, and its floats.

Arrays and floats are met in the order in which nests.map_leaves meets them.
"""

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from cudnn_cy._core cimport driver
from cudnn_cy._core.inspection cimport LIBRARY_TORCH, MAX_RANK, is_array, read_view_on

import sys
from contextvars import ContextVar

import numpy as np

from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import stand_ins

cdef extern from "Python.h":
    int PyContextVar_Get(object variable, PyObject* default, PyObject** value) except -1

# The low byte of the first word of each argument.
cdef enum Tag:
    ARRAY, SCALAR, INTEGER, NONE, TRUE, FALSE, TUPLE, LIST, DICT, SLICE, OBJECT, ADDRESS

cdef enum:
    MAX_DEPTH = 64
    MAX_POLICIES = 1024


cdef class Symbol:
    """The base of values in a trace."""


cdef class Identity:
    """An argument that is part of the signature by its identity. What is cached for it goes when it does."""

    def __init__(self, target):
        self.target = target


cdef dict tokens = {}
cdef int64_t last_token = 0


@cython.final
cdef class Settings:
    """The options in force."""

    def __init__(self, policy, stream):
        global last_token
        self.policy = policy
        self.stream = stream
        self.handle = driver.as_stream(stream)
        if len(tokens) > MAX_POLICIES:
            tokens.clear()
        last_token += 1
        self.token = tokens.setdefault(policy, last_token)


cdef object settings_variable = ContextVar("cudnn_cy.options", default=Settings(Policy(), None))
cdef object trace_variable = ContextVar("cudnn_cy.trace", default=None)
SETTINGS, ACTIVE_TRACE = settings_variable, trace_variable


cdef inline object value_of(object variable):
    cdef PyObject* pointer
    PyContextVar_Get(variable, NULL, &pointer)
    value = <object>pointer
    Py_XDECREF(pointer)
    return value


cdef Settings current_settings():
    return <Settings>value_of(settings_variable)


cdef bint is_tracing() except -1:
    trace = value_of(trace_variable)
    return trace is not None and not trace.finished  # a copy of the context may outlive the trace


cdef int alignment_of(const View* view) noexcept:
    cdef uintptr_t bits = <uintptr_t>view.data | 16
    return 16 if view.device < 0 else <int>(bits & -bits)


cdef void* resized(void* buffer, Py_ssize_t size) except NULL:
    buffer = PyMem_Realloc(buffer, size)
    if buffer == NULL:
        raise MemoryError
    return buffer


cdef inline int reserve_words(Invocation call, Py_ssize_t count) except -1:
    cdef Py_ssize_t capacity
    if call.word_count + count > call.word_capacity:
        capacity = 2 * (call.word_count + count) + 64
        call.words = <int64_t*>resized(call.words, capacity * sizeof(int64_t))
        call.word_capacity = capacity
    return 0


# The type of the last array, which skips the tests for everything else.
cdef object last_array_type = None


@cython.final
@cython.no_gc
cdef class Invocation:
    def __dealloc__(self):
        self.clear()
        PyMem_Free(self.words)
        PyMem_Free(self.slots)
        PyMem_Free(self.addresses)
        PyMem_Free(self.scalars)
        PyMem_Free(self.objects)

    cdef void drop_slots(self, Py_ssize_t kept) noexcept:
        while self.slot_count > kept:
            self.slot_count -= 1
            Py_XDECREF(self.slots[self.slot_count].owner)
            Py_XDECREF(self.slots[self.slot_count].array)

    cdef void clear(self) noexcept:
        self.drop_slots(0)
        while self.object_count:
            self.object_count -= 1
            Py_XDECREF(self.objects[self.object_count])
        self.word_count = self.scalar_count = 0
        self.stand_ins = 0
        self.symbolic = self.has_tensors = self.needs_grad = False
        self.watched = None

    cdef int add_word(self, int64_t word) except -1:
        reserve_words(self, 1)
        self.words[self.word_count] = word
        self.word_count += 1
        return 0

    cdef int add_scalar(self, double value) except -1:
        if self.scalar_count == self.scalar_capacity:
            self.scalars = <double*>resized(self.scalars, (2 * self.scalar_count + 8) * sizeof(double))
            self.scalar_capacity = 2 * self.scalar_count + 8
        self.scalars[self.scalar_count] = value
        self.scalar_count += 1
        return self.add_word(SCALAR)

    cdef int add_object(self, object value) except -1:
        cdef Py_hash_t code
        try:
            code = hash(value)
        except TypeError:
            raise TypeError(
                f"an argument is a {type(value).__name__}, which is not an array, a number, or a tuple, list or dict "
                "of them, and cannot be part of the signature because it is not hashable."
            ) from None
        if self.object_count == self.object_capacity:
            self.objects = <PyObject**>resized(self.objects, (2 * self.object_count + 8) * sizeof(void*))
            self.object_capacity = 2 * self.object_count + 8
        Py_INCREF(value)
        self.objects[self.object_count] = <PyObject*>value
        self.object_count += 1
        self.add_word(OBJECT | <int64_t><uintptr_t>(<PyObject*>value).ob_type << 8)
        return self.add_word(code)

    cdef Slot* add_slot(self, object array) except NULL:
        """A slot whose view is not filled in. It moves when another is added."""
        cdef Py_ssize_t capacity = 2 * self.slot_count + 8
        if self.slot_count == self.slot_capacity:
            self.slots = <Slot*>resized(self.slots, capacity * sizeof(Slot))
            self.addresses = <void**>resized(self.addresses, capacity * sizeof(void*))
            self.slot_capacity = capacity
        cdef Slot* slot = &self.slots[self.slot_count]
        Py_INCREF(array)
        slot.array = <PyObject*>array
        slot.owner = NULL
        self.slot_count += 1
        return slot

    cdef int add_array(self, object array) except -1:
        cdef Slot* slot = self.add_slot(array)
        cdef View* view = &slot.view
        cdef int axis
        try:
            owner = read_view_on(array, view, self.read_stream)
        except Exception as error:
            return self.add_stand_in(array, error)
        Py_INCREF(owner)
        slot.owner = <PyObject*>owner
        if view.library == LIBRARY_TORCH:
            self.has_tensors = True
            if not self.needs_grad and array.requires_grad:
                self.needs_grad = sys.modules["torch"].is_grad_enabled()
        reserve_words(self, 1 + 2 * MAX_RANK)
        cdef int64_t* word = &self.words[self.word_count]
        word[0] = (
            ARRAY | <int64_t>view.rank << 8 | <int64_t>view.library << 12 | <int64_t>(view.read_only != 0) << 15
            | <int64_t>alignment_of(view) << 16 | <int64_t>view.dtype << 24 | <int64_t>(view.device + 1) << 40
        )
        for axis in range(view.rank):
            word[1 + 2 * axis] = view.shape[axis]
            word[2 + 2 * axis] = view.strides[axis] if view.shape[axis] > 1 else 0
        self.word_count += 1 + 2 * view.rank
        return 0

    cdef int add_stand_in(self, object array, object error) except -1:
        """For an array that could not be read."""
        found = stand_ins.of(array)
        if found is None:
            raise error
        self.stand_ins += 1
        self.has_tensors |= found.framework == "torch"
        return self.add_object(found)

    cdef int add_argument(self, object value, int depth) except -1:
        cdef int overflow = 0
        cdef int64_t number
        cdef object kind = type(value)
        if kind is last_array_type:
            return self.add_array(value)
        if kind is int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return self.add_object(value)
            self.add_word(INTEGER)
            return self.add_word(number)
        if kind is float:
            return self.add_scalar(PyFloat_AS_DOUBLE(value))
        if value is None:
            return self.add_word(NONE)
        if kind is bool:
            return self.add_word(TRUE if value is True else FALSE)
        if kind is str:
            return self.add_object(value)
        return self.add_other(value, depth + 1)

    cdef int add_other(self, object value, int depth) except -1:
        global last_array_type
        if depth > MAX_DEPTH:
            raise ValueError(f"the arguments are nested more than {<int>MAX_DEPTH} deep.")
        if isinstance(value, (tuple, list)):
            if type(value) is not tuple and type(value) is not list:
                self.add_object(type(value))
            self.add_word((TUPLE if isinstance(value, tuple) else LIST) | <int64_t>len(value) << 8)
            for item in value:
                self.add_argument(item, depth)
        elif isinstance(value, dict):
            self.add_word(DICT | <int64_t>len(value) << 8)
            for key, item in value.items():
                self.add_object(key)
                self.add_argument(item, depth)
        elif isinstance(value, Symbol) and (<Symbol>value).trace is not None:
            self.symbolic = True
        elif isinstance(value, (Symbol, Identity)):
            target = (<Identity>value).target if isinstance(value, Identity) else value
            self.add_word(ADDRESS | <int64_t><uintptr_t><void*>target << 8)
            if self.watched is not None:
                self.watched.append(target)
        elif type(value) is slice:
            self.add_word(SLICE)
            self.add_argument((value.start, value.stop, value.step), depth)
        elif is_array(value):
            self.add_array(value)
            if hasattr(type(value), "__dlpack__"):  # otherwise it may be only this instance that is an array
                last_array_type = type(value)
        elif isinstance(value, (float, np.floating)):
            self.add_scalar(float(value))
        elif isinstance(value, (np.integer, np.bool_)):
            self.add_argument(value.item(), depth)
        else:
            self.add_object(value)
        return 0

    cdef int reorder(self, tuple arrays, tuple scalars) except -1:
        """Moves slot `arrays[i]` to place i, and the floats likewise."""
        cdef Py_ssize_t index
        cdef void* old = PyMem_Malloc(self.slot_count * sizeof(Slot) + self.scalar_count * sizeof(double) + 1)
        if old == NULL:
            raise MemoryError
        memcpy(old, self.slots, self.slot_count * sizeof(Slot))
        for index in range(self.slot_count):
            self.slots[index] = (<Slot*>old)[<Py_ssize_t>arrays[index]]
        memcpy(old, self.scalars, self.scalar_count * sizeof(double))
        for index in range(self.scalar_count):
            self.scalars[index] = (<double*>old)[<Py_ssize_t>scalars[index]]
        PyMem_Free(old)
        return 0


# The buffers of the last call serve the next one.
cdef Invocation spare = None


cdef Invocation take_call():
    global spare
    cdef Invocation call = spare
    spare = None
    return Invocation.__new__(Invocation) if call is None else call


cdef void give_back_call(Invocation call) noexcept:
    global spare
    call.clear()
    spare = call
