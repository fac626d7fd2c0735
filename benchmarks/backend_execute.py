"""The host time of one cudnnBackendExecute from C, through cimport and from Python.

All three run the same plan on the same handle and memory. The convolution is tiny, so that the GPU keeps up.
"""

import ctypes
from functools import partial

import harness
import numpy as np

from cudnn_cy import asarray, empty
from cudnn_cy import bindings as b

SHAPES = {1: (1, 8, 8, 8), 2: (8, 8, 1, 1), 3: (1, 8, 8, 8)}  # x, w and y, by unique id


def tiny_convolution(handle: b.Handle, engine: int | str | None = None) -> b.backend.ExecutionPlan:
    x, w, y = (
        b.backend.Tensor(
            data_type=b.DataType.HALF,
            dimensions=(n, c, height, width),
            strides=(height * width * c, 1, width * c, c),
            unique_id=unique_id,
            byte_alignment=16,
        ).finalize()
        for unique_id, (n, c, height, width) in SHAPES.items()
    )
    conv = b.backend.Convolution(
        comp_type=b.DataType.FLOAT,
        conv_mode=b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=2,
        pre_paddings=(0, 0),
        post_paddings=(0, 0),
        dilations=(1, 1),
        filter_strides=(1, 1),
    ).finalize()
    operation = b.backend.OperationConvolutionForward(x=x, w=w, y=y, conv_desc=conv, alpha=1.0, beta=0.0).finalize()
    graph = b.backend.OperationGraph(ops=[operation], handle=handle).finalize()
    for config in b.backend.EngineHeuristics(operation_graph=graph, mode=b.BackendHeurMode.A).finalize().results:
        if engine not in (None, config.engine.global_index):
            continue
        try:
            return b.backend.ExecutionPlan(engine_config=config, handle=handle).finalize()
        except b.NotSupportedError:
            continue
    raise SystemExit("No engine runs the convolution.")


def main() -> None:
    handle = b.Handle()
    plan = tiny_convolution(handle)
    pack = b.backend.VariantPack(
        unique_ids=list(SHAPES),
        data_pointers=[asarray(np.ones(shape, np.float16)) for shape in SHAPES.values()],
        workspace=empty((plan.workspace_size,), "uint8"),
    ).finalize()
    addresses = (handle.ptr, plan.ptr, pack.ptr)

    # By now that name means the copy of cuDNN that the bindings loaded.
    entry_point = ctypes.CDLL("libcudnn.so.9").cudnnBackendExecute
    repeat_in_c = partial(harness.load_c("execute_from_c").repeat, entry_point, *map(ctypes.c_void_p, addresses))

    def from_c(calls: int) -> None:
        if status := repeat_in_c(calls):
            raise SystemExit(f"cudnnBackendExecute failed with {b.Status(status).name}.")

    def from_python(calls: int) -> None:
        for _ in range(calls):
            b.backend_execute(handle, plan, pack)

    from_cython = partial(harness.load_cython("execute_from_cython").repeat, *addresses)
    times = harness.host_times({"C": from_c, "cimport": from_cython, "Python": from_python})

    print(f"Host time of backend_execute, median ({harness.machine()})")
    for name, microseconds in times.items():
        print(f"{name:<8} {microseconds:6.2f} us {microseconds / times['C']:7.3f} x C")


if __name__ == "__main__":
    main()
