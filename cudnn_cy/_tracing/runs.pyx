"""Notes which Python code starts to run in this thread, through the profiler's hook."""

cimport cython
from cpython.object cimport PyObject

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1
    ctypedef struct PyThreadState:
        Py_tracefunc c_profilefunc
        PyObject* c_profileobj
    int PyTrace_CALL
    PyThreadState* PyThreadState_Get()
    void PyEval_SetProfile(Py_tracefunc function, PyObject* argument)
    object code_of "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)


@cython.final
cdef class Runs:
    """Within `with`, it adds each code object to `codes` by its id, and gives that to `on_start` before it runs."""

    cdef dict codes
    cdef object on_start, former_argument
    cdef Py_tracefunc former

    def __init__(self, dict codes, on_start):
        self.codes, self.on_start = codes, on_start

    def __enter__(self):
        cdef PyThreadState* state = PyThreadState_Get()
        self.former = state.c_profilefunc
        self.former_argument = <object>state.c_profileobj if state.c_profileobj else None
        PyEval_SetProfile(notice, <PyObject*>self)

    def __exit__(self, *error):
        PyEval_SetProfile(self.former, <PyObject*>self.former_argument if self.former else NULL)


cdef int notice(PyObject* argument, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Runs runs = <Runs>argument
    if event == PyTrace_CALL:
        code = code_of(frame)
        key = <size_t><PyObject*>code
        if key not in runs.codes:
            runs.codes[key] = code
            runs.on_start(key)
    return runs.former(<PyObject*>runs.former_argument, frame, event, detail) if runs.former else 0
