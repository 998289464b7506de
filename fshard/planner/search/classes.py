"""Groups a folded step's ops into classes that take the same option on one mesh axis."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fshard.capture import expand
from fshard.compat.ops import Target, torch_decomposition
from fshard.ir import WHOLE, Cut, Layout, Slot, Split, State
from fshard.ir.graph import Op, Value
from fshard.ir.loops import TOTAL, trips_by_section
from fshard.manual.linear import SETTLE
from fshard.passes.folding import Folded
from fshard.passes.propagate import Choice, Execution, Placed
from fshard.passes.propagate.choices import info_of, whole_option
from fshard.planner.formatting import pattern
from fshard.rules import Option, Rule, compatible, options, own_decomposition, rule_for

_DEEPEST_EXPANSION = 6


@dataclass(eq=False)
class OpClass:
    """Ops that take the same option, or parameters that take the same placement."""

    options: list[Option]
    op: Op | None = None  # the first of them, unless they are parameters
    layouts: tuple[Layout, ...] = ()  # of its inputs and results, on the other axes
    count: int = 0
    slots: dict[Slot, None] = field(default_factory=dict)


Terminal = tuple[OpClass, int]
"""A class's result, or one of its inputs. A parameter has one of each, since its gradient comes back."""


class Classes:
    """Splits start only at parameters: an axis that splits the batch instead is a data axis."""

    def __init__(
        self,
        placed: Placed,
        folded: Folded,
        slots: Iterable[Slot],
        axis: int,
        ranks: int,
        rules: Mapping[Target, Rule],
    ) -> None:
        """`placed` is the folded job's graph, and `slots` are those of all the parameters."""
        self._folded, self._axis, self._ranks, self._rules = folded, axis, ranks, rules
        self._trips = trips_by_section(placed.graph.ops)
        self.by_key: dict[Hashable, OpClass] = {}
        self.makers: dict[Value, Terminal] = {}  # the other values are replicated
        self.readers: defaultdict[Value, dict[Terminal, None]] = defaultdict(dict)
        self.layouts = placed.layouts()
        self._renamed: dict[Value, Value] = {}
        self._weights: dict[Value, Slot] = {}  # and what is made from one of them alone
        self._seen: Counter[Hashable] = Counter()
        self.times: dict[Value, int] = {}  # how many values of the whole step each stands for
        for value, port in zip(placed.graph.inputs, folded.inputs, strict=True):
            self.times[value] = folded.times(port.layer)
        for slot in slots:
            self._parameter(slot)
        for value, layout in zip(placed.graph.inputs, placed.inputs, strict=True):
            if layout.slot:
                self._stored(value, layout.slot)
        for op in placed.graph.ops:
            self._visit_placed(op, placed.choices[op])
        for value, layout in zip(placed.graph.outputs, placed.outputs, strict=True):
            if layout.slot:
                self.readers[self._renamed.get(value, value)][self._parameter(layout.slot), 0] = None

    def _times(self, op: Op, of_result: bool = False) -> int:
        """Returns how often the whole step runs the op, or makes its result: a loop has one total."""
        trips = 1 if of_result and op.target is TOTAL else self._trips.get(op.origin.section, 1)
        return self._folded.times(op.origin.layer) * trips

    def _parameter(self, slot: Slot) -> OpClass:
        member = slot.segment.members[slot.index]
        key = (pattern(member.path), member.shape, member.states)
        if key not in self.by_key:
            taken = {state.dim for state in member.states if isinstance(state, Split)}
            dims = [dim for dim, size in enumerate(member.shape) if size >= self._ranks and dim not in taken]
            states: list[State] = [WHOLE, *(Split(d, Cut.even(member.shape[d], self._ranks)) for d in dims)]
            self.by_key[key] = OpClass([Option((state,), (state,)) for state in states])
        self.by_key[key].slots[slot] = None
        return self.by_key[key]

    def _stored(self, value: Value, slot: Slot) -> None:
        self.makers[value], self._weights[value] = (self._parameter(slot), 0), slot

    def _visit_placed(self, op: Op, choice: Choice) -> None:
        if not op.results:  # a check or a tap takes its operand as it lies
            return
        if not self._renamed.keys().isdisjoint(op.inputs):
            op = op.with_inputs(self._renamed.get(value, value) for value in op.inputs)
        self.times.update(dict.fromkeys(op.results, self._times(op, of_result=True)))
        if not any(layout.slot for layout in (*choice.inputs, *choice.outputs)):
            self._visit(op, (*choice.inputs, *choice.outputs), choice, 0)
            return
        for value, layout in zip(op.inputs, choice.inputs, strict=True):  # an update follows its parameter
            if layout.slot and self._weights.get(value) != layout.slot:
                self.readers[value][self._parameter(layout.slot), 0] = None
        for value, layout in zip(op.results, choice.outputs, strict=True):
            if layout.slot:
                self._stored(value, layout.slot)

    def _visit(self, op: Op, layouts: tuple[Layout, ...], choice: Choice | None, depth: int) -> None:
        ports = tuple(map(self.makers.get, op.inputs))
        if not any(ports):
            return
        if depth < _DEEPEST_EXPANSION and self._expand(op, layouts, depth):
            return
        key = self._key(op, ports)
        if key not in self.by_key:
            elsewhere = tuple(Layout(layout.states).on(self._axis, WHOLE) for layout in layouts)
            self.by_key[key] = OpClass(self._options(op, ports, choice), op, elsewhere)
        found = self.by_key[key]
        found.count += self._times(op)
        self.times.update(dict.fromkeys(op.results, self._times(op, of_result=True)))
        for position, value in enumerate(op.inputs):
            self.readers[value][found, position] = None
        self.makers.update((value, (found, position)) for position, value in enumerate(op.results))

    def _key(self, op: Op, ports: tuple[Terminal | None, ...]) -> Hashable:
        """Returns what an op shares with its twins in the stack's other layers, kept or not."""
        origin = op.origin
        kind = op.signature, origin.backward
        if len(op.inputs) == 1:  # it follows what it reads
            if slot := self._weights.get(op.inputs[0]):
                self._weights.update(dict.fromkeys(op.results, slot))
            return kind, ports
        place = kind, origin.source, origin.module, origin.layer, origin.sweep
        self._seen[place] += 1
        return (
            kind,
            origin.source,
            pattern(origin.module),
            self._folded.stacks.get(origin.layer or ""),
            self._seen[place],
        )

    def _expand(self, op: Op, layouts: Sequence[Layout], depth: int) -> bool:
        """Visit the op's parts instead, where propagation would take it apart to keep a split."""
        if op.target in self._rules:
            return False
        fn = own_decomposition(op.target) or (None if rule_for(op.target) else torch_decomposition(op.target))
        expansion = expand(op, fn) if fn else None
        if expansion is None:
            return False
        parts, results = expansion
        by_shape = {v.shape: layout for v, layout in zip((*op.inputs, *op.results), layouts, strict=True)}
        whole = Layout((WHOLE,) * len(layouts[0].states))
        for template in parts:
            part = template.with_inputs(self._renamed.get(value, value) for value in template.inputs)
            self.layouts.update((value, by_shape.get(value.shape, whole)) for value in part.results)
            self._visit(
                part,
                tuple(by_shape.get(v.shape, whole) for v in (*part.inputs, *part.results)),
                None,
                depth + 1,
            )
        pairs = zip(op.outputs, results, strict=True)
        self._renamed.update((old, self._renamed.get(new, new)) for old, new in pairs if old and new)
        return True

    def _options(self, op: Op, ports: Sequence[Terminal | None], choice: Choice | None) -> list[Option]:
        """Those that take some input as it can be made, and go with the op's options on the other axes."""
        offered = [states_of(port) for port in ports]
        if op.target is SETTLE or op.target is TOTAL:
            return [Option((state,) * len(ports), (state,)) for state in offered[0]]
        rule = self._rules.get(op.target) or rule_for(op.target)
        if rule is None or (choice and choice.execution is not Execution.RULE):
            return [whole_option(op)]
        cuts = [[state for state in states if isinstance(state, Split)] for states in offered]
        whole, *rest = options(info_of(op), rule, self._ranks, cuts, contiguous=False)
        others = [o for axis, o in enumerate(choice.options if choice else ()) if axis != self._axis]
        return [whole] + [
            option
            for option in rest
            if any(s is not WHOLE and s in states for s, states in zip(option.inputs, offered, strict=True))
            and compatible([*others, option])
            and not option.even  # its handler's exchanges have no price here
        ]


def states_of(port: Terminal | None) -> list[State]:
    """The states in which a result can be made."""
    return list(dict.fromkeys(option.outputs[port[1]] for option in port[0].options)) if port else [WHOLE]
