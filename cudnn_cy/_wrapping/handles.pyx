"""Checks descriptor arguments. The wrapper holds the result for the whole call, so close() cannot pull it away."""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from cudnn_cy._core.marshal cimport Resource, resource, text
from cudnn_cy.bindings.descriptors cimport BackendDescriptor, Descriptor

from cudnn_cy.bindings import _schema

cdef Resource ABSENT = resource(NULL, NULL)


cdef Resource required(value, type cls, const char* where):
    if not PyObject_TypeCheck(value, <PyTypeObject*>cls):
        found = "None" if value is None else type(value).__name__
        raise TypeError(f"{text(where)} must be a {cls.__name__}, not {found}")
    held = (<Descriptor>value)._resource
    if held is None:
        raise ValueError(f"{text(where)} is a closed {type(value).__name__}")
    return <Resource>held


cdef Resource optional(value, type cls, const char* where):
    return ABSENT if value is None else required(value, cls, where)


cdef Resource spare(type cls):
    """A new descriptor to try a setter on, so that a refusal leaves the caller's as it was."""
    return required(cls(), cls, "")


cdef Resource finalized(value, int kind, const char* where):
    cdef Resource held = required(value, BackendDescriptor, where)
    if held.kind != kind:
        raise TypeError(f"{text(where)} must be a backend.{_schema.KINDS[kind].name}, not {type(value).__name__}")
    if not held.finalized:
        raise ValueError(f"{text(where)} is not finalized: call its finalize() first")
    return held


cdef object held_by(Resource holder, void* ptr, cls):
    """A descriptor that cuDNN handed back. If `holder` keeps it alive, the result shares that ownership."""
    if ptr == NULL:
        return None
    if holder is not None and holder.kept is not None:
        for kept in holder.kept.values():
            if type(kept) is Resource and (<Resource>kept).ptr == ptr:
                made = cls.__new__(cls)
                made._attach(kept)
                return made
    return cls.from_ptr(<size_t>ptr)
