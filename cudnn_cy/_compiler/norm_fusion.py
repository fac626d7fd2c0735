"""Makes one node of a batch norm in training, perhaps an addition, and a ReLU.

It is no rule on single nodes: what reads the norm's statistics must move behind the ReLU.
"""

from __future__ import annotations

from cudnn_cy._compiler.partition import Uses
from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Node, Program, Value
from cudnn_cy._ir.norm_relu import NORM_RELU, SIGN_BITS, Chain, chains_to
from cudnn_cy._ir.pointwise import POINTWISE


def fuse_norms(program: Program) -> Program:
    nodes = program.nodes()
    uses = Uses(nodes, program.results)
    chains = {node: chain for node in nodes if (chain := _chain(node, uses))}
    if not chains:
        return program
    absorbed = {node for chain in chains.values() for node in (chain.norm, chain.add)}
    new: dict[Value, Value] = {}

    def rebuilt(node: Node) -> bool:
        chain = chains.get(node)
        operands = node.inputs if chain is None else (*chain.norm.inputs, *filter(None, [chain.addend]))
        if not all(value in new for value in operands):
            return False
        inputs = tuple(new[value] for value in operands)
        if chain is not None:
            mode = "batch_norm_add_relu" if chain.add else "batch_norm_relu"
            made = NORM_RELU.apply(*inputs, **{**chain.norm.params, "mode": mode})
            new.update(zip((node.output, *chain.norm.outputs[1:]), made[:-1], strict=True))
        elif node.op is SIGN_BITS and node.inputs[0].node in chains:
            new[node.output] = inputs[0].node.outputs[-1]
        else:
            copy = node if node.op in leaves.LEAVES else Node(node.op, inputs, node.params)
            new.update(zip(node.outputs, copy.outputs, strict=True))
        return True

    waiting: list[Node] = []
    for node in nodes:
        if node in absorbed:
            continue
        if not rebuilt(node):
            waiting.append(node)
        elif node in chains:
            waiting = [other for other in waiting if not rebuilt(other)]
    # Something is left waiting if an addend is computed from the statistics of its own norm.
    return program if waiting else program.with_results(new)


def _chain(relu: Node, uses: Uses) -> Chain | None:
    if relu.op is POINTWISE and relu.name == "relu":
        for chain in chains_to(relu.inputs[0]):
            inner = (chain.norm.output, relu.inputs[0])
            if all(len(uses.readers[value]) == 1 and value not in uses.results for value in inner):
                return chain
    return None
