"""The signatures that have been traced. Each function has its own table, and one bound holds for all of them together.

The GIL guards the tables. A call holds its entry, so an entry may be dropped at any time.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from cudnn_cy._core.inspection cimport LIBRARY_TORCH
from cudnn_cy._tracing.placement cimport survey

import weakref
from collections import deque
from functools import partial

cdef Py_ssize_t limit = 2048
cdef object ring = deque()  # weak references to the entries, in the order in which eviction looks at them
cdef Py_ssize_t most_bytes = 256 << 20, counted_bytes = 0
cdef object weights = deque()  # (weak reference to an entry, bytes), the oldest first


@cython.final
cdef class Variant:
    pass


@cython.final
cdef class Entry:
    pass


cdef inline bytes words_from(Invocation call, Py_ssize_t start):
    return PyBytes_FromStringAndSize(<char*>&call.words[start], (call.word_count - start) * sizeof(int64_t))


cdef inline bint same_words(Invocation call, Py_ssize_t start, bytes key) noexcept:
    cdef Py_ssize_t size = (call.word_count - start) * sizeof(int64_t)
    return PyBytes_GET_SIZE(key) == size and memcmp(PyBytes_AS_STRING(key), &call.words[start], size) == 0


cdef inline bint same_objects(Invocation call, Entry entry) except -1:
    cdef Py_ssize_t index
    for index in range(call.object_count):
        if <void*>entry.objects[index] != call.objects[index] and entry.objects[index] != <object>call.objects[index]:
            return False
    return True


cdef int add_guards(Invocation call, tuple guards) except -1:
    cdef Py_ssize_t index
    cdef int64_t bits
    for index in guards:
        memcpy(&bits, &call.scalars[index], sizeof(bits))
        call.add_word(~index)
        call.add_word(bits)
    return 0


@cython.final
cdef class Table:
    def __cinit__(self):
        self.entries = {}

    cdef Entry find(self, Invocation call, list guarded):
        cdef Entry entry = self.last
        cdef Py_ssize_t words, slots
        if entry is None or not same_words(call, 0, entry.key):
            entry = self.last = self.entries.get(words_from(call, 0))
        while entry is not None and entry.guards is not None:
            entry.used = True
            add_guards(call, entry.guards)
            if guarded is not None:
                guarded.extend(entry.guards)
            entry = self.entries.get(words_from(call, 0))
        if entry is None or not same_objects(call, entry):
            return None
        for condition in entry.conditions:
            if not condition():
                return None
        if entry.closed:
            words, slots = call.word_count, call.slot_count
            for array in entry.closed:
                call.add_array(array)
            if not same_words(call, words, entry.closed_key):
                call.word_count = words
                call.drop_slots(slots)
                return None
        entry.used = True
        return entry

    cdef Entry add(self, Invocation call, list guarded, object recording):
        cdef Entry entry = Entry()
        cdef Py_ssize_t words, index
        guards = tuple([guard for guard in recording.guards if guard not in guarded])
        if guards:
            entry.guards = guards
            entry.key = words_from(call, 0)
            self.insert(entry, call)
            add_guards(call, guards)
            entry = Entry()
        entry.key = words_from(call, 0)
        entry.objects = tuple([<object>call.objects[index] for index in range(call.object_count)])
        entry.recording = recording
        entry.result = recording.result
        entry.closed = recording.closed
        entry.conditions = recording.conditions
        entry.written = recording.written
        entry.variants = {}
        words, stand_ins = call.word_count, call.stand_ins
        for array in entry.closed:
            call.add_array(array)
        entry.closed_key = words_from(call, words)
        if recording.order is not None:
            entry.array_order, entry.scalar_order = recording.order
            call.reorder(entry.array_order, entry.scalar_order)
        if call.stand_ins:
            if call.stand_ins == stand_ins:  # one that is closed over does not outlive its transformation
                self.insert(entry, call)
            return entry
        recording.check([<object>call.slots[index].array for index in range(call.slot_count)])
        survey(call, &entry.place)
        tensors = [index for index in range(call.slot_count) if call.slots[index].view.library == LIBRARY_TORCH]
        entry.written_tensors = tuple([index for index in entry.written if index in tensors])
        if recording.viewer is not None and call.slot_count == 1:
            entry.viewer = recording.viewer(recording.program, <object>call.slots[0].array)
        self.insert(entry, call)
        return entry

    cdef int insert(self, Entry entry, Invocation call) except -1:
        entry.table = weakref.ref(self)
        entry.watchers = []
        reference = weakref.ref(entry)
        for target in call.watched:  # the address of one that has died may be given to another
            try:
                entry.watchers.append(weakref.ref(target, partial(forget, reference)))
            except TypeError:
                entry.watchers.append(target)
        evict(limit - 1)
        self.entries[entry.key] = entry
        self.last = None
        ring.append(reference)
        return 0

    cdef int remove(self, Entry entry) except -1:
        if self.last is entry:
            self.last = None
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key]
        return 0


def forget(reference, _target=None):
    cdef Entry entry = reference()
    cdef Table table = None if entry is None else entry.table()
    if table is not None:
        table.remove(entry)


cdef int evict(Py_ssize_t kept) except -1:
    """Drops the oldest entries, but gives a second chance to those that were used since it last came by."""
    cdef Entry entry
    cdef Py_ssize_t chances = len(ring) if kept else 0
    while len(ring) > kept:
        reference = ring.popleft()
        entry = reference()
        if entry is not None and entry.used and chances:
            entry.used = False
            chances -= 1
            ring.append(reference)
        else:
            forget(reference)
    return 0


cdef int weigh(Entry entry, Py_ssize_t size) except -1:
    global counted_bytes, weights
    cdef Entry oldest
    weights.append((weakref.ref(entry), size))
    counted_bytes += size
    if counted_bytes > most_bytes or len(weights) > 2 * limit:
        weights = deque([pair for pair in list(weights) if pair[0]() is not None])
        counted_bytes = sum([pair[1] for pair in weights])
        chances = len(weights)
        while counted_bytes > most_bytes and len(weights) > 1:
            reference, freed = weights.popleft()
            oldest = reference()
            if oldest is not None and (oldest.used or oldest is entry) and chances:
                oldest.used = False
                chances -= 1
                weights.append((reference, freed))
            else:
                counted_bytes -= freed
                forget(reference)
    return 0


def set_limit(Py_ssize_t entries):
    """Sets how many signatures are kept, and returns the former number."""
    global limit
    if entries < 1:
        raise ValueError(f"The cache must hold at least one signature, not {entries}.")
    former, limit = limit, entries
    evict(limit)
    return former


def size():
    """How many signatures are kept now."""
    return sum([reference() is not None for reference in list(ring)])


def clear():
    evict(0)
