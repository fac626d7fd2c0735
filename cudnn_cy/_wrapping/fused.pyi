from cudnn_cy._wrapping import type_aliases as _types
from cudnn_cy.bindings import descriptors, enums

def set_fused_ops_const_param_pack_attribute(
    const_pack: descriptors.FusedOpsConstParamPack,
    param_label: enums.FusedOpsConstParamLabel,
    param: descriptors.Descriptor | int | None,
) -> None: ...
def get_fused_ops_const_param_pack_attribute(
    const_pack: descriptors.FusedOpsConstParamPack, param_label: enums.FusedOpsConstParamLabel
) -> descriptors.Descriptor | int | None: ...
def set_fused_ops_variant_param_pack_attribute(
    var_pack: descriptors.FusedOpsVariantParamPack,
    param_label: enums.FusedOpsVariantParamLabel,
    ptr: _types.DevicePointer | float,
) -> None: ...
def get_fused_ops_variant_param_pack_attribute(
    var_pack: descriptors.FusedOpsVariantParamPack, param_label: enums.FusedOpsVariantParamLabel
) -> int | float: ...
