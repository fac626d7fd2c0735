"""The backend calls whose pointers are typed by an enum, and the checks that cuDNN leaves out."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, strlen

from cudnn_cy._core cimport marshal
from cudnn_cy._core.marshal cimport Buffer, Resource
from cudnn_cy._wrapping cimport handles
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.descriptors cimport BackendDescriptor, Descriptor, Handle

import numbers

import numpy as np

from cudnn_cy._core import loader
from cudnn_cy.bindings import _schema, constants, enums, errors, structs

cdef enum:
    SLOT = 16  # bytes: the largest element, a fraction
    SPARE = 64  # elements: cuDNN writes a whole fixed-size array for some attributes

cdef dict ATTRIBUTES = _schema.ATTRIBUTES
cdef dict ENUMS = _schema.ENUMS
cdef dict CLASSES = {}
cdef dict WIDTHS = {"INT64": 8, "INT32": 4}
cdef dict NUMPY_TYPES = {np.float32: "FLOAT", np.float64: "DOUBLE", np.int32: "INT32", np.int64: "INT64"}
cdef tuple POINTERS = ("DEVICE_POINTER", "HOST_VALUE", "SHAPES")
RETIRED = "retired"  # the key in `kept` of what is no attribute's value, but cuDNN may still point to
cdef dict CODES = {member.name: int(member) for member in enums.BackendAttributeType}
CODES.update(dict.fromkeys(POINTERS, CODES["VOID_PTR"]))


def _register(*classes):
    CLASSES.update({int(cls.kind): cls for cls in classes})


def _create(descriptor_type):
    cdef int kind = marshal.enum_value(descriptor_type, enums.BackendDescriptorType, "descriptor_type")
    cdef void* ptr = NULL
    try:
        with nogil:
            capi.check_status(capi.cudnnBackendCreateDescriptor(<capi.cudnnBackendDescriptorType_t>kind, &ptr))
    except errors.CudnnError as error:  # an unknown kind is reported as a failed allocation
        if hint := if_older(_schema.KINDS[kind].name):
            raise errors.NotSupportedError(hint, error.function) from None
        raise
    cdef Resource made = marshal.resource(ptr, <marshal.Destructor>capi.cudnnBackendDestroyDescriptor)
    made.kind = kind
    made.kept = {}
    return made


cdef str if_older(str feature):
    """What to say of a refusal by a library that is older than the headers; nothing for any other."""
    loaded = loader.load()
    if loaded.version >= capi.CUDNN_VERSION:
        return ""
    headers = f"{constants.MAJOR}.{constants.MINOR}.{constants.PATCHLEVEL}"
    return f"the loaded cuDNN {loaded.version_text} may be too old for {feature}, which cuDNN {headers} has"


def _borrowed(cls, Resource resource):
    if not hasattr(cls, "kind"):
        raise TypeError("a backend descriptor's kind cannot be read from its address: use the kind's own class")
    resource.kind = cls.kind
    resource.kept = {}
    resource.finalized = True
    return resource


def _kind(descriptor):
    return enums.BackendDescriptorType(handles.required(descriptor, BackendDescriptor, "the descriptor").kind)


def _given(descriptor):
    """The values that were set, by name."""
    cdef Resource held = handles.required(descriptor, BackendDescriptor, "the descriptor")
    return {
        short_name(name): entry[0][0] if name in ATTRIBUTES and not ATTRIBUTES[name].many else entry[0]
        for name, entry in held.kept.items()
        if isinstance(name, int)
    }


def _read(descriptor, name):
    """The value of a property."""
    cdef Resource held = handles.required(descriptor, BackendDescriptor, "the descriptor")
    attribute = ATTRIBUTES[name]
    # What was given comes back as it was: cuDNN answers only after finalizing, and not for every attribute.
    is_given = name in held.kept and attribute.types[0] != "CHAR"
    values = given(held, name) if is_given else backend_get_attribute(descriptor, name)
    if attribute.many or isinstance(values, str):
        return values
    return values[0] if values else None


def _ask(descriptor, int name, subject):
    """Some attributes are questions about another descriptor, which cuDNN answers with a count of 0 or 1."""
    attribute = ATTRIBUTES[name]
    cdef Resource held = part(descriptor, (), attribute.label)
    cdef Resource other = part(subject, attribute.kinds, attribute.label)
    return fetch(held, name, CODES["BACKEND_DESCRIPTOR"], 1, &other.ptr) > 0


cdef tuple given(Resource held, name):
    items, alive = held.kept[name]
    if not items or not isinstance(items[0], Descriptor):
        return items
    reopened = []
    for item, resource in zip(items, alive):
        if item.closed:
            item = type(item).__new__(type(item))
            item._attach(resource)
        reopened.append(item)
    return tuple(reopened)


cdef bint is_empty(Resource held, name):
    return name not in held.kept or not held.kept[name][0]


cdef str short_name(name):
    return ATTRIBUTES[name].label.decode().partition(".")[2] if name in ATTRIBUTES else str(name)


def backend_create_descriptor(descriptor_type):
    """Calls cudnnBackendCreateDescriptor. In every cuDNN 9. Returns an object of the kind's class in `backend`."""
    where = b"backend_create_descriptor: descriptor_type"
    return CLASSES[marshal.enum_value(descriptor_type, enums.BackendDescriptorType, where)]()


def backend_finalize(descriptor):
    """Calls cudnnBackendFinalize, unless the descriptor is finalized already. In every cuDNN 9."""
    cdef Resource held = handles.required(descriptor, BackendDescriptor, "backend_finalize: descriptor")
    if held.finalized:
        return
    kind = _schema.KINDS[held.kind]
    for group in kind.requires:
        if all([is_empty(held, name) for name in group]):
            raise ValueError(f"{kind.name} cannot be finalized without {' or '.join([short_name(n) for n in group])}")
    if kind.axis:
        check_axis(held, kind.axis[0], kind.axis[1])
    if kind.modes:
        check_mode(_given(descriptor), kind.modes)
    if kind.precision:
        retype_scales(descriptor, held, kind.precision)
    with nogil:
        capi.check_status(capi.cudnnBackendFinalize(held.ptr))
    held.finalized = True


cdef retype_scales(descriptor, Resource held, str precision):
    """cuDNN takes alpha and beta in either width, and some engines then read their bits in the compute type."""
    names = [name for name in held.kept if name in ATTRIBUTES and short_name(name).startswith(("alpha", "beta"))]
    part_name, _, type_name = precision.partition(".")
    parts = [given(held, name)[0] for name in held.kept if name in ATTRIBUTES and short_name(name) == part_name]
    if names and parts:
        is_double = getattr(parts[0], type_name) == enums.DataType.DOUBLE
        for name in names:
            value = held.kept[name][0][0]
            if not isinstance(value, np.integer):
                backend_set_attribute(descriptor, name, CODES["DOUBLE" if is_double else "FLOAT"], value)


cdef check_axis(Resource held, axis_name, tensors_name):
    """cuDNN indexes the tensors' dimensions with the axis before it checks anything."""
    axis, = given(held, axis_name)
    for tensor in given(held, tensors_name):
        if not 0 <= axis < len(tensor.dimensions):
            raise ValueError(f"{ATTRIBUTES[axis_name].label.decode()} is {axis}, which {tensor} does not have")


cdef check_mode(dict values, dict modes):
    if "mode" in values:
        mode = ENUMS["OPERATIONGRAPH_MODE"](values["mode"]).name
        if mode in modes and modes[mode] not in [_schema.KINDS[op.descriptor_type].name for op in values["ops"]]:
            raise ValueError(f"a graph of mode {mode} must hold an {modes[mode]}")


cdef object describe(int name, attribute_type, const char* where):
    """The schema of an attribute, narrowed to `attribute_type` if that is given."""
    attribute = ATTRIBUTES.get(name)
    if attribute_type is None:
        if attribute is None:
            raise TypeError(f"{marshal.text(where)} is needed, because the attribute {name} is not known here")
        return attribute
    code = marshal.enum_value(attribute_type, enums.BackendAttributeType, where)
    word = enums.BackendAttributeType(code).name
    if attribute is None:
        return _schema.Attribute(b"attribute %d" % name, ("DEVICE_POINTER" if word == "VOID_PTR" else word,), True)
    types = tuple([each for each in attribute.types if CODES[each] == code])
    if not types:
        raise TypeError(f"{attribute.label.decode()} holds {' or '.join(attribute.types)}, not {word}")
    return attribute._replace(types=types)


cdef str choose_type(tuple types, list items):
    """The first of an attribute's types that suits the values. A NumPy scalar asks for its own."""
    if len(types) > 1 and items:
        if NUMPY_TYPES.get(type(items[0])) in types:
            return NUMPY_TYPES[type(items[0])]
        if "BACKEND_DESCRIPTOR" in types and isinstance(items[0], BackendDescriptor):
            return "BACKEND_DESCRIPTOR"
        if "FRACTION" in types and not all([isinstance(item, numbers.Integral) for item in items]):
            return "FRACTION"
    return types[0]


def backend_set_attribute(descriptor, attribute_name, attribute_type, array_of_elements):
    """Calls cudnnBackendSetAttribute. In every cuDNN 9.

    descriptor: an open BackendDescriptor
    attribute_name: a BackendAttributeName, or the number of a newer attribute
    attribute_type: a BackendAttributeType, or None for the attribute's own
    array_of_elements: a sequence, or one value; descriptors and arrays in it are kept alive
    """
    cdef Resource held = handles.required(descriptor, BackendDescriptor, "backend_set_attribute: descriptor")
    cdef int name = marshal.signed_integer(attribute_name, 4, "backend_set_attribute: attribute_name")
    attribute = describe(name, attribute_type, "backend_set_attribute: attribute_type")
    cdef bytes where = attribute.label
    if attribute.read_only or attribute.is_question:
        raise AttributeError(f"{where.decode()} is read-only")
    if held.finalized:
        raise ValueError(f"{where.decode()} cannot be set, because the descriptor is finalized")

    cdef list items = as_items(array_of_elements, attribute)
    cdef str word = choose_type(attribute.types, items)
    cdef int64_t count = len(items)
    cdef list alive = []
    cdef Buffer buffer
    if not attribute.many and count != 1:
        raise ValueError(f"{where.decode()} takes one value, not {count}")
    if word == "CHAR":
        buffer = marshal.encoded(items[0], where)
        count = strlen(<char*>buffer.data) + 1
    elif word in WIDTHS:
        buffer = marshal.integers(items, WIDTHS[word], True, None, where)
    elif word in ENUMS:
        buffer = marshal.integers(items, sizeof(int), True, ENUMS[word], where)
        if word == "DATA_TYPE":
            check_data_types(items, where)
    else:
        buffer = Buffer((count + SPARE) * SLOT)
        for index, item in enumerate(items):
            store(buffer.data, index, item, word, attribute, alive)
    cdef int code = CODES[word]
    cdef capi.cudnnStatus_t status
    with nogil:
        status = capi.cudnnBackendSetAttribute(
            held.ptr, <capi.cudnnBackendAttributeName_t>name, <capi.cudnnBackendAttributeType_t>code, count, buffer.data
        )
    if status != capi.CUDNN_STATUS_SUCCESS and alive:  # it may have taken the first of them
        held.kept.setdefault(RETIRED, []).append(alive)
    try:
        capi.check_status(status)
    except errors.CudnnError as error:
        if hint := if_older(where.decode()):
            error.add_note(hint)
        raise
    if name in held.kept:  # cuDNN adds to some lists instead of replacing them
        alive += held.kept[name][1]
    held.kept[name] = (tuple(items), alive)


cdef check_data_types(list items, const char* where):
    for item in items:
        since = _schema.DATA_TYPES_SINCE.get(item)
        if since and since > loader.load().version:
            raise errors.NotSupportedDataTypeError(
                f"{marshal.text(where)}: {enums.DataType(item).name} needs cuDNN "
                f"{since // 10000}.{since // 100 % 100}, but {loader.load().version_text} is loaded"
            )


cdef list as_items(values, attribute):
    if attribute.types[0] == "SHAPES" or hasattr(values, "denominator"):
        return [values]
    if isinstance(values, (list, tuple, range)):
        return list(values)
    if isinstance(values, np.ndarray) and values.ndim == 1 and attribute.types[0] not in POINTERS:
        return list(values)
    return [values]


cdef store(void* data, Py_ssize_t index, item, str word, attribute, list alive):
    cdef bytes where = attribute.label
    cdef Resource held
    if word == "BOOLEAN":
        if not isinstance(item, (int, np.bool_)) or item not in (0, 1):
            raise TypeError(f"{where.decode()} must be True or False, not {item!r}")
        (<char*>data)[index] = bool(item)
    elif word == "FLOAT":
        (<float*>data)[index] = marshal.real(item, 4, where)
    elif word == "DOUBLE":
        (<double*>data)[index] = marshal.real(item, 8, where)
    elif word == "FRACTION":
        if not hasattr(item, "denominator"):
            raise TypeError(f"{where.decode()} must be a Fraction or an integer, not {type(item).__name__}")
        if item.denominator == 0:
            raise ValueError(f"{where.decode()} has the denominator 0")
        (<capi.cudnnFraction_t*>data)[index].numerator = marshal.signed_integer(item.numerator, 8, where)
        (<capi.cudnnFraction_t*>data)[index].denominator = marshal.signed_integer(item.denominator, 8, where)
    elif word == "HANDLE" or word == "BACKEND_DESCRIPTOR":
        held = handles.required(item, Handle, where) if word == "HANDLE" else part(item, attribute.kinds, where)
        alive.append(held)
        (<void**>data)[index] = held.ptr
    elif word == "SHAPES":
        store_vectors(<size_t*>data, item, where, alive)
    elif "HOST_VALUE" in attribute.types and isinstance(item, np.generic):
        (<void**>data)[index] = host_copy(item.tobytes(), alive)
    elif "DEVICE_POINTER" in attribute.types:
        (<void**>data)[index] = marshal.device_pointer(item, 0, None, False, where)
        alive.append(item)
    elif word == "HOST_VALUE":
        raise TypeError(f"{where.decode()} must be a NumPy scalar of the tensor's type, not {type(item).__name__}")
    else:
        raise TypeError(f"{where.decode()}: these bindings cannot pass the type {word}")


cdef Resource part(item, tuple kinds, const char* where):
    """A finalized descriptor of one of `kinds`; of any kind if there are none."""
    cdef Resource held = handles.required(item, BackendDescriptor, where)
    if len(kinds) > 1 and held.kind not in kinds:
        raise TypeError(f"{marshal.text(where)} must hold operations, not {type(item).__name__}")
    return handles.finalized(item, kinds[0] if len(kinds) == 1 else held.kind, where)


cdef void* host_copy(bytes content, list alive) except NULL:
    cdef Buffer buffer = Buffer(len(content) + SLOT)
    memcpy(buffer.data, <char*>content, len(content))
    alive.append(buffer)
    return buffer.data


cdef store_vectors(size_t* vector, rows, const char* where, list alive):
    """cuDNN reads a std::vector<std::vector<int64_t>> here. A vector is its start, its end and its capacity's end."""
    cdef marshal.Integers row
    cdef size_t start, end
    bounds = []
    for values in marshal.sequence(rows, where):
        row = marshal.integers(values, 8, True, None, where)
        alive.append(row)
        start = <size_t>row.data
        end = start + 8 * row.length
        bounds += [start, end, end]
    vector[0] = <size_t>host_copy(np.array(bounds, np.uintp).tobytes(), alive)
    vector[1] = vector[2] = vector[0] + sizeof(void*) * len(bounds)


cdef int64_t fetch(Resource held, int name, int code, int64_t capacity, void* data) except -1:
    cdef int64_t count = 0
    with nogil:
        capi.check_status(
            capi.cudnnBackendGetAttribute(
                held.ptr, <capi.cudnnBackendAttributeName_t>name, <capi.cudnnBackendAttributeType_t>code, capacity,
                &count, data
            )
        )
    return max(count, 0)


def backend_get_attribute(descriptor, attribute_name, attribute_type=None, requested_element_count=None, *, kind=None):
    """Calls cudnnBackendGetAttribute. In every cuDNN 9.

    descriptor: a finalized BackendDescriptor
    attribute_name: a BackendAttributeName, or the number of a newer attribute
    attribute_type: a BackendAttributeType, or None for the attribute's own
    requested_element_count: the most values to return, or None for all
    kind: the BackendDescriptorType of the values, for a newer attribute that holds descriptors

    Returns a tuple of the values, or a str for characters.
    """
    cdef Resource held = handles.required(descriptor, BackendDescriptor, "backend_get_attribute: descriptor")
    cdef int name = marshal.signed_integer(attribute_name, 4, "backend_get_attribute: attribute_name")
    attribute = describe(name, attribute_type, "backend_get_attribute: attribute_type")
    if not held.finalized:
        raise ValueError(f"{attribute.label.decode()} cannot be read before the descriptor is finalized")
    limit = requested_element_count
    if limit is not None:
        limit = marshal.unsigned_integer(limit, 4, "backend_get_attribute: requested_element_count")
    cdef str word = attribute.types[0]
    if attribute.is_question:
        raise TypeError(f"{attribute.label.decode()} is a question about another descriptor: call it with that one")
    if word in ("BACKEND_DESCRIPTOR", "HANDLE", "HOST_VALUE", "SHAPES") and not attribute.read_only:
        if name in held.kept:
            return given(held, name)[:limit]
        if name in ATTRIBUTES and built_here(held):  # cuDNN would follow the null pointer that it holds
            return ()
    if len(attribute.kinds) > 1 or word in ("HOST_VALUE", "SHAPES"):  # there is no one type to fill
        raise errors.NotSupportedError(f"{attribute.label.decode()} can be read only where it was set")

    # A short buffer would be filled without complaint, so ask for the length first.
    cdef int code = CODES[word]
    cdef int64_t capacity = fetch(held, name, code, 0, NULL) if attribute.many or word == "CHAR" else 1
    if capacity == 0 and word == "BACKEND_DESCRIPTOR" and not attribute.read_only:
        capacity = SPARE  # asked for no knob choices, cuDNN counts none
    if limit is not None:
        capacity = min(capacity, limit)
    cdef Buffer buffer = Buffer((capacity + SPARE) * (1 if word == "CHAR" else SLOT))
    cdef list slots = []
    if word == "BACKEND_DESCRIPTOR":  # cuDNN fills descriptors that the caller made
        if not attribute.kinds and kind is None:
            raise TypeError(f"backend_get_attribute: kind is needed, because the attribute {name} is not known here")
        slots = [backend_create_descriptor(attribute.kinds[0] if attribute.kinds else kind) for _ in range(capacity)]
        for index, slot in enumerate(slots):
            (<void**>buffer.data)[index] = (<BackendDescriptor>slot).handle
    cdef int64_t count = min(fetch(held, name, code, capacity, buffer.data), capacity) if capacity else 0
    if word == "CHAR":
        return marshal.text(<char*>buffer.data)
    if word == "BACKEND_DESCRIPTOR":
        return tuple([filled(slot, held) for slot in slots[:count]])
    return tuple([load(buffer.data, index, word, held) for index in range(count)])


cdef bint built_here(Resource held):
    """Whether all it holds was set one attribute at a time: not borrowed, filled by cuDNN or read from JSON."""
    names = held.kept.keys() - {RETIRED}
    return held.destroy != NULL and all([name in ATTRIBUTES and "CHAR" not in ATTRIBUTES[name].types for name in names])


cdef object filled(Descriptor slot, Resource source):
    cdef Resource held = slot._resource
    held.finalized = True
    held.kept[None] = source  # the copy may point into what it was read from
    return slot


cdef object load(void* data, Py_ssize_t index, str word, Resource source):
    if word == "INT64":
        return (<int64_t*>data)[index]
    if word == "INT32":
        return (<int*>data)[index]
    if word in ENUMS:
        return marshal.enum_member((<int*>data)[index], ENUMS[word])
    if word == "BOOLEAN":
        return (<char*>data)[index] != 0
    if word == "FLOAT":
        return (<float*>data)[index]
    if word == "DOUBLE":
        return (<double*>data)[index]
    if word == "FRACTION":
        return structs.Fraction((<int64_t*>data)[2 * index], (<int64_t*>data)[2 * index + 1])
    if word == "HANDLE":
        return handles.held_by(source, (<void**>data)[index], Handle)
    if word == "DEVICE_POINTER":
        return <size_t>(<void**>data)[index]
    raise TypeError(f"these bindings cannot read the type {word}")
