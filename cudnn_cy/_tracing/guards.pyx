"""Checks at each call, without running Python, that what a function read while it was traced has not changed."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject, PyObject_GenericGetAttr

import logging
import weakref

cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)

MISSING = object()
cdef object missing = MISSING

cpdef enum Kind:
    ITEM        # of a dict, such as a module's or an object's
    ELEMENT     # of a list
    CELL
    ATTRIBUTE   # of a class, or a slot
    LENGTH
    RESULT      # of calling the holder
    OWNERS      # of an object's attributes: its class, and its __dict__ if the key is that name


cdef bint is_same(object now, object then) except -1:
    cdef Py_ssize_t index
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if type(now) is tuple:
        if len(<tuple>now) != len(<tuple>then):
            return False
        for index in range(len(<tuple>now)):
            if not is_same((<tuple>now)[index], (<tuple>then)[index]):
                return False
        return True
    if isinstance(now, float):
        return now.hex() == then.hex()
    return isinstance(now, (int, str, bytes, frozenset)) and now == then


@cython.final
cdef class Guard:
    cdef readonly Kind kind
    cdef readonly object holder, key
    cdef public object expected
    cdef readonly str label
    cdef bint is_weak

    def __init__(self, Kind kind, holder, key, str label):
        self.kind, self.holder, self.key, self.label = kind, holder, key, label
        if kind == OWNERS and type(holder).__weakrefoffset__:  # a trace for an argument goes when that dies
            self.holder, self.is_weak = weakref.ref(holder), True
        self.expected = self.read()

    cpdef object read(self):
        cdef PyObject* found
        if self.kind == ITEM:
            found = PyDict_GetItemWithError(self.holder, self.key)
        elif self.kind == CELL:
            found = PyCell_GET(self.holder)
        elif self.kind == ELEMENT:
            return self.holder[self.key] if self.key < len(self.holder) else missing
        elif self.kind == ATTRIBUTE:
            return getattr(self.holder, self.key, missing)
        elif self.kind == OWNERS:
            holder = self.holder() if self.is_weak else self.holder
            return type(holder), self.key and holder is not None and PyObject_GenericGetAttr(holder, self.key)
        else:
            return len(self.holder) if self.kind == LENGTH else self.holder()
        return missing if found == NULL else <object>found

    cpdef bint holds(self) except -1:
        return is_same(self.read(), self.expected)


@cython.final
cdef class Guards:
    """Calling it tells whether all hold."""

    cdef str name
    cdef tuple guards

    def __init__(self, str name, guards):
        self.name, self.guards = name, tuple(guards)

    def __call__(self):
        cdef Guard guard
        for guard in self.guards:
            if not guard.holds():
                logging.getLogger("cudnn_cy").debug("%s is traced again: %s may differ", self.name, guard.label)
                return False
        return True


@cython.final
cdef class Reading:
    """Dynamo would trace into a property that is written in Python. Of this one it guards the value."""

    cdef object read

    def __init__(self, read):
        self.read = read

    @property
    def value(self):
        return self.read()
