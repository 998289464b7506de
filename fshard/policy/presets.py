"""Ready-made policies. They are values: they print as they were written, compare and pickle."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from fshard.errors import PolicyError
from fshard.errors.arguments import checks_arguments
from fshard.ir import Place
from fshard.policy.decisions import DECISIONS, Decision, Node, Policy, Wrap, check_policy, is_decision
from fshard.policy.paths import Sought, announce, first_match, split

_WRAP = Wrap()


@checks_arguments()
class Preset(ABC):
    """A policy that equals another of its class with equal attributes."""

    sought: Sought = frozenset()

    def __call__(self, node: Node) -> Decision:
        announce(self.sought)
        return self._decide(node)

    @abstractmethod
    def _decide(self, node: Node) -> Decision: ...

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.sought))


@checks_arguments()
class ModuleWrapPolicy(Preset):
    """Wraps the instances of these classes, and of their subclasses.

    >>> import torch
    >>> ModuleWrapPolicy({torch.nn.Linear})
    ModuleWrapPolicy({torch.nn.modules.linear.Linear})
    """

    def __init__(self, classes: type | Iterable[type], wrap: Wrap = _WRAP) -> None:
        self.classes = checked_classes(classes, "ModuleWrapPolicy", "ModuleWrapPolicy({Block})")
        self.wrap = checked_wrap(wrap, "ModuleWrapPolicy")
        self.sought = frozenset(self.classes)

    def _decide(self, node: Node) -> Decision:
        return self.wrap if node.type is not None and issubclass(node.type, self.classes) else None

    def __repr__(self) -> str:
        return f"ModuleWrapPolicy({spell_classes(self.classes)}{wrap_argument(self.wrap)})"


class _SizePolicy(Preset):
    def __init__(self, min_numel: int, wrap: Wrap) -> None:
        self.min_numel, self.wrap = min_numel, wrap

    def _decide(self, node: Node) -> Decision:
        return self.wrap if node.shape is None and node.unwrapped_numel >= self.min_numel else None

    def __repr__(self) -> str:
        return f"size_policy({self.min_numel}{wrap_argument(self.wrap)})"


@checks_arguments()
def size_policy(min_numel: int, wrap: Wrap = _WRAP) -> Policy:
    """Wraps a subtree, never a leaf, once it has `min_numel` elements that are not yet in a unit.

    >>> size_policy(100)(Node("blocks.0", None, numel=500, unwrapped_numel=120, shape=None))
    Wrap()
    """
    if isinstance(min_numel, bool) or not isinstance(min_numel, (int, float)) or not min_numel >= 0:
        raise PolicyError(f"size_policy takes a number of elements, zero or more, but got {min_numel!r}.")
    return _SizePolicy(min_numel, checked_wrap(wrap, "size_policy"))


class _PathPolicy(Preset):
    def __init__(self, decisions: Mapping[str, Decision]) -> None:
        self.decisions = dict(decisions)
        self._positions = {pattern: position for position, pattern in enumerate(decisions)}
        self._wildcards = [pattern for pattern in decisions if "*" in pattern]
        self.sought = frozenset(decisions)

    def _lookup(self, path: str) -> Decision:
        pattern = first_match(tuple(self._wildcards), path)
        if path in self.decisions and (pattern is None or self._positions[path] < self._positions[pattern]):
            pattern = path
        return None if pattern is None else self.decisions[pattern]

    def _decide(self, node: Node) -> Decision:
        if not node.aliases:
            return self._lookup(node.path)
        answers = {path: self._lookup(path) for path in (node.path, *node.aliases)}
        places = {path: answer for path, answer in answers.items() if isinstance(answer, Place)}
        if len({_meaning(place, node) for place in places.values()}) > 1:
            listed = " and ".join(f"{path} as {place!r}" for path, place in places.items())
            raise PolicyError(
                f"The policy's placements conflict: it places {listed}, but these are one tied parameter "
                f"of shape {node.shape}. Place it one way, under any of its names."
            )
        return next(filter(None, (*places.values(), *answers.values())), answers[node.path])

    def __repr__(self) -> str:
        return f"path_policy({self.decisions!r})"


@checks_arguments()
def path_policy(decisions: Mapping[str, Wrap | Place | bool | None]) -> Policy:
    """Decides by path. `*` is one segment or part of one, `**` any number, and the first match wins.

    A tied parameter is matched under each of its names.

    >>> policy = path_policy({"blocks.0": False, "blocks.*": Wrap()})
    >>> [policy(Node(path, None, 8, 8, None)) for path in ("blocks.0", "blocks.1", "blocks.1.up")]
    [False, Wrap(), None]
    """
    if not isinstance(decisions, Mapping):
        raise PolicyError(f"path_policy takes a dict from patterns to decisions, but got {decisions!r}.")
    for pattern, decision in decisions.items():
        if not isinstance(pattern, str):
            raise PolicyError(f"path_policy's patterns are strings such as 'blocks.*', but got {pattern!r}.")
        if not is_decision(decision):
            raise PolicyError(f"path_policy maps {pattern!r} to {decision!r}. Give it {DECISIONS}.")
    return _PathPolicy(decisions)


class _WithinPolicy(_PathPolicy):
    def __init__(self, decisions: Mapping[str, Decision], prefix: str) -> None:
        super().__init__(decisions)
        self.prefix, self.sought = prefix, frozenset()

    def _lookup(self, path: str) -> Decision:
        inner = super()._lookup(".".join(split(self.prefix, path)))
        return super()._lookup(path) if inner is None else inner


def also_within(policy: Policy, prefix: str) -> Policy:
    """Returns a path policy that also serves the subtree at `prefix` alone, as `distribute` gets it."""
    return _WithinPolicy(policy.decisions, prefix) if prefix and isinstance(policy, _PathPolicy) else policy


class _Combination(Preset):
    def __init__(self, policies: tuple[Policy, ...]) -> None:
        for policy in policies:
            check_policy(policy)
        self.policies = policies
        self.sought = frozenset().union(*(part.sought for part in policies if isinstance(part, Preset)))


class _OrPolicy(_Combination):
    def _decide(self, node: Node) -> Decision:
        decision: Decision = None
        for policy in self.policies:
            decision = policy(node)
            if not is_decision(decision) or decision:
                break
        return decision

    def __repr__(self) -> str:
        return f"or_policy({', '.join(map(repr, self.policies))})"


class _AndPolicy(_Combination):
    def _decide(self, node: Node) -> Decision:
        decision: Decision = None
        for policy in self.policies:
            decision = policy(node)
            if not is_decision(decision) or not decision:
                break
        return decision

    def __repr__(self) -> str:
        return f"and_policy({', '.join(map(repr, self.policies))})"


@checks_arguments()
def or_policy(*policies: Policy) -> Policy:
    """Returns a policy that gives the first truthy decision of these.

    >>> or_policy(path_policy({"head": Wrap("no_shard")}), size_policy(1000))
    or_policy(path_policy({'head': Wrap(strategy='no_shard')}), size_policy(1000))
    """
    return _OrPolicy(policies)


@checks_arguments()
def and_policy(*policies: Policy) -> Policy:
    """Returns a policy that gives the last one's decision, where all the decisions are truthy.

    >>> large_blocks = and_policy(size_policy(100), path_policy({"blocks.*": Wrap(remat=True)}))
    >>> [large_blocks(Node("blocks.0", None, numel, numel, None)) for numel in (10, 1000)]
    [None, Wrap(remat=True)]
    """
    return _AndPolicy(policies)


def checked_classes(classes: type | Iterable[type], owner: str, example: str) -> tuple[type, ...]:
    """Returns one class or several, sorted by name."""
    listed = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    for item in listed:
        if not isinstance(item, type):
            raise PolicyError(
                f"{owner} takes classes, as in {example}, but got {item!r}. "
                "Use type(module) for a module, or path_policy for a name."
            )
    return tuple(sorted({item for item in listed if isinstance(item, type)}, key=_class_name))


def checked_wrap(wrap: Wrap, owner: str) -> Wrap:
    if not isinstance(wrap, Wrap):
        raise PolicyError(f"{owner}'s wrap must be a Wrap, such as Wrap('shard_grad_op'), but is {wrap!r}.")
    return wrap


def _meaning(place: Place, node: Node) -> frozenset[tuple[str, int]]:
    """Returns the dimension that each axis splits, counted from the front."""
    dims = ((name, getattr(placement, "dim", None)) for name, placement in place.axes.items())
    return frozenset((name, dim + len(node.shape or ()) * (dim < 0)) for name, dim in dims if dim is not None)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def spell_classes(classes: Iterable[type]) -> str:
    return f"{{{', '.join(map(_class_name, classes))}}}"


def wrap_argument(wrap: Wrap) -> str:
    return "" if wrap == _WRAP else f", wrap={wrap!r}"
