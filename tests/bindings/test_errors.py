import ctypes
import pickle
import threading

import numpy as np
import pytest
from support.project import run_python

from cudnn_cy import bindings as b
from cudnn_cy._core import loader
from cudnn_cy.bindings import errors


def fail(dims=(1,)):
    with pytest.raises(b.CudnnError) as caught:
        b.TensorDescriptor().set_nd(b.DataType.FLOAT, dims, (1,) * len(dims))
    return caught.value


def test_a_status_becomes_its_exception():
    error = fail()
    assert isinstance(error, b.NotSupportedError | b.BadParamError)
    assert error.function == "cudnnSetTensorNdDescriptor"
    assert "nbDims" in error.detail
    assert str(error) == f"cudnnSetTensorNdDescriptor returned CUDNN_STATUS_{error.status.name}: {error.detail}"
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), vars(again), str(again)) == (type(error), vars(error) | {"status": error.status}, str(error))


def test_classes_nest_by_category():
    assert b.NotSupportedShapeError.__mro__[1:3] == (b.NotSupportedError, b.CudnnError)
    assert issubclass(b.InternalDeviceAllocationFailedError, MemoryError)
    for status in list(b.Status)[1:]:
        assert errors.from_status(status).status is status
    newer = errors.from_status(2999)
    assert (type(newer), newer.status) == (b.BadParamError, 2999)


@pytest.mark.parametrize(
    ("kind", "detail"),
    [
        (b.ExecutionFailedCudaDriverError, "err 2 != CUDA_SUCCESS :: shimCuLaunchKernelEx"),
        (b.ExecutionFailedCudartError, "err 2 out of memory != cudaSuccess :: cudaGetLastError()"),
    ],
)
def test_a_launch_without_memory_is_a_memory_error(kind, detail):
    """The details are those of cuDNN 9.19 on an H100 that other processes have filled."""
    error = pickle.loads(pickle.dumps(errors.from_status(kind.status, "cudnnBackendExecute", detail)))
    assert isinstance(error, kind)
    assert isinstance(error, MemoryError)
    assert (error.status, error.detail) == (kind.status, detail)
    assert type(errors.from_status(kind.status, "cudnnBackendExecute", detail.replace("2", "200"))) is kind


def test_a_detail_that_someone_else_left_is_not_reported():
    library, x = ctypes.CDLL(str(loader.load().path)), b.TensorDescriptor()
    with pytest.raises(b.CudnnError) as alone:
        b.LRNDescriptor().set(0, 1.0, 1.0, 1.0)
    one = (ctypes.c_int * 1)(1)
    descriptor = b.LRNDescriptor()
    assert library.cudnnSetTensorNdDescriptor(ctypes.c_void_p(x.ptr), 0, 1, one, one) != 0
    with pytest.raises(b.CudnnError) as after:
        descriptor.set(0, 1.0, 1.0, 1.0)
    assert after.value.detail == alone.value.detail
    assert "nbDims" not in after.value.detail


def test_each_thread_gets_its_own_detail():
    expected = {dims: fail(dims).detail for dims in ((1,), (1, 1, -1, 1))}
    seen = {dims: set() for dims in expected}
    threads = [threading.Thread(target=lambda r=r: seen[r].update(fail(r).detail for _ in range(300))) for r in seen]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(expected.values())) == 2
    assert seen == {dims: {detail} for dims, detail in expected.items()}


def test_functions_that_return_no_status():
    version = b.get_version()
    assert version == loader.load().version
    assert b.get_property(b.LibraryPropertyType.MINOR_VERSION) == version // 100 % 100
    assert b.get_error_string(b.Status.BAD_PARAM) == "CUDNN_STATUS_BAD_PARAM"
    fail()
    assert b.get_last_error_string() == ""


def test_a_library_that_cannot_be_loaded_raises_from_any_function(tmp_path):
    printed = run_python(
        """
        import cudnn_cy
        for call in (cudnn_cy.bindings.get_version, cudnn_cy.bindings.TensorDescriptor):
            try:
                call()
            except cudnn_cy.LibraryError as error:
                print("absent.so" in str(error))
        """,
        CUDNN_CY_LIBRARY=str(tmp_path / "absent.so"),
    )
    assert printed.split() == ["True", "True"]


def test_a_handle_needs_a_gpu():
    code = """
        import cudnn_cy
        try:
            cudnn_cy.bindings.Handle()
        except cudnn_cy.NoDeviceError as error:
            print("refused")
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES="") == "refused"


def graph():
    return b.GnnCscGraph(None, None, None, None, 0, 0, 0, b.DataType.INT32, None)


NEWER = {
    "cudnnCausalConv1dForward": lambda: b.causal_conv_1d_forward(None, *[None] * 4, 0, 0, 0, 0, 0, 0),
    "cudnnLongFFTCausalConv1dGetBufferSizes": lambda: b.long_fft_causal_conv_1d_get_buffer_sizes(-1, -1, -1, -1, 0),
    "cudnnGnnAggSimpleForward": lambda: b.gnn_agg_simple_forward(None, graph(), *[None] * 5, -1, -1, -1, 0, 0),
    "cudnnGnnMhaSimpleForward": lambda: b.gnn_mha_simple_forward(
        None, graph(), *[None] * 9, -1, 0, b.GnnMhaParams(b.GnnActivationOp.LINEAR, 0.0, 0, 0), 0
    ),
}


@pytest.mark.parametrize("function", NEWER)
@pytest.mark.since("9.29", library=False)
def test_a_newer_function_reaches_the_library_or_names_its_version(function):
    library = loader.load()
    with pytest.raises(b.CudnnError) as caught:
        NEWER[function]()
    assert caught.value.function == function
    is_missing = not hasattr(ctypes.CDLL(str(library.path)), function)
    assert (f"cuDNN {library.version_text}" in str(caught.value)) == is_missing
    assert isinstance(caught.value, b.NotSupportedError) or not is_missing


@pytest.mark.since("9.29", library=False)
def test_a_function_that_an_older_library_lacks_names_itself_and_the_version(other_library):
    code = """
        from cudnn_cy import bindings as b
        print(b.get_version())
        try:
            b.long_fft_causal_conv_1d_get_buffer_sizes(2, 4, 4096, 4096, b.DataType.FLOAT)
        except b.NotSupportedError as error:
            print(error)
        print(b.TensorDescriptor().get_size_in_bytes())
    """
    version, message, afterwards = run_python(code, CUDNN_CY_LIBRARY=other_library).split("\n")
    assert "cudnnLongFFTCausalConv1dGetBufferSizes" in message
    assert f"cuDNN 9.{int(version) // 100 % 100}." in message
    assert message.endswith("which is new in cuDNN 9.26.0")
    assert afterwards == "0"


@pytest.mark.since("9.29", library=False)
def test_arguments_of_the_newer_functions_are_checked():
    with pytest.raises(TypeError, match="x must be on the GPU"):
        b.causal_conv_1d_forward(None, np.zeros(4), None, None, None, 1, 1, 1, 1, 0, 0)
    with pytest.raises(TypeError, match="stream must be a CUDA stream"):
        b.causal_conv_1d_forward("default", None, None, None, None, 1, 1, 1, 1, 0, 0)
    with pytest.raises(TypeError, match="graph must be a GnnCscGraph"):
        b.gnn_agg_simple_forward(None, None, *[None] * 5, 1, 1, 1, 0, 0)
    with pytest.raises(TypeError, match=r"GnnCscGraph\.csc_offsets must be on the GPU"):
        b.gnn_agg_simple_forward(None, graph()._replace(csc_offsets=np.zeros(2)), *[None] * 5, 1, 1, 1, 0, 0)


def test_the_log_callback_gets_whole_messages():
    records = []

    def receive(*record):
        records.append(record)

    before = b.get_callback()
    b.set_callback(b.SEV_ERROR_EN | b.SEV_INFO_EN, receive)
    try:
        assert b.get_callback()[1] is receive
        b.TensorDescriptor().set_4d(b.TensorFormat.NHWC, b.DataType.HALF, 2, 3, 4, 777)
    finally:
        b.set_callback(before[0], None)
    severity, debug, message = next(record for record in records if "cudnnSetTensor4dDescriptor" in record[2])
    assert severity is b.Severity.INFO
    assert debug.version == b.get_version()
    assert "777" in message.split("\n", 1)[1]
    assert b.get_callback()[1] is None


def test_a_log_callback_may_raise_and_may_stay_set_at_exit():
    code = """
        from cudnn_cy import bindings as b
        b.set_callback(b.SEV_INFO_EN, lambda *record: 1 / 0)
        kept = b.TensorDescriptor()
        print("went on")
    """
    assert run_python(code) == "went on"
