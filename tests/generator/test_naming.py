import pytest

from cudnn_cy._codegen import macros, naming
from cudnn_cy._codegen.model import Enum, Enumerator


@pytest.mark.parametrize(
    ("c_name", "name"),
    [
        ("cudnnSetTensor4dDescriptor", "set_tensor_4d_descriptor"),
        ("cudnnRNNForward", "rnn_forward"),
        ("cudnnCTCLoss_v8", "ctc_loss_v8"),
        ("cudnnGetTensorNdDescriptor", "get_tensor_nd_descriptor"),
        ("cudnnIm2Col", "im2col"),
        ("cudnnGnnMhaGatV2Forward", "gnn_mha_gat_v2_forward"),
        ("linLayerID", "lin_layer_id"),
        ("alpha1", "alpha1"),
        ("lambda", "lambda_"),
    ],
)
def test_snake_case(c_name, name):
    assert naming.snake(c_name) == name


@pytest.mark.parametrize(
    ("c_name", "prefix", "name"),
    [
        ("CUDNN_DATA_HALF", "CUDNN_DATA_", "HALF"),
        ("CUDNN_CONVOLUTION_BWD_DATA_ALGO_0", "CUDNN_CONVOLUTION_BWD_DATA_ALGO_", "ALGO_0"),
        ("CUDNN_32BIT_INDICES", "CUDNN_", "INDICES_32BIT"),
        ("CUDNN_HEUR_MODES_COUNT", "CUDNN_HEUR_MODE_", "MODES_COUNT"),
        ("CUDNN_KIND_None", "CUDNN_KIND_", "None_"),
    ],
)
def test_member_names(c_name, prefix, name):
    assert naming.member_name(c_name, prefix) == name


def test_a_new_enum_drops_whole_words_only():
    def prefix(name, *members):
        return naming.new_prefix(Enum(name, tuple(Enumerator(m, 0, False) for m in members), False))

    assert prefix("cudnnFoo_t", "CUDNN_FOO_MAX", "CUDNN_FOO_MAXIMAL") == "CUDNN_FOO_"
    assert prefix("cudnnFooMode_t", "CUDNN_FOO_VERY_FAST") == "CUDNN_FOO_"


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("( 1U << A )", 4),
        ("1e-5", 1e-5),
        ("0.5f", 0.5),
        ("0xFFu", 255),
        ("010", 8),
        ("7 / A", 3),
        ("", None),
        ("f ( 1 )", None),
    ],
)
def test_macro_values(body, value):
    assert macros.evaluate(body.split(), {"A": 2}) == value
