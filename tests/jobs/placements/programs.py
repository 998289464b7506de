"""Small random programs, each drawn from a seed along with its mesh, policy and specs."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.func import grad_and_value

import fshard
from fshard import Place, Replicate, Shard, Wrap
from jobs.placements.program_ops import OPS, Draw, Unsuitable

Tree = dict[str, Tensor]

MESHES = {
    1: [{"dp": 1}, {"dp": 1, "tp": 1}],
    2: [{"dp": 2}, {"tp": 2}, {"dp": 2, "tp": 1}, {"dp": 1, "tp": 2}],
    3: [{"dp": 3}, {"tp": 3}, {"dp": 1, "tp": 3}],
    4: [{"dp": 4}, {"tp": 4}, *[{"dp": 2, "tp": 2}] * 3, {"tp": 2, "dp": 2}, {"dp": 2, "cp": 1, "tp": 2}],
}
SIZES = (1, 2, 3, 4, 4, 5, 6, 6, 7, 8)
UPDATES = ("none", "gradients", "sgd", "momentum", "clipped", "in place", "twice")


@dataclass
class Program:
    axes: dict[str, int]
    params: Tree = field(default_factory=dict)
    batch: Tree = field(default_factory=dict)
    lines: list[tuple[str, Callable[..., Tensor], list[str]]] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    update: str = "none"
    decisions: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        head = f"mesh {self.axes}, update {self.update}, policy {self.decisions}, {self.options}"
        return "\n  ".join([head, *self.text, f"return {self.results}"])

    def policy(self, node: fshard.Node) -> Any:
        return self.decisions.get(node.path)

    def loss(self, params: Tree, batch: Tree) -> tuple[Tensor, list[Tensor]]:
        values = params | batch
        for name, op, reads in self.lines:
            values[name] = op(*(values[read] for read in reads))
        results = [values[name] for name in self.results]
        terms = [x.sum() / 8 if i % 2 else x.sin().sum() for i, x in enumerate(results)]
        return sum(terms[1:], terms[0]), results

    def step(self, params: Tree, moments: Tree, batch: Tree) -> tuple[Tree, Tree, Any]:
        if self.update == "none":
            return params, moments, self.loss(params, batch)
        for _ in range(2 if self.update == "twice" else 1):
            grads, out = grad_and_value(self.loss, has_aux=True)(params, batch)
            if self.update == "gradients":
                return params, grads, out
            if self.update == "clipped":
                norm = torch.stack([g.square().sum() for g in grads.values()]).sum().sqrt()
                grads = {k: g / (norm + 1) for k, g in grads.items()}
            if self.update in ("momentum", "in place"):
                moments = {k: moments[k].lerp(g, 0.3) for k, g in grads.items()}
                grads = {k: m / (grads[k].square() + 1).sqrt() for k, m in moments.items()}
            if self.update == "in place":
                out = out[0], [x.clone() for x in out[1]]
                params = {k: p.sub_(grads[k], alpha=0.05) for k, p in params.items()}
            else:
                params = {k: p - 0.05 * grads[k].tanh() for k, p in params.items()}
        return params, moments, out


def _place(rng: random.Random, names: list[str], ndim: int) -> Place:
    chosen = [name for name in names if rng.random() < 0.7]
    return Place(
        **{
            n: Shard(rng.randrange(-ndim, ndim)) if ndim and rng.random() < 0.85 else Replicate()
            for n in chosen
        }
    )


def _wrap(rng: random.Random, data_axes: list[str]) -> Wrap:
    return Wrap(
        rng.choice(["full_shard", "full_shard", "shard_grad_op", "no_shard"]),
        over=rng.choice(data_axes) if data_axes and rng.random() < 0.3 else None,
        layout=rng.choice(["flat", "flat", "rows"]),
        remat=rng.random() < 0.15,
    )


class _Author:
    """Writes a program one line at a time, running each to learn its shape."""

    def __init__(self, seed: int, ranks: int, ops: tuple[Callable[..., Any], ...]) -> None:
        self.ops = ops
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.program = Program(rng.choice(MESHES[ranks]))
        self.values: Tree = {}
        self.sizes = (0, *SIZES) if rng.random() < 0.15 else SIZES
        self.rows = rng.choice(self.sizes)

    def size(self) -> int:
        return self.rng.choice(self.sizes)

    def _add(self, name: str, x: Tensor, text: str = "") -> str:
        self.values[name] = x
        self.program.text.append(f"{name}: {list(x.shape)} {text}")
        return name

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def parameter(self, *shape: int) -> str:
        name = f"{self.rng.choice('ab')}.w{len(self.values)}"
        self.program.params[name] = self._normal(shape)
        return self._add(name, self.program.params[name])

    def data(self, *shape: int, below: int | None = None) -> str:
        name = f"x{len(self.values)}"
        x = self._normal(shape) if below is None else torch.randint(below, shape, generator=self.generator)
        self.program.batch[name] = x
        return self._add(name, x)

    def like(self, x: Tensor) -> str:
        """An earlier value of this shape, or a new one that broadcasts to it."""
        same = [k for k, v in self.values.items() if v.shape == x.shape and v.dtype == x.dtype]
        if same and self.rng.random() < 0.6:
            return self.rng.choice(same)
        shape = [1 if self.rng.random() < 0.2 else n for n in x.shape[self.rng.randint(0, x.ndim) :]]
        return self.rng.choice([self.parameter, self.parameter, self.data])(*shape)

    def place(self, ndim: int) -> Place:
        return _place(self.rng, list(self.program.axes), ndim)

    def line(self) -> None:
        floats = [k for k, v in self.values.items() if v.is_floating_point()]
        made = [name for name, _, _ in self.program.lines]
        source = made[-1] if made and self.rng.random() < 0.7 else self.rng.choice(floats)
        kind = self.rng.choice(self.ops)
        try:
            op, *others = kind(Draw(self.rng, self), self.values[source])
            result = op(*(self.values[name] for name in (source, *others)))
        except (Unsuitable, RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return
        if (
            result.ndim <= 5
            and math.prod(max(n, 1) for n in result.shape) <= 2000
            and (result.abs() < 1e3).all()
        ):
            chosen = [cell.cell_contents for cell in getattr(op, "__closure__", None) or ()]
            name = self._add(f"v{len(self.values)}", result, f"= {kind.__name__}{source, *others} {chosen}")
            self.program.lines.append((name, op, [source, *others]))

    def decide(self) -> None:
        rng, program = self.rng, self.program
        model_axes = [name for name in program.axes if name != "dp" and rng.random() < 0.8]
        data_axes = [name for name in program.axes if name not in model_axes]
        program.options["data_axes"] = tuple(data_axes)
        for path in ("", "a", "b"):
            if rng.random() < 0.6:
                program.decisions[path] = _wrap(rng, data_axes)
        for name, p in program.params.items():
            if model_axes and rng.random() < 0.7:
                program.decisions[name] = _place(rng, model_axes, p.ndim)
        if rng.random() < 0.35:
            program.options["in_specs"] = {2: {k: self.place(x.ndim) for k, x in program.batch.items()}}
        if rng.random() < 0.3:
            places = [self.place(self.values[name].ndim) for name in program.results]
            program.options["out_specs"] = (None, None, (None, places))
        if rng.random() < 0.5:
            program.options["donate_argnums"] = (0, 1)


def draw(seed: int, ranks: int, ops: tuple[Callable[..., Any], ...] = OPS) -> Program:
    author = _Author(seed, ranks, ops)
    rng, program = author.rng, author.program
    author.data(author.rows, *(author.size() for _ in range(rng.randint(0, 3))))
    author.parameter(*(author.size() for _ in range(rng.randint(0, 2))))
    length = rng.randint(2, 9)
    while len(program.lines) < length:
        author.line()
    read = {name for _, _, reads in program.lines for name in reads}
    program.results = [name for name, _, _ in program.lines if name not in read or rng.random() < 0.1]
    program.update = rng.choice(UPDATES)
    author.decide()
    return program
