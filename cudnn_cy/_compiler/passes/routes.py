"""Chooses for each product the library that runs it, and how much of the pointwise work after it that step takes.

An epilogue is fused only where that saves a pass over memory. Work that the next generated kernel does anyway is left
to it, since a product alone has the most engines to choose from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from cudnn_cy._compiler import matrices, primitives
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.cudnn import algorithms, compiled
from cudnn_cy._compiler.cudnn.faults.products import MISSED_TAPS, MIXED_GROUPS, ZERO_TAPS
from cudnn_cy._compiler.epilogues import Epilogue, Leaks
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.passes.orders import on_tensor_cores
from cudnn_cy._compiler.passes.sweep import Uses
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import cublas, dtypes
from cudnn_cy._ir import leaves, linear, promotion
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import POINTWISE

LONGEST_CHAIN = 8


class Router:
    def __init__(
        self,
        uses: Uses,
        places: Mapping[Value, Place],
        base: Mapping[Value, Value],
        stages: set[Value],
        context: Context,
    ) -> None:
        self.uses, self.places, self.base, self.stages, self.context = uses, places, base, stages, context
        self._taken: set[Node] = set()

    def choose(self, nodes: Sequence[Node]) -> list[Epilogue]:
        """It also updates the stages. Of two products that are added, the later takes the other as its skip."""
        found = []
        for node in reversed([node for node in nodes if node.op in primitives.PRODUCTS]):
            epilogue = self._best(node)
            inner = {each.output for each in epilogue.nodes}
            self.stages.difference_update(inner)
            self.stages.update(self.base[x] for each in epilogue.nodes for x in each.inputs if x not in inner)
            self.stages.add(epilogue.result)
            self._taken.update(epilogue.nodes)
            found.append(epilogue)
        return found

    def _best(self, node: Node) -> Epilogue:
        obstacle = None
        *_, best = candidates = list(filter(self._is_worthwhile, self._candidates(node)))
        while len(best.nodes) > 1 and (refusal := self.context.refusal(*best.nodes)):
            candidates.pop()
            best, obstacle = candidates[-1], refusal
        return best._replace(obstacle=obstacle)

    def _is_worthwhile(self, epilogue: Epilogue) -> bool:
        if len(epilogue.nodes) == 1:
            return True
        is_free = epilogue.route == "cublas" and epilogue.skip is None
        is_bytes = dtypes.itemsize(epilogue.nodes[0].inputs[0].dtype) == 1
        return is_free or is_bytes or epilogue.result in self.stages or costs.is_faster_fused(epilogue.nodes[0])

    def _candidates(self, node: Node) -> Iterator[Epilogue]:
        """From the least to the most that is fused."""
        chain, policy = self._chain(node), self.context.policy
        is_bytes = dtypes.itemsize(node.inputs[0].dtype) == 1
        product = matrices.product_of(node, *(self.places[x] for x in (*node.inputs, node.output)))
        is_forced = type(policy.engine) is int or algorithms.is_forced(node, policy)
        on_cublas = product is not None and node.inputs[0].dtype in cublas.TYPES and not is_forced
        on_cublas = on_cublas and (node.op is linear.MATMUL or costs.is_faster_as_matmul(node))
        alone = Epilogue((node,), "cublas" if on_cublas else "cudnn", leaks=self._leaks(node))
        yield alone
        if algorithms.is_forced(node, policy) or self.context.is_reference or any(alone.leaks):
            return
        patterns = list(self._patterns(alone, chain)) if on_cublas else []
        if on_cublas and product and self._takes_relu(node, product):
            patterns += [each for each in self._patterns(Epilogue((node,)), chain) if each.activation]
        elif not on_cublas and node.op is linear.CONV and not is_bytes and node.params["geometry"].groups == 1:
            patterns += self._patterns(alone, chain)  # with groups, those engines are up to 14 times as slow
        yield from patterns
        if is_bytes or (self.context.strategy.compiled_epilogues and not policy.dynamic):
            count = compiled.longest_chain(node, chain, self.places)
            yield from (
                Epilogue((node, *chain[:n]), "compiled") for n in range(len([alone, *patterns][-1].nodes), count + 1)
            )

    def _leaks(self, node: Node) -> Leaks:
        """A NaN spreads through zeros that we or cuDNN add."""
        if node.op not in (linear.CONV, linear.CONV_DATA) or self.context.is_reference:
            return Leaks()
        is_rough = on_tensor_cores(node, self.context) or node.inputs[0].dtype in promotion.FLOAT8
        adds_zeros = is_rough and (MIXED_GROUPS.applies(node) or ZERO_TAPS.applies(node))
        return Leaks(adds_zeros or "packing" in node.params, MISSED_TAPS.applies(node))

    def _takes_relu(self, node: Node, product: matrices.Product) -> bool:
        """cuDNN is shown a linear layer as a convolution of one pixel."""
        a, b, y = product
        is_linear = y.shape[0] == 1 and a.is_dense((0, 1, 2)) and b.is_dense((0, 2, 1)) and y.is_dense((0, 1, 2))
        is_convolution = node.op is linear.CONV or (node.op is linear.MATMUL and is_linear)
        return is_convolution and costs.is_faster_with_relu(node, product, self.context)

    def _chain(self, node: Node) -> list[Node]:
        """The pointwise nodes of which each is the only reader of the one before, and keeps its shape and layout."""
        chain: list[Node] = []
        y, order = node.output, self.places[node.output].order
        if not self.places[y].is_dense(order):
            return []
        while len(chain) < LONGEST_CHAIN and (reader := self.uses.only_reader(y)) and reader.op is POINTWISE:
            is_alike = reader.output.shape == y.shape and self.places[reader.output].is_dense(order)
            if not is_alike or reader in self._taken or reader.inputs.count(y) > 1 or reader.constant != node.constant:
                break
            chain.append(reader)
            y = reader.output
        return chain

    def _patterns(self, epilogue: Epilogue, chain: Sequence[Node]) -> Iterator[Epilogue]:
        for node in chain:
            y = epilogue.result
            other = next((x for x in node.inputs if x is not y), y)
            if epilogue.activation or node.output.dtype != y.dtype or y.dtype != epilogue.nodes[0].inputs[0].dtype:
                return
            rules = (rule for mode, rule in _PARTS if mode == node.name)
            if (grown := next(filter(None, (rule(self, epilogue, other) for rule in rules)), None)) is None:
                return
            yield (epilogue := grown._replace(nodes=(*grown.nodes, node)))

    def scale(self, epilogue: Epilogue, factor: Value) -> Epilogue | None:
        """The libraries take a scale of 0 to mean that NaN is not read."""
        alpha = leaves.literal_value(factor)
        return epilogue._replace(alpha=float(alpha)) if alpha and len(epilogue.nodes) == 1 else None

    def bias(self, epilogue: Epilogue, bias: Value) -> Epilogue | None:
        node, y = epilogue.nodes[0], epilogue.result
        if epilogue.route == "cudnn":
            axis: int | None = y.ndim - 1 if node.op is linear.MATMUL else 1
        else:  # along the fastest axis, which must be one of the matrix
            axis = self.places[y].fastest_axis
            axis = axis if axis in ((y.ndim - 2, y.ndim - 1) if node.op is linear.MATMUL else (1,)) else None
        is_vector = axis is not None and bias.ndim == y.ndim and bias.size == bias.shape[axis] == y.shape[axis]
        return epilogue._replace(bias=bias) if is_vector and bias.dtype == y.dtype and not epilogue.bias else None

    def skip(self, epilogue: Epilogue, skip: Value) -> Epilogue | None:
        y, nodes, beta = epilogue.result, epilogue.nodes, 1.0
        if (
            skip.node.name == "mul"
            and self.uses.only_reader(skip)
            and skip.dtype == y.dtype
            and skip not in self.stages
        ):
            for x, factor in (skip.node.inputs, skip.node.inputs[::-1]):
                if (number := leaves.literal_value(factor)) and self.base[x] in self.stages:
                    nodes, skip, beta = (*nodes, skip.node), x, float(number)
                    break
        is_alike = (skip.shape, skip.dtype) == (y.shape, y.dtype) and self.places[skip].is_dense(self.places[y].order)
        is_stored = self.base[skip] in self.stages or self._is_after_product(skip)
        return (
            epilogue._replace(nodes=nodes, skip=skip, beta=beta)
            if is_alike and is_stored and not epilogue.skip
            else None
        )

    def _is_after_product(self, value: Value) -> bool:
        """Whether it is a product plus a bias, which that step can store."""
        products = [
            x.node for x in value.node.inputs if x.op in (linear.CONV, linear.MATMUL) and self.uses.only_reader(x)
        ]
        is_biased = value.node.name == "add" and min(x.size for x in value.node.inputs) < value.size
        return is_biased and any(p.op is linear.MATMUL or p.params["geometry"].groups == 1 for p in products)

    def relu(self, epilogue: Epilogue, _: Value) -> Epilogue | None:
        return epilogue._replace(activation="relu") if epilogue.route == "cudnn" else None

    def gelu(self, epilogue: Epilogue, y: Value) -> Epilogue | None:
        """cuBLASLt's tanh has the digits of a half type only."""
        is_taken = epilogue.route == "cublas" and y.dtype in promotion.HALVES and epilogue.skip is None
        return epilogue._replace(activation="gelu_tanh") if is_taken else None


# The parts of activation(alpha * product + beta * skip + bias): a mode, and what a node of that mode may add.
_PARTS: list[tuple[str, Callable[[Router, Epilogue, Value], Epilogue | None]]] = [
    ("mul", Router.scale),
    ("add", Router.bias),
    ("add", Router.skip),
    ("relu", Router.relu),
    ("gelu_tanh", Router.gelu),
]
