# cython: infer_types=False
# Cython's type inference does not terminate on this module.
"""From a call to its compiled steps. A signature that was seen before reaches cuDNN without running any Python."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t, uintptr_t

from cudnn_cy._core cimport driver, mailbox
from cudnn_cy._core.driver cimport check, cu
from cudnn_cy._core.memory cimport keep_for_capture
from cudnn_cy._core.inspection cimport (
    LIBRARY_JAX,
    LIBRARY_NUMPY,
    LIBRARY_OTHER,
    LIBRARY_TORCH,
    Library,
    View,
    Viewable,
    byte_bounds,
)
from cudnn_cy._runtime.executable cimport Executable
from cudnn_cy._tracing cimport pytorch
from cudnn_cy._tracing.signature_tables cimport Entry, Table, Variant, weigh
from cudnn_cy._tracing.placement cimport (
    Output,
    Placement,
    add_output,
    choose_stream,
    deliver,
    order_after,
    order_before,
    release_finished,
    stage,
)
from cudnn_cy._tracing.signature cimport (
    Invocation,
    Identity,
    Settings,
    Symbol,
    alignment_of,
    current_settings,
    give_back_call,
    is_tracing,
    take_call,
)

import sys
from importlib import import_module
from threading import RLock
from types import MethodType

from cudnn_cy._core.errors import NoDeviceError
from cudnn_cy._runtime import exhaustion
from cudnn_cy.bindings.errors import CudnnError

cdef extern from "Python.h":
    """
    /* Cython has no syntax for giving the instances of an extension type a vectorcall function. */
    static void enable_vectorcall(PyTypeObject *type, Py_ssize_t offset) {
        type->tp_vectorcall_offset = offset;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void enable_vectorcall(PyTypeObject* kind, Py_ssize_t offset)
    Py_ssize_t PyVectorcall_NARGS(size_t flagged)
    object PyVectorcall_Call(object function, object args, object kwargs)

cdef enum:
    MAX_VARIANTS = 32


@cython.final
cdef class Ref:
    """In the pattern of a result, one of the call's arrays (inputs, then outputs) or floats."""

    cdef readonly Py_ssize_t index
    cdef readonly bint is_scalar

    def __init__(self, Py_ssize_t index, bint is_scalar=False):
        self.index = index
        self.is_scalar = is_scalar


cdef object fill(object pattern, Invocation call, list arrays=None):
    """With the call's own arrays, unless others are given."""
    if type(pattern) is Ref:
        if (<Ref>pattern).is_scalar:
            return call.scalars[(<Ref>pattern).index]
        return <object>call.slots[(<Ref>pattern).index].array if arrays is None else arrays[(<Ref>pattern).index]
    if isinstance(pattern, (tuple, list)):
        items = [fill(item, call, arrays) for item in pattern]
        if isinstance(pattern, list):
            return items
        return tuple(items) if type(pattern) is tuple else type(pattern)(*items)
    if isinstance(pattern, dict):
        return {key: fill(item, call, arrays) for key, item in (<dict>pattern).items()}
    return pattern


cdef struct Arguments:
    PyObject** values       # the positional ones, then those of `names`
    Py_ssize_t count        # of the positional ones
    PyObject* names         # a tuple, or NULL


cdef tuple unpacked(const Arguments* given):
    cdef Py_ssize_t index
    names = () if given.names == NULL else <tuple>given.names
    return (
        tuple([<object>given.values[index] for index in range(given.count)]),
        {names[index]: <object>given.values[given.count + index] for index in range(len(names))},
    )


cdef class Dispatcher:
    """A callable with a table of signatures. Subclasses say, in Python, how to trace and compile one that is new.

    `_inline(args, kwargs)` serves a call inside a trace. `_record(args, kwargs)` gives the Recording of any other, and
    `_compile(recording, layouts, device, row_major, offsets)` compiles that.
    """

    cdef void* vectorcall
    cdef Table table
    cdef object lock
    cdef public object _name
    cdef public object _refusal         # why no call can run, or None
    cdef public object _detour          # None, or what may serve a new signature instead; it can answer NotImplemented
    cdef public bint _ignores_options   # all but the stream

    def __cinit__(self):
        self.vectorcall = <void*>vectorcall
        self.table = Table()
        self.lock = RLock()

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def _capture(self, tuple args, dict kwargs):
        cdef Arguments given
        cdef Replay replay = Replay.__new__(Replay)
        _held = pack(args, kwargs, &given)
        replay.call = Invocation()
        return dispatch(self, &given, replay.call, replay)

    def _learn(self, tuple args, dict kwargs):
        """Traces the call, if its signature is new, without making it."""
        cdef Arguments given
        _held = pack(args, kwargs, &given)
        record(self, &given, Invocation(), current_settings())


def face_of(function):
    """What Dynamo traces in its place. This is no Python code, since Dynamo would trace that too."""
    if "torch._dynamo" not in sys.modules:
        raise AttributeError("Only torch.compile has a use for this attribute.")
    return pytorch.untraced(pytorch.untraced(import_module)("cudnn_cy.interop.torch._dynamo").face_of)(function)


cdef object pack(tuple args, dict kwargs, Arguments* given):
    """Returns what `given` points into."""
    cdef Invocation values = Invocation()
    names = tuple(kwargs)
    for value in (*args, *kwargs.values()):
        values.add_slot(value)
        values.addresses[values.slot_count - 1] = <void*>value
    given.values, given.count, given.names = <PyObject**>values.addresses, len(args), <PyObject*>names
    return values, names


cdef object vectorcall(Dispatcher self, PyObject** values, size_t flagged, PyObject* names):
    cdef Arguments given = Arguments(values, PyVectorcall_NARGS(flagged), names)
    cdef Invocation call = take_call()
    try:
        return dispatch(self, &given, call, None)
    finally:
        give_back_call(call)


cdef Entry look_up(Dispatcher self, const Arguments* given, Invocation call, Settings settings, list guarded):
    cdef Py_ssize_t index, count = given.count
    call.read_stream = settings.handle
    call.add_word(0 if self._ignores_options else settings.token)
    call.add_word(count)
    try:
        if given.names != NULL:
            for name in <tuple>given.names:
                call.add_object(name)
                count += 1
        for index in range(count):
            call.add_argument(<object>given.values[index], 0)
        if call.has_tensors and not self._ignores_options:
            pytorch.add_autocast(call)
        return None if call.symbolic else self.table.find(call, guarded)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{self._name}: {error}") from None


cdef Entry record(Dispatcher self, const Arguments* given, Invocation call, Settings settings):
    cdef list guarded = []
    cdef Entry entry
    with self.lock:  # so that threads which miss together run the function's body once
        call.clear()
        call.watched = []
        entry = look_up(self, given, call, settings, guarded)
        if entry is None:
            return self.table.add(call, guarded, pytorch.untraced(self._record)(*unpacked(given)))
    if entry.array_order is not None:
        call.reorder(entry.array_order, entry.scalar_order)
    return entry


cdef list offsets_of(Invocation call, tuple written):
    """(written slot, other slot, the other's address from the written one's) wherever their spans of memory meet."""
    cdef Py_ssize_t index, other
    cdef int64_t low, high, other_low, other_high, offset
    cdef const View* view
    cdef list found = None
    for index in written:
        view = &call.slots[index].view
        byte_bounds(view, &low, &high)
        for other in range(call.slot_count):
            if other != index and (call.slots[other].view.device < 0) == (view.device < 0):
                byte_bounds(&call.slots[other].view, &other_low, &other_high)
                offset = <char*>call.slots[other].view.data - <char*>view.data
                if max(low, offset + other_low) < min(high, offset + other_high):
                    found = found or []
                    found.append((index, other, offset))
    return found


cdef Variant compile_variant(
    Dispatcher self, Entry entry, Invocation call, const Placement* place, Library library, offsets
):
    cdef Variant variant = Variant()
    cdef Py_ssize_t index
    cdef const View* view
    layouts = []
    for index in range(place.input_count):
        view = &call.slots[index].view
        layouts.append((tuple([view.strides[axis] for axis in range(view.rank)]), alignment_of(view)))
    program = entry.recording.program
    compile = pytorch.untraced(self._compile)
    compiled = compile(entry.recording, layouts, place.device, library == LIBRARY_JAX, offsets)
    variant.executable = <Executable?>compiled.executable
    variant.verifier, variant.is_random = compiled.verifier, compiled.is_random
    weigh(entry, compiled.host_bytes)
    outputs = []
    for index, value in enumerate(program.outputs):
        # What only we read again stays ours, rather than going to the host or through JAX.
        internal = index in program.any_layout and (library == LIBRARY_NUMPY or library == LIBRARY_JAX)
        strides = tuple(compiled.output_strides[index])
        outputs.append(Output(LIBRARY_OTHER if internal else library, place.device, value.shape, strides, value.dtype))
    variant.outputs = tuple(outputs)
    return variant


cdef Variant variant_of(Dispatcher self, Entry entry, Invocation call, const Placement* place, bint capture):
    cdef list offsets = offsets_of(call, entry.written) if entry.written else None
    cdef Variant variant
    if offsets is None and place.leader >= 0 and not place.staged and not capture:
        if entry.usual is None:
            entry.usual = compile_variant(self, entry, call, place, place.library, ())
        return entry.usual
    if place.staged:
        if capture:
            raise TypeError(f"{self._name}: a CUDA graph cannot use NumPy arrays. Pass cudnn_cy.asarray(array).")
        stage(call, place)
    # A replay overwrites its results, and JAX's arrays must never change.
    cdef Library library = LIBRARY_OTHER if capture and place.library == LIBRARY_JAX else place.library
    key = place.device, library, tuple(offsets or ())
    variant = entry.variants.get(key)
    if variant is None:
        variant = compile_variant(self, entry, call, place, library, key[2])
        if len(entry.variants) >= MAX_VARIANTS:
            entry.variants.clear()
        entry.variants[key] = variant
    return variant


cdef int verify(Dispatcher self, Variant variant, Invocation call, const Placement* place) except -1:
    cdef Py_ssize_t index
    verifier = variant.verifier
    if not verifier.has_passed:
        if driver.capturing(place.stream):
            raise ValueError(
                f"{self._name}: verify=True needs the values of the arrays, which a CUDA graph capture does not have. "
                "Make the same call once before the capture."
            )
        order_before(call, place)
        verifier.check(
            self._name,
            [<uintptr_t>call.addresses[index] for index in range(place.input_count)],
            [call.scalars[index] for index in range(variant.executable.scalar_count)],
            <uintptr_t>place.stream,
        )
    variant.verifier = None
    return 0


cdef object take_part(str framework, Entry entry, Invocation call):
    """Hands the call to the framework that is differentiating or tracing."""
    cdef Py_ssize_t index
    arrays = [<object>call.slots[index].array for index in range(call.slot_count)]
    floats = [call.scalars[index] for index in range(call.scalar_count)]
    bridge = import_module(f"cudnn_cy.interop.{framework}._calls")
    return fill(entry.result, call, pytorch.untraced(bridge.take_part)(entry.recording, arrays, floats))


cdef object dispatch(Dispatcher self, const Arguments* given, Invocation call, Replay replay):
    cdef Settings settings = current_settings()
    cdef Py_ssize_t index
    cdef void* previous
    cdef void* key = NULL
    cdef Variant variant
    if is_tracing():
        return self._inline(*unpacked(given))
    cdef Entry entry = look_up(self, given, call, settings, None)
    if entry is None:
        if call.symbolic:
            return self._inline(*unpacked(given))
        if self._detour is not None and not (call.stand_ins or call.needs_grad):
            result = pytorch.untraced(self._detour)(*unpacked(given))
            if result is not NotImplemented:
                return result
        entry = record(self, given, call, settings)
    elif entry.array_order is not None:
        call.reorder(entry.array_order, entry.scalar_order)
    if self._refusal is not None:
        raise NoDeviceError(self._refusal)
    if call.stand_ins and not call.has_tensors:
        return take_part("jax", entry, call)
    if entry.viewer is not None:
        for view in entry.viewer(<object>call.slots[0].array):
            call.add_slot(view)
        return fill(entry.result, call)
    mailbox.check()
    if call.has_tensors and (pytorch.is_transformed(call, self._name) or call.stand_ins):
        if replay is not None:
            raise ValueError(f"{self._name}: autograd cannot follow a replay. Capture it under torch.no_grad().")
        return take_part("torch", entry, call)

    cdef Placement place = entry.place
    if place.leader < 0:
        place.device = driver.current_device() if entry.recording.device is None else entry.recording.device
    driver.enter(place.device, &previous)
    try:
        choose_stream(call, &place, settings)
        variant = variant_of(self, entry, call, &place, replay is not None)
        for output in variant.outputs:
            add_output(call, &place, <Output>output, settings)
        for index in range(call.slot_count):
            call.addresses[index] = call.slots[index].view.data
        if variant.verifier is not None:
            verify(self, variant, call, &place)
        if variant.is_random and place.library == LIBRARY_TORCH:
            drawn = pytorch.new_key(place.device)
            call.add_slot(drawn).view.library = LIBRARY_TORCH
            key = <void*><uintptr_t>drawn.data_ptr()
        if replay is not None:
            return replay.capture(entry, variant.executable, &place, key)
        order_before(call, &place)
        variant.executable.launch(call.addresses, call.scalars, key, place.stream)
        if entry.written_tensors:
            pytorch.advance_versions(call, entry.written_tensors)
        if place.stream != NULL and entry.closed:
            keep_for_capture(place.stream, entry.closed)
        order_after(call, &place, entry.written, settings)
        if place.staged or place.library == LIBRARY_JAX:
            deliver(call, &place, variant.outputs, entry.written)
        if not place.uniform:
            release_finished()
    except CudnnError as error:
        exhaustion.check(error, place.device)
        raise
    finally:
        driver.leave(previous)
    return fill(entry.result, call)


cdef class Function(Dispatcher):
    """A dispatcher that becomes a method in a class."""

    def __get__(self, instance, owner):
        if instance is None:
            return self
        cdef Method method = Method.__new__(Method)
        method.target = instance
        method.function = self
        return method


@cython.final
cdef class Method(Identity):
    """A function bound to an object. It passes itself as the first argument, so each object has its own signatures."""

    cdef readonly Function function

    def __call__(self, /, *args, **kwargs):
        if isinstance(self.target, (Symbol, Viewable)):
            return self.function(self.target, *args, **kwargs)
        return self.function(self, *args, **kwargs)

    def _traced_parts(self):
        return [self.function, self.target]

    def compile(self, /, *args, **kwargs):
        """A Plan of the method for this object."""
        return self.function.compile(self, *args, **kwargs)

    @property
    def __wrapped__(self):
        return MethodType(self.function.__wrapped__, self.target)

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __reduce__(self):
        return getattr, (self.target, self.function.__name__)

    def __repr__(self):
        return f"<{self.function!r} of {self.target!r}>"


@cython.final
cdef class Replay:
    """A plan and its arrays as one CUDA graph. Calling it queues the graph, and returns the same results each time."""

    cdef Invocation call
    cdef Placement place
    cdef tuple written, written_tensors
    cdef void* key  # the address of the last slot, if PyTorch draws the random key
    cdef Executable executable
    cdef void* graph
    cdef readonly object outputs

    def __init__(self):
        raise TypeError("A Replay is made by Plan.capture.")

    def __dealloc__(self):
        cdef int mode
        if self.graph != NULL:
            mode = driver.relax_capture_mode()
            cu.GraphExecDestroy(self.graph)  # launches that are queued still run
            driver.restore_capture_mode(mode)

    cdef Replay capture(self, Entry entry, Executable executable, const Placement* place, void* key):
        cdef void* stream
        cdef void* graph = NULL
        cdef int result
        self.place = place[0]
        self.written, self.written_tensors, self.key = entry.written, entry.written_tensors, key
        self.executable = executable
        self.outputs = fill(entry.result, self.call)
        self.call.read_stream = <void*>-1  # no stream: each replay has the producers order its own
        check(cu.StreamCreate(&stream, driver.STREAM_NON_BLOCKING))
        try:
            check(cu.StreamBeginCapture(stream, driver.CAPTURE_MODE_RELAXED))
            try:
                executable.launch(self.call.addresses, self.call.scalars, key, stream)
            finally:
                result = cu.StreamEndCapture(stream, &graph)
            check(result)
            check(cu.GraphInstantiate(&self.graph, graph, 0))
        finally:
            if graph != NULL:
                cu.GraphDestroy(graph)
            cu.StreamDestroy(stream)
        return self

    def __call__(self):
        cdef Settings settings = current_settings()
        cdef Placement place = self.place
        cdef void* previous
        mailbox.check()
        driver.enter(place.device, &previous)
        try:
            choose_stream(self.call, &place, settings)
            if self.key != NULL:
                (<object>self.call.slots[self.call.slot_count - 1].array).random_()
            order_before(self.call, &place)
            if keep_for_capture(place.stream, self):  # one graph cannot be launched into another
                self.executable.launch(self.call.addresses, self.call.scalars, self.key, place.stream)
            else:
                # The GIL is kept, because a graph must not be launched by two threads at once.
                check(cu.GraphLaunch(self.graph, place.stream))
            if self.written_tensors:
                pytorch.advance_versions(self.call, self.written_tensors)
            order_after(self.call, &place, self.written, settings)
            release_finished()
        finally:
            driver.leave(previous)
        return self.outputs


cdef Dispatcher sample = Dispatcher()
enable_vectorcall(<PyTypeObject*>Dispatcher, <char*>&sample.vectorcall - <char*><void*>sample)
enable_vectorcall(<PyTypeObject*>Function, <char*>&sample.vectorcall - <char*><void*>sample)
