"""Propagation on its own: a small function, traced and assigned, with no scheduling and no process group."""

import torch

from fshard.capture import trace
from fshard.compat.ops import op_name
from fshard.ir import MeshShape, spell
from fshard.ir.trace import Leaf
from fshard.passes.propagate import propagate
from fshard.policy import assign, path_policy
from fshard.trees import flatten

DP, TP, GRID = MeshShape(("dp",), (2,)), MeshShape(("tp",), (2,)), MeshShape(("dp", "tp"), (2, 2))


def name_of(op):
    """The op's name with no namespace or overload, such as "mm"."""
    return op_name(op.target).split(".")[1]


class Propagated:
    """`fn(*args)` after propagation.

    Args:
        policy: Decisions by pattern. If given, the first argument holds the parameters.
        specs: A `Place` for some arguments, by position. The others are batches.
        out: A `Place` for every result.
    """

    def __init__(self, fn, *args, mesh, policy=None, specs=None, out=None, rules=None):
        tensors, structure = flatten(args)
        pairs = zip(structure.paths(), tensors, strict=True)
        leaves = [Leaf(int(path[0]), path[1:], tuple(x.shape), x.dtype) for path, x in pairs]
        paths = []

        def flat(inputs):
            results, returned = flatten(fn(*structure.unflatten(inputs)))
            paths[:] = returned.paths() if policy is not None else [("result",)] * len(results)
            return results

        self.mesh, self.trace = mesh, trace(flat, leaves, torch.device("cpu"))
        self.assignment = assign(
            self.trace,
            leaves,
            paths,
            mesh,
            path_policy(policy or {}),
            params=() if policy is None else (0,),
            data_axes=tuple(name for name in mesh.names if name == "dp"),
            in_specs=[(specs or {}).get(leaf.arg) for leaf in leaves],
            out_specs=[out] * len(paths),
            incoming=[None] * len(leaves),
        )
        self.placed = propagate(self.trace.graph, self.assignment, mesh, rules or {})

    def ops(self, *names):
        """The ops with these names, by default all, in order."""
        return [op for op in self.placed.graph.ops if not names or name_of(op) in names]

    def choices(self, *names):
        return [self.placed.choices[op] for op in self.ops(*names)]

    def lines(self, *names):
        """Each of those ops as "mm [8, 4@tp], [4@tp, 6] -> [8, 6]+tp". Only float32 is left unsaid."""
        return [
            f"{name_of(op)} {self._spelled(op.inputs, choice.inputs)} -> "
            f"{self._spelled(op.results, choice.outputs)}".replace("  ", " ")
            for op, choice in zip(self.ops(*names), self.choices(*names), strict=True)
        ]

    def moves(self):
        """Each value that is read or returned in another layout than it is made in, as "made -> read"."""
        graph, made = self.placed.graph, self.placed.layouts()
        reads = [
            pair for op in graph.ops for pair in zip(op.inputs, self.placed.choices[op].inputs, strict=True)
        ]
        return [
            f"{self._spelled([value], [made[value]])} -> {self._spelled([value], [layout])}"
            for value, layout in dict.fromkeys(
                [*reads, *zip(graph.outputs, self.placed.outputs, strict=True)]
            )
            if layout != made[value]
        ]

    def _spelled(self, values, layouts):
        pairs = zip(values, layouts, strict=True)
        return ", ".join(
            spell(x.shape, x.dtype, layout, self.mesh).removeprefix("f32") for x, layout in pairs
        )
