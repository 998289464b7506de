"""Which modules the step calls, and which of its arguments they use as their weights."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fshard.capture.origins import Origins
from fshard.capture.recorder import Recorder
from fshard.compat.fakes import is_fake, wraps_fakes
from fshard.compat.frames import Unwatched
from fshard.compat.tensors import innermost
from fshard.compat.tracing import no_function_modes
from fshard.ir.graph import Value
from fshard.ir.trace import Leaf, Modules
from fshard.trees.packed import is_packed, named_parts

_MAX_ANCESTORS = 256  # how far back to look for the leaf behind a computed weight


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _prefix(path: str, name: str) -> str | None:
    """Returns what comes before `name` in a path that ends with it."""
    return path[: -len(name)].removesuffix(".") if f".{path}".endswith(f".{name}") else None


def _fake_parts(name: str, weight: Tensor) -> list[tuple[str, Tensor]]:
    """Returns the tensors that may be leaves. A module's own quantized weight has none."""
    return named_parts(name, weight) if not is_packed(weight) or wraps_fakes(weight) else []


class ModuleWatcher:
    def __init__(
        self,
        recorder: Recorder,
        origins: Origins,
        leaves: Sequence[Leaf],
        values: Sequence[Value],
        on_outermost: Callable[[nn.Module], None],
    ) -> None:
        self._recorder, self._origins, self._leaves, self._on_outermost = (
            recorder,
            origins,
            leaves,
            on_outermost,
        )
        self._indices = {value: index for index, value in enumerate(values)}
        self._thread = threading.get_ident()
        self._stack: list[
            tuple[nn.Module, dict[int, str], str]
        ] = []  # module, paths by id, its caller's path
        self._types: dict[tuple[int | str, str], type] = {}
        self._aliases: dict[int, dict[str, None]] = defaultdict(dict)
        self._owned: set[int] = set()
        self.own_parameters: dict[nn.Module, dict[str, Tensor]] = {}  # of outermost modules, if not swapped

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def result(self) -> Modules:
        aliases = {index: tuple(paths) for index, paths in self._aliases.items()}
        return Modules(self._types, aliases, frozenset(self._owned))

    def _enter(self, module: nn.Module, args: object) -> None:
        if threading.get_ident() != self._thread:
            return
        paths = self._stack[-1][1] if self._stack else {}
        if id(module) not in paths:
            with Unwatched(), no_function_modes():
                self._on_outermost(module)
                paths = paths | self._match(module)
        self._stack.append((module, paths, self._origins.module))
        self._origins.module = paths[id(module)]

    def _leave(self, module: nn.Module, args: object, result: object) -> None:
        if threading.get_ident() == self._thread and self._stack and self._stack[-1][0] is module:
            self._origins.module = self._stack.pop()[2]

    def _match(self, root: nn.Module) -> dict[int, str]:
        """Notes what `root` says about the leaves. Returns the path of each module in it, by id."""
        names: dict[int, list[str]] = defaultdict(list)
        weights = chain(
            root.named_parameters(remove_duplicate=False), root.named_buffers(remove_duplicate=False)
        )
        for name, tensor in chain.from_iterable(_fake_parts(*weight) for weight in weights):
            if (index := self._leaf_behind(tensor, name)) is not None:
                names[index].append(name)
        self._owned.update(names)
        if own := {name: p for name, p in root.named_parameters() if not (is_fake(p) or is_packed(p))}:
            self.own_parameters[root] = dict(own)

        prefixes: dict[tuple[int | str, str], None] = {}
        respelled: dict[tuple[int | str, str], set[str]] = defaultdict(set)
        for index, spellings in names.items():
            leaf = self._leaves[index]
            found = [prefix for name in spellings if (prefix := _prefix(leaf.path, name)) is not None]
            if found:
                prefix = min(found, key=len)
                prefixes[leaf.arg, prefix] = None
                for name in spellings:
                    if _join(prefix, name) != leaf.path:
                        self._aliases[index][_join(prefix, name)] = None
                continue
            ours, theirs = leaf.path.split("."), spellings[0].split(".")
            for up in range(1, min(len(ours), len(theirs)) + 1):
                if up < len(ours) or up == len(theirs):
                    respelled[leaf.arg, ".".join(theirs[:-up])].add(".".join(ours[:-up]))

        modules = dict(root.named_modules(remove_duplicate=False))
        places = {name: [(arg, _join(prefix, name)) for arg, prefix in prefixes] for name in modules}
        for (arg, name), spelled in respelled.items():
            if len(spelled) == 1 and name in places:
                places[name].append((arg, spelled.pop()))
        paths: dict[int, str] = {}
        for name, module in modules.items():
            for place in places[name]:
                self._types.setdefault(place, type(module))
            paths.setdefault(
                id(module), places[name][0][1] if places[name] else _join(self._origins.module, name)
            )
        return paths

    def _leaf_behind(self, tensor: Tensor, name: str) -> int | None:
        """Returns the one leaf that a weight was made from, or the nearest of several that bears its name."""
        tensor = innermost(tensor)
        if not self._recorder.fakes.owns(tensor):
            return None
        queue = [self._recorder.value_of(tensor)]
        seen, found = set(queue), []
        for value in queue:
            if value in self._indices:
                index = self._indices[value]
                if _prefix(self._leaves[index].path, name) is not None:
                    return index
                found.append(index)
            elif op := self._recorder.builder.producers.get(value):
                if len(seen) > _MAX_ANCESTORS:
                    return None
                queue += [x for x in dict.fromkeys(op.inputs) if x not in seen]
                seen.update(op.inputs)
        return found[0] if len(found) == 1 else None
