"""The parameter packs of fused operations, whose values are typed by their label."""

from cudnn_cy._core cimport marshal
from cudnn_cy._core.marshal cimport Resource, Scalar
from cudnn_cy._wrapping cimport handles
from cudnn_cy.bindings cimport capi
from cudnn_cy.bindings.descriptors cimport FusedOpsConstParamPack, FusedOpsVariantParamPack

from cudnn_cy.bindings import _schema, descriptors, enums

ctypedef capi.cudnnFusedOpsConstParamPack_t ConstPack
ctypedef capi.cudnnFusedOpsConstParamLabel_t ConstLabel
ctypedef capi.cudnnFusedOpsVariantParamPack_t VariantPack
ctypedef capi.cudnnFusedOpsVariantParamLabel_t VariantLabel


cdef str value_type(int label, labels):
    if label not in _schema.FUSED_LABELS[labels]:
        raise TypeError(f"these bindings do not know what type of value goes with {labels(label)!r}")
    return _schema.FUSED_LABELS[labels][label]


def set_fused_ops_const_param_pack_attribute(const_pack, param_label, param):
    """Calls cudnnSetFusedOpsConstParamPackAttribute, which cuDNN has deprecated. In every cuDNN 9.

    param: the descriptor (or None) or the enum that the label calls for
    """
    cdef Resource pack = handles.required(const_pack, FusedOpsConstParamPack, "const_pack")
    cdef int label = marshal.enum_value(param_label, enums.FusedOpsConstParamLabel, "param_label")
    cdef str name = value_type(label, enums.FusedOpsConstParamLabel)
    cdef Resource held = None
    cdef int number = 0
    cdef void* pointer = &number
    if hasattr(enums, name):
        number = marshal.enum_value(param, getattr(enums, name), "param")
    else:
        held = handles.optional(param, getattr(descriptors, name), "param")
        pointer = held.ptr
    with nogil:
        capi.check_status(capi.cudnnSetFusedOpsConstParamPackAttribute(<ConstPack>pack.ptr, <ConstLabel>label, pointer))
    pack.keep(label, held)


def get_fused_ops_const_param_pack_attribute(const_pack, param_label):
    """Calls cudnnGetFusedOpsConstParamPackAttribute, which cuDNN has deprecated. In every cuDNN 9.

    Returns an enum, a copy of a descriptor, or None for a descriptor that is not set.
    """
    cdef Resource pack = handles.required(const_pack, FusedOpsConstParamPack, "const_pack")
    cdef int label = marshal.enum_value(param_label, enums.FusedOpsConstParamLabel, "param_label")
    cdef str name = value_type(label, enums.FusedOpsConstParamLabel)
    cdef int number = 0
    cdef int is_null = 0
    copy = None if hasattr(enums, name) else getattr(descriptors, name)()
    cdef void* pointer = <void*>&number if copy is None else <void*><size_t>copy.ptr
    with nogil:
        capi.check_status(
            capi.cudnnGetFusedOpsConstParamPackAttribute(<ConstPack>pack.ptr, <ConstLabel>label, pointer, &is_null)
        )
    if copy is None:
        return marshal.enum_member(number, getattr(enums, name))
    return None if is_null else copy


def set_fused_ops_variant_param_pack_attribute(var_pack, param_label, ptr):
    """Calls cudnnSetFusedOpsVariantParamPackAttribute, which cuDNN has deprecated. In every cuDNN 9.

    ptr: the device memory, which is kept alive, or the number that the label calls for
    """
    cdef Resource pack = handles.required(var_pack, FusedOpsVariantParamPack, "var_pack")
    cdef int label = marshal.enum_value(param_label, enums.FusedOpsVariantParamLabel, "param_label")
    cdef str name = value_type(label, enums.FusedOpsVariantParamLabel)
    cdef Scalar number
    cdef void* pointer = &number
    if name == "double":
        number.double_ = marshal.real(ptr, 8, "ptr")
    elif name == "int64_t":
        number.integer = marshal.signed_integer(ptr, 8, "ptr")
    else:
        pointer = marshal.device_pointer(ptr, 0, None, False, "ptr")
    with nogil:
        capi.check_status(
            capi.cudnnSetFusedOpsVariantParamPackAttribute(<VariantPack>pack.ptr, <VariantLabel>label, pointer)
        )
    pack.keep(label, ptr)


def get_fused_ops_variant_param_pack_attribute(var_pack, param_label):
    """Calls cudnnGetFusedOpsVariantParamPackAttribute, which cuDNN has deprecated. In every cuDNN 9.

    Returns an address or a number.
    """
    cdef Resource pack = handles.required(var_pack, FusedOpsVariantParamPack, "var_pack")
    cdef int label = marshal.enum_value(param_label, enums.FusedOpsVariantParamLabel, "param_label")
    cdef str name = value_type(label, enums.FusedOpsVariantParamLabel)
    cdef Scalar number
    number.integer = 0
    with nogil:
        capi.check_status(
            capi.cudnnGetFusedOpsVariantParamPackAttribute(<VariantPack>pack.ptr, <VariantLabel>label, &number)
        )
    if name == "double":
        return number.double_
    return number.integer
