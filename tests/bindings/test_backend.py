import fractions
import gc
import inspect

import numpy as np
import pytest
from support.fuzzing.backend_fuzz import convolution_graph, h100, heuristics, tensor
from support.project import run_python

from cudnn_cy import bindings as b
from cudnn_cy.bindings import backend

Name, Type = b.BackendAttributeName, b.BackendAttributeType


def test_each_kind_has_its_class():
    classes = {cls.kind: cls for cls in vars(backend).values() if isinstance(cls, type) and hasattr(cls, "kind")}
    assert set(classes) == set(b.BackendDescriptorType)
    made = b.backend_create_descriptor(b.BackendDescriptorType.ENGINECFG_DESCRIPTOR)
    assert (type(made), made.descriptor_type, made.finalized) == (backend.EngineConfig, made.kind, False)
    assert "byte_alignment" in inspect.signature(backend.Tensor).parameters


def test_attributes_by_keyword_property_and_name():
    x = backend.Tensor(data_type=b.DataType.HALF, dimensions=np.array([2, 3, 4]), unique_id=7)
    x.strides = [12, 4, 1]
    x.set_attribute(Name.TENSOR_BYTE_ALIGNMENT, Type.INT64, [16])
    b.backend_set_attribute(x, Name.TENSOR_IS_VIRTUAL, None, True)
    assert x.finalize() is x
    assert x.get_attribute(Name.TENSOR_DIMENSIONS) == (2, 3, 4)
    assert x.get_attribute(Name.TENSOR_STRIDES, Type.INT64, 2) == (12, 4)
    assert x.get_attribute(Name.TENSOR_IS_VIRTUAL) == (True,)
    assert x.get_attribute(Name.TENSOR_DATA_TYPE)[0] is b.DataType.HALF
    assert (x.unique_id, x.vector_count, x.ragged_offset_desc) == (7, 1, None)
    assert "strides=(12, 4, 1), byte_alignment=16" in repr(x)


@pytest.mark.since("9.8")
def test_fractions_and_json():
    half = fractions.Fraction(1, 2)
    resample = backend.Resample(
        mode=b.ResampleMode.BILINEAR,
        comp_type=b.DataType.FLOAT,
        spatial_dims=2,
        window_dims=(2, 2),
        strides=(half, b.Fraction(1, 2)),
        pre_paddings=(half, half),
        post_paddings=(1, 1),
        padding_mode=b.PaddingMode.EDGE_VAL_PAD,
    ).finalize()
    assert resample.get_attribute(Name.RESAMPLE_STRIDES, Type.FRACTION) == (b.Fraction(1, 2),) * 2
    assert "H100" in h100().json_representation


@pytest.mark.since("9.8")
def test_results_outlive_everything_they_were_built_from():
    graph = convolution_graph()
    with heuristics(graph) as source:
        configs = source.results
    graph.close()
    gc.collect()
    junk = [tensor(9) for _ in range(200)]
    assert any(b.BackendNumericalNote.TENSOR_CORE in config.engine.numerical_note for config in configs)
    assert {type(choice.knob_type) for config in configs for choice in config.knob_choices} == {b.BackendKnobType}
    assert len(junk) == 200


def test_a_part_can_be_read_after_it_was_closed():
    operation = convolution_graph().ops[0]
    operation.x.close()
    assert operation.x.get_attribute(Name.TENSOR_UNIQUE_ID) == (1,)


@pytest.mark.since("9.7")
def test_a_question_about_another_descriptor():
    assert convolution_graph().is_same_topology(convolution_graph())


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: backend.EngineConfig().finalize(), ValueError, "without engine"),
        (lambda: backend.ExecutionPlan().finalize(), ValueError, "without engine_config or json"),
        (lambda: backend.OperationPointwise().finalize(), ValueError, "without pw_descriptor"),
        (lambda: backend.OperationGraph(ops=[]).finalize(), (ValueError, b.CudnnError), "ops|SetAttribute"),
        (lambda: backend.EngineConfig(engine=tensor(1)), TypeError, "must be a backend.Engine, not Tensor"),
        (lambda: backend.OperationGraph(ops=[tensor(1)]), TypeError, "must hold operations"),
        (lambda: backend.OperationGraph(ops=[None]), TypeError, "not None"),
        (lambda: backend.OperationMatmul(adesc=backend.Tensor()), ValueError, "not finalized"),
        (lambda: backend.OperationMatmul(adesc=b.TensorDescriptor()), TypeError, "BackendDescriptor"),
        (
            lambda: backend.OperationConcat(axis=9, input_descs=[tensor(1)], output_desc=tensor(2)).finalize(),
            ValueError,
            "axis",
        ),
        (lambda: backend.Tensor(unique_id=2**63), OverflowError, "unique_id"),
        (lambda: backend.Tensor(unique_id=(1, 2)), ValueError, "one value"),
        (lambda: backend.Tensor(is_virtual=2), TypeError, "True or False"),
        (lambda: backend.Tensor(data_type=b.TensorFormat.NCHW), TypeError, "DataType"),
        (lambda: backend.Tensor().dimensions, ValueError, "before the descriptor is finalized"),
        (lambda: backend.Tensor().finalize(), b.CudnnError, "cudnnBackendFinalize"),
        (lambda: setattr(tensor(1), "unique_id", 2), ValueError, "finalized"),
        (lambda: setattr(backend.Tensor(), "dimension", 2), AttributeError, "dimension"),
        (lambda: setattr(backend.EngineHeuristics(), "results", []), AttributeError, "read-only"),
        (lambda: backend.EngineConfig().set_attribute(Name.ENGINECFG_ENGINE, Type.INT64, 1), TypeError, "holds"),
        (lambda: backend.VariantPack(data_pointers=[np.zeros(3)]), TypeError, "on the GPU"),
        (lambda: b.BackendDescriptor.from_ptr(64), TypeError, "kind"),
        (lambda: b.backend_execute(b.Handle.from_ptr(8), tensor(1), tensor(2)), TypeError, "ExecutionPlan"),
        (lambda: b.backend_execute(b.Handle.from_ptr(8), backend.ExecutionPlan(), None), ValueError, "not finalized"),
    ],
)
def test_misuse_raises(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.since("9.8")
def test_initializing_forgets_the_attributes():
    config = backend.EngineConfig(engine=heuristics(convolution_graph()).results[0].engine)
    config.initialize()
    assert "engine=" not in repr(config)
    with pytest.raises(ValueError, match="without engine"):
        config.finalize()


@pytest.mark.since("9.25", library=False)
def test_a_data_type_newer_than_the_library_is_refused(library):
    code = """
        from cudnn_cy import bindings as b
        print(b.get_version())
        rest = dict(dimensions=[8], strides=[1], unique_id=1, byte_alignment=16)
        for member in b.DataType:
            try:
                b.backend.Tensor(data_type=member, **rest).finalize()
            except b.CudnnError as error:
                print(error)
    """
    version, refusals = run_python(code, CUDNN_CY_LIBRARY=library).split("\n", 1)
    assert ("BYTE_BOOLEAN needs cuDNN 9.25" in refusals) == (int(version) < 92500)


@pytest.mark.since("9.25", library=False)
def test_a_kind_or_an_attribute_newer_than_the_library_names_both_versions(library):
    code = """
        from cudnn_cy import bindings as b
        print(b.get_version())
        for make in (b.backend.OperationRopeFwd, lambda: b.backend.Tensor(ragged_offset_multiplier=2)):
            try:
                make()
            except b.CudnnError as error:
                print(error, *getattr(error, "__notes__", ()))
    """
    version, _, refusals = run_python(code, CUDNN_CY_LIBRARY=library).partition("\n")
    assert refusals.count("may be too old for") == (2 if int(version) < 92000 else 0)
