"""Makes a transformation of a `torch.optim` class."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fshard.capture.recording import is_tracing
from fshard.compat.isolation import as_if_eager
from fshard.errors import ArgumentError
from fshard.errors.arguments import checks_arguments
from fshard.ir import spell
from fshard.optim.base import Transform, is_float, requiring, zero_count
from fshard.optim.formulas import Entry, Formula, Kind, record, treats_alone
from fshard.optim.scaling import rate_at, require_rate
from fshard.trees import Path, flatten, leaves_like

T = TypeVar("T")

# These choose among torch's kernels, which fshard's own replace. The plain loop is the one that is traced.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


class TorchState(NamedTuple):
    step: Tensor
    """The count that drives a schedule."""
    state: dict[str, Any]
    """For each key of the class's `state[parameter]`, a tree like the parameters, which may hold `None`."""


@checks_arguments("cls")
def from_torch(cls: Callable[..., Optimizer], **options: Any) -> Transform[TorchState]:
    """Does what `cls(params, **options)` does, by tracing its own step. `lr` may be a schedule.

    It serves any dense optimizer that needs no closure, and keeps tensors or numbers in `state[parameter]`.
    Others get an error that says why. For parameter groups, use `partitioned`.

    >>> optimizer, params = from_torch(torch.optim.Rprop, lr=0.5), {"w": torch.ones(2)}
    >>> state = optimizer.init(params)
    >>> state.state["step_size"]
    {'w': tensor([0.5000, 0.5000])}
    >>> optimizer.update({"w": torch.tensor([3.0, -3.0])}, state, params)[0]
    {'w': tensor([-0.5000,  0.5000])}
    """
    source = _Source(cls, options)
    if not is_tracing():
        source.rehearse()

    def init(params: Any) -> TorchState:
        step, (leaves, structure) = zero_count(params), flatten(params)
        state: defaultdict[str, list[Tensor | None]] = defaultdict(lambda: [None] * len(leaves))
        rate = source.rate(step)
        for members, formula in source.formulas(leaves, structure.paths()):
            for entry, tensor in formula.init([leaves[i] for i in members], rate).items():
                state[str(entry.key)][members[entry.position]] = tensor
        return TorchState(step, {key: structure.unflatten(column) for key, column in state.items()})

    @checks_arguments()
    def update(updates: T, state: TorchState, params: Any = None) -> tuple[T, TorchState]:
        if params is None:
            raise ArgumentError(f"{source.name} needs the parameters: call update(grads, state, params).")
        leaves, structure = flatten(params)
        with requiring("update's updates and state must be trees like its params"):
            changes = list(leaves_like(structure, updates))
            columns = {key: list(leaves_like(structure, tree)) for key, tree in state.state.items()}
        paths, rate = structure.paths(), source.rate(state.step)
        stepped = [p if is_float(grad) else None for p, grad in zip(leaves, changes, strict=True)]
        for members, formula in source.formulas(stepped, paths):
            given = {}
            for entry, value in formula.before.items():
                i = members[entry.position]
                x = (
                    leaves[i]
                    if entry.key is None
                    else columns[entry.key][i]
                    if entry.key in columns
                    else None
                )
                if not isinstance(x, Tensor) or (x.shape, changes[i].shape) != (value.shape, leaves[i].shape):
                    raise ArgumentError(
                        f"update's gradient or state for {_name(paths[i])} doesn't fit that parameter. The "
                        f"state must come from the init of this {source.name}, for these params."
                    )
                given[entry] = x.to(value.dtype)
            grads = [changes[i].to(leaves[i].dtype).resolve_conj() for i in members]
            for entry, new in formula.step(given, grads, rate).items():
                i = members[entry.position]
                if entry.key is None:  # in float32 or wider, so that adding it to a half gives `new` exactly
                    wide = torch.promote_types(new.dtype, torch.float32)
                    changes[i] = new.to(wide) - given[Entry(entry.position)].to(wide)
                else:
                    columns[entry.key][i] = new
        trees = {key: structure.unflatten(column) for key, column in columns.items()}
        return structure.unflatten(changes), TorchState(state.step + 1, trees)

    return Transform(init, update)


class _Source:
    """A class and its options, and the formulas that have been recorded from them."""

    def __init__(self, cls: Callable[..., Optimizer], options: dict[str, Any]) -> None:
        self.name = getattr(cls, "__name__", type(cls).__name__)
        lr = options.get("lr")
        self._schedule = lr if isinstance(lr, Tensor) or callable(lr) else None
        self._cls, self._options = cls, options | {key: False for key in _KERNEL_CHOICES if key in options}
        if self._schedule is not None:
            require_rate(lr)
            self._options["lr"] = 1.0  # as under a LambdaLR
        self._recorded: dict[object, Any] = {}
        if isinstance(cls, Optimizer | nn.Module) or (
            isinstance(cls, type) and not issubclass(cls, Optimizer)
        ):
            found = self.name if isinstance(cls, type) else f"an instance of {self.name}"
            raise ArgumentError(
                f"from_torch's cls must be a class of optimizers, such as torch.optim.Adam, not {found}."
            )
        with self._explaining(""), as_if_eager():
            sample = self._make([torch.zeros(2, 2, device="cpu", requires_grad=True)])
            closure = inspect.signature(sample.step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise TypeError(
                    "Its step needs a closure, to compute the loss again. An update gets one gradient."
                )
            if isinstance(sample, torch.optim.SparseAdam):
                raise TypeError("It takes only sparse gradients, and a sharded step's are dense. Use Adam.")

    def rehearse(self) -> None:
        """Raises if the recorded step and the class itself part ways, over a few steps on a small matrix.

        A class can tell a traced number from a plain one, as by `isinstance`, and no recording shows that.
        """
        start = torch.linspace(-1, 1, 6, dtype=torch.float64, device="cpu").view(3, 2)
        grads = [(start * k + 1).sin() for k in range(1, 4)]
        rate = None if self._schedule is None else start.new_ones(())
        try:
            formula = record(self._make, (Kind((3, 2), start.dtype),), rate is not None)
            values = {Entry(0): start.clone(), **formula.init([start], rate)}
            with as_if_eager():
                param = start.clone().requires_grad_()
                optimizer = self._make([param])
                for grad in grads:
                    values |= formula.step(values, [grad], rate)
                    param.grad = grad.clone()
                    optimizer.step()
        except Exception:  # it may not take such a parameter. `init` says what it has against the real ones
            return
        if not torch.allclose(values[Entry(0)] - start, param.detach() - start, rtol=1e-3, equal_nan=True):
            raise ArgumentError(
                f"from_torch can't use {self.name}. Traced, it takes other steps than it does itself. It may "
                "test the type of a number in its state or from item(), which is a 0-d tensor in a trace."
            )

    def rate(self, step: Tensor) -> Tensor | None:
        if self._schedule is None:
            return None
        rate = torch.as_tensor(rate_at(self._schedule, step), dtype=torch.float64, device=step.device)
        return rate.reshape(())

    def formulas(self, leaves: Sequence[Any], paths: Sequence[Path]) -> Iterator[tuple[list[int], Formula]]:
        """Yields the floating-point leaves in the groups that must be stepped together, with their step."""
        kinds = {i: Kind(tuple(p.shape), p.dtype) for i, p in enumerate(leaves) if is_float(p)}
        # A trace runs the class afresh, so that its guards see whatever Python state that reads.
        recorded = {} if is_tracing() else self._recorded

        def once(fn: Callable[..., T], members: Sequence[int]) -> T:
            key = fn, tuple(kinds[i] for i in members)
            if key not in recorded:
                leaf = f" on {_name(paths[members[0]])}, which is {spell(*kinds[members[0]])}"
                with self._explaining(leaf if len(members) == 1 else ""):
                    recorded[key] = fn(self._make, key[1], self._schedule is not None)
            result: T = recorded[key]
            return result

        alone = {i: once(record, [i]) for i in kinds}
        # Two leaves for each way in which the class treats one. They are tried by dtype, since torch's
        # Adafactor takes every parameter's epsilon from the first one's.
        samples: defaultdict[torch.dtype, list[int]] = defaultdict(list)
        ways: Counter[object] = Counter()
        for i, kind in kinds.items():
            way = kind.dtype, len(kind.shape), *(op.target for op in alone[i].ops)
            ways[way] += 1
            if ways[way] <= 2:
                samples[kind.dtype].append(i)
        if all(once(treats_alone, each * 2 if len(each) == 1 else each) for each in samples.values()):
            yield from (([i], formula) for i, formula in alone.items())
        else:
            yield list(kinds), once(record, list(kinds))

    def _make(self, params: list[Tensor]) -> Optimizer:
        optimizer = self._cls(params, **self._options)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"It makes a {type(optimizer).__name__}, but cls must make a torch.optim.Optimizer."
            )
        for group in optimizer.param_groups:
            group.update({key: False for key in _KERNEL_CHOICES if key in group})
        return optimizer

    @contextmanager
    def _explaining(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a class may refuse with any error
            raise ArgumentError(f"from_torch can't use {self.name}{where}. {error}") from error


def _name(path: Path) -> str:
    return ".".join(path) or "params"
