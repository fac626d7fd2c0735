"""Products of floats on cuBLASLt, with the scale, bias, skip and GELU that it takes at no cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cudnn_cy._compiler import matrices
from cudnn_cy._compiler.caching import disk, process
from cudnn_cy._compiler.calls import Call, Locate
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.epilogues import Epilogue
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.matrices import SWAPPED
from cudnn_cy._compiler.places import INDEX_LIMIT, Place
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import cublas, dtypes
from cudnn_cy._runtime import matmul_steps, steps

FUNCTION = "cublasLtMatmul"
MOST_WORKSPACE = 32 << 20  # what its kernels for Hopper ask for
MOST_RIVALS = 8


class Algorithms:
    """Those for one problem, best first."""

    def __init__(self, problem: cublas.Problem, policy: Policy, target: Target) -> None:
        assert target.device is not None
        limit = MOST_WORKSPACE if policy.workspace_limit is None else min(policy.workspace_limit, MOST_WORKSPACE)
        self.product = cublas.Descriptors(problem, target.device)
        self.found = self.product.algorithms(MOST_RIVALS if policy.autotune else 1, limit)
        self.is_tuned = len(self.found) < 2
        if not self.is_tuned:
            self._key = ("rank", problem, limit, target.identity, cublas.version())
            if (rank := disk.load(self._key)) and int(rank) < len(self.found):
                self.found, self.is_tuned = [self.found[int(rank)]], True

    def adopt(self, rivals: list[cublas.Algorithm], rank: int, label: str) -> None:
        """The disk keeps its rank, since equal algorithms need not have equal bytes."""
        self.found, self.is_tuned = [rivals[rank]], True
        disk.store(self._key, "plan", label, str(rank).encode())


@dataclass(eq=False, kw_only=True)
class MatmulCall(Call):
    kind = "fixed"

    problem: cublas.Problem
    operands: list[Place | None]  # a, b, c, d and the bias
    alpha: float
    beta: float
    algorithms: Algorithms | None  # None without a GPU

    @property
    def engine(self) -> str:
        return FUNCTION

    @property
    def engine_kind(self) -> str:
        return "fixed function"

    def build(self, target: Target) -> bool:
        assert self.algorithms is not None
        self.algorithm = self.algorithms.found[0]
        self.scratch.size = self.algorithm.workspace
        return True

    def link(self, locate: Locate, target: Target) -> steps.Launch:
        return self.launch(self.algorithm, [*map(locate, self.operands), locate(self.workspace)])

    def launch(self, algorithm: cublas.Algorithm, addresses: list[tuple[int, int]]) -> steps.Launch:
        assert self.algorithms is not None
        return matmul_steps.Matmul(self.algorithms.product, algorithm, self.alpha, self.beta, addresses)


def _described(place: Place) -> cublas.Matrices:
    (batch, rows, columns), by_columns = place.shape, matrices.pitch(place.permute(SWAPPED))
    sizes = (rows, columns, by_columns) if by_columns else (columns, rows, matrices.pitch(place) or 0)
    if max(batch, *sizes) >= INDEX_LIMIT:
        raise Refused("cuBLASLt takes matrices of fewer than 2**31 rows and columns")
    batch_stride = place.strides[0] * (batch > 1)
    alignment = math.gcd(place.alignment, batch_stride * dtypes.itemsize(place.dtype))
    return cublas.Matrices(place.dtype, *sizes, batch_stride, alignment, not by_columns)


def lower(lowering: Lowering, epilogue: Epilogue) -> None:
    node, result, policy = epilogue.nodes[0], lowering.places[epilogue.result], lowering.policy
    lowering.check_errata(epilogue.nodes, FUNCTION)
    product = matrices.product_of(node, lowering.places[node.inputs[0]], lowering.places[node.inputs[1]], result)
    if product is None:
        raise Refused("its operands are no matrices in memory")
    # cuBLASLt's result is column-major, and its bias runs down a column.
    is_column_major = product.y.shape[1] > 1 and product.y.strides[1] == 1
    a, b, y = product if is_column_major else product.transposed()
    skip = lowering.dense(lowering.places[epilogue.skip], result.order) if epilogue.skip else None
    bias = lowering.dense(lowering.places[epilogue.bias]) if epilogue.bias else None
    flags = bias is not None, epilogue.activation is not None, policy.allow_tf32
    problem = cublas.Problem(y.shape[0], _described(a), _described(b), _described(y), *flags)
    algorithms = None
    if lowering.target.device is not None:
        algorithms = process.cached(
            (problem, policy, lowering.target), lambda: Algorithms(problem, policy, lowering.target)
        )
        if not algorithms.found:
            raise Refused("cuBLASLt has no algorithm for it")
    call = MatmulCall(
        reads=[place for place in (a, b, skip, bias) if place],
        writes=[result],
        in_place=epilogue.in_place(skip, result, [place for place in (a, b, bias) if place]),
        problem=problem,
        operands=[a, b, skip or y, y, bias],
        alpha=epilogue.alpha,
        beta=epilogue.beta if skip else 0.0,
        algorithms=algorithms,
    )
    lowering.add(call, epilogue.nodes, {epilogue.result: result})
