"""Decides on which stage each instruction runs.

One that stores or reads a unit's weights runs on that unit's stage. Dataflow leaves most others no choice,
since a forward pass goes up the stages and a backward pass down. The few near a boundary take the side that
lets the fewest bytes cross. What follows a backward pass runs where its result is stored, or else where its
operands lie. Views, and all that needs no stage's weights, are *free*: they run wherever they are read.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fshard.errors import PolicyError
from fshard.ir.graph import Phase
from fshard.ir.loops import BEGIN, CARRY, CARRY_ON, END, trips_by_section
from fshard.kernels import LINEAR_CROSS_ENTROPY
from fshard.passes.schedule.activations import is_view_of, local_bytes
from fshard.passes.schedule.instructions import Compute, Gather, Instruction, LocalValue
from fshard.policy import Unit
from fshard.rules import is_elementwise

_NEVER = 1 << 100  # the cost of sending what can't be sent


def place_on_stages(
    instrs: Sequence[Instruction],
    units: Sequence[Unit],
    summing: Collection[Instruction],
    unsendable: Collection[LocalValue],
) -> dict[Instruction, int]:
    """Returns the stage of each instruction that is not free.

    Args:
        summing: Those that only add to a sum. They have no say, since each stage sums its own.
    """
    flow = _Flow([instr for instr in instrs if not instr.is_tap], units, summing)
    _pin_readers_of_weights(flow)
    _pin_weight_gradients(flow)
    _narrow(flow)
    trips = trips_by_section(instr.action.op for instr in instrs if isinstance(instr.action, Compute))
    undecided = [node for node in flow.nodes if node.sense and node.low < node.high]
    for boundary in range(flow.last):
        if nodes := [node for node in undecided if node.low <= boundary < node.high]:
            _cut(flow, nodes, boundary, trips, unsendable)
    _place_the_rest(flow)
    stages = {node.instr: node.low for node in flow.nodes}
    carries = {instr.outputs[0]: instr for instr in instrs if instr.target is CARRY}
    stages |= {carries[x.inputs[0]]: stage for x, stage in stages.items() if x.target is CARRY_ON}
    return stages | dict(_taps(instrs, stages))


def _taps(
    instrs: Sequence[Instruction], stages: Mapping[Instruction, int]
) -> Iterator[tuple[Instruction, int]]:
    """Yields each tap with the stage that has its value, so that nothing is sent for it."""
    held: dict[LocalValue, int] = {}
    for instr in instrs:
        homes = (x.slot.segment.home for x in instr.inputs if x.layout.slot)
        found = (*(held[x] for x in instr.inputs if x in held), *(home[1] for home in homes if home))
        if (stage := stages.get(instr, next(iter(found), None))) is not None:
            held.update(dict.fromkeys(instr.outputs, stage))
        if instr.is_tap:
            yield instr, stage or 0


@dataclass(eq=False, slots=True)
class _Node:
    """An instruction that is not free, and the range of the stages on which it may run."""

    instr: Instruction
    reads: list[LocalValue]  # what other nodes make, seen through the views in between
    sense: int  # 1 in a forward pass, -1 in a backward pass, else 0
    low: int
    high: int
    pinned: bool = False
    unit: str | None = None  # that stores what it reads or makes
    goal: int | None = None  # the one stage that stores what comes of it with no further pass
    shared: bool = False  # what is stored there is lent to other stages too

    def pin(self, stage: int) -> None:
        self.low, self.high, self.pinned = stage, stage, True


class _Flow:
    """The nodes in order, and how values pass between them."""

    def __init__(
        self, instrs: Sequence[Instruction], units: Sequence[Unit], summing: Collection[Instruction]
    ) -> None:
        self.stages = {unit.path: unit.stage.index for unit in units if unit.stage}
        self.last = max(self.stages.values())
        self.nodes: list[_Node] = []
        self.makers: dict[LocalValue, _Node] = {}
        self.readers: defaultdict[LocalValue, list[_Node]] = defaultdict(list)
        self.weights: dict[LocalValue, str] = {}  # the unit of each, and of what is made from it alone
        self.used_on: defaultdict[str, set[int]] = defaultdict(set)  # by unit, in a forward pass
        homes = {x: unit.path if unit.stage else None for unit in units for x in unit.segments}
        bases: dict[LocalValue, LocalValue] = {}
        self._activations: set[LocalValue] = set()  # what a forward pass has computed with weights
        for instr in instrs:
            reads = [bases[x] for x in instr.inputs if x in bases]
            stored = [homes[x.slot.segment] for x in (*instr.outputs, *instr.inputs) if x.layout.slot]
            if stored[:1] == [None] or instr.target in (BEGIN, END, CARRY):
                continue
            if not (stored or reads or not instr.effect.may.drop):
                continue
            if not stored and _loses_nothing(instr):
                bases[instr.outputs[0]] = reads[0]
                continue
            origin = instr.origin
            sense = 0 if instr in summing else -1 if origin.backward else int(origin.phase is Phase.FORWARD)
            node = _Node(instr, reads, sense, 0, self.last)
            if stored and stored[0] is not None:
                node.unit, node.goal = stored[0], self.stages[stored[0]]
                node.pin(node.goal)
            if (unit := self._unit_made_from(node, bases)) is not None:
                node.pin(self.stages[unit])
                self.weights.update(dict.fromkeys(instr.outputs, unit))
            elif sense > 0 and (stored or any(x in self.weights or x in self._activations for x in reads)):
                self._activations.update(instr.outputs)
            elif sense > 0 and reads:  # it works on gradients, for a later pass
                node.sense = 0
            self.nodes.append(node)
            for x in reads:
                self.readers[x].append(node)
            for x in instr.outputs:
                bases[x], self.makers[x] = x, node

    def _unit_made_from(self, node: _Node, bases: Collection[LocalValue]) -> str | None:
        """Returns the unit, if the node gives its weights: as they are, or cast, masked or perturbed."""
        instr, weights = node.instr, [x for x in node.reads if x in self.weights]
        if isinstance(instr.action, Gather):
            return instr.action.unit.path
        if node.pinned or len({self.weights[x] for x in weights}) != 1:
            return None
        alone = weights == node.reads and all(x in bases or not x.value.shape for x in instr.inputs)
        changed = (
            node.sense > 0
            and isinstance(instr.action, Compute)
            and is_elementwise(instr.action.op.target)
            and self._activations.isdisjoint(node.reads)
            and instr.outputs[0].value.nbytes == weights[0].value.nbytes
        )
        return self.weights[weights[0]] if alone or changed else None

    def units_read(self, node: _Node) -> list[str]:
        """Returns the units whose weights it computes with, that of the latest stage first."""
        found = () if node.pinned else dict.fromkeys(self.weights[x] for x in node.reads if x in self.weights)
        return sorted(found, key=lambda unit: -self.stages[unit])

    def sources(self, node: _Node) -> Iterator[_Node]:
        """Yields the nodes of its own pass whose activations it reads."""
        sweep, makers = node.instr.origin.sweep, (self.makers[x] for x in node.reads if x not in self.weights)
        return (x for x in makers if x.sense == node.sense != 0 and x.instr.origin.sweep == sweep)


def _loses_nothing(instr: Instruction) -> bool:
    """Returns whether it is a view, and sending its base would cost no more."""
    return (
        len(instr.inputs) == len(instr.outputs) == 1
        and is_view_of(instr)
        and local_bytes(instr.outputs) >= local_bytes(instr.inputs)
    )


def _pin_readers_of_weights(flow: _Flow) -> None:
    """A weight that is read again on a later stage, as a tied head's is, is lent to that stage.

    But if other units of earlier stages follow, the step goes through the model a second time.
    """
    bits = {unit: 1 << k for k, unit in enumerate(flow.stages)}
    ahead: defaultdict[_Node, int] = defaultdict(int)  # the units that the forward pass reads after each
    for node in reversed(flow.nodes):
        read = ahead[node] | sum(bits[unit] for unit in flow.units_read(node))
        for source in flow.sources(node) if node.sense > 0 else ():
            ahead[source] |= read
    reached: dict[_Node, tuple[int, str]] = {}  # the stage that the pass has got to, and the unit that has it
    used_on = flow.used_on
    for node in flow.nodes:
        earlier = flow.sources(node) if node.sense > 0 else (flow.makers[x] for x in node.reads)
        latest, by = max(map(reached.__getitem__, earlier), default=(0, ""))
        if units := flow.units_read(node):
            own = flow.stages[unit := units[0]]
            if node.sense > 0 or node.instr.target is LINEAR_CROSS_ENTROPY:  # which is both passes of a head
                if own < latest and not used_on[unit]:
                    raise _contradiction(unit, own, by, latest, node.instr.origin.source)
                others = (bits[x] for x, stage in flow.stages.items() if stage < latest and x != unit)
                if own >= latest or ahead[node] & sum(others):
                    latest, by = own, unit
                node.pin(latest)
                for each in units:
                    used_on[each].add(latest)
            elif len(used_on[unit]) <= 1:
                node.pin(max(used_on[unit], default=own))
        reached[node] = latest, by


def _contradiction(unit: str, stage: int, source_unit: str, later: int, line: str) -> PolicyError:
    unit, source_unit = unit or "the root", source_unit or "the root"
    return PolicyError(
        f"The policy's stages contradict the step: {unit} is on stage {stage}, but at {line} it reads what "
        f"{source_unit} has computed on stage {later}. Stages are numbered in the order in which they run, "
        f"so give {unit} stage {later} or a later one."
    )


def _pin_weight_gradients(flow: _Flow) -> None:
    """Finds the goals. A gradient is made where it is stored, unless that weight is read on other stages."""
    for node in reversed(flow.nodes):
        if node.unit is not None:
            node.shared = not flow.used_on[node.unit] <= {node.low}
            continue
        readers = [x for made in node.instr.outputs for x in flow.readers[made]]
        later = [x for x in readers if x.unit is not None or not x.sense]
        goals = {x.goal for x in later} - {None}
        node.goal, node.shared = (
            goals.pop() if len(goals) == 1 else None,
            any(x.shared and x.goal is not None for x in later),
        )
        if node.sense < 0 and node.goal is not None and later == readers and not (node.pinned or node.shared):
            node.pin(node.goal)


def _narrow(flow: _Flow) -> None:
    """Gives each node the range that the pinned ones before and after it leave."""
    for node in flow.nodes:
        for source in flow.sources(node) if not node.pinned else ():
            if node.sense > 0:
                node.low = max(node.low, source.low)
            else:
                node.high = min(node.high, source.high)
    for node in reversed(flow.nodes):
        for source in (x for x in flow.sources(node) if not x.pinned):
            if node.sense > 0:
                source.high = max(min(source.high, node.high), source.low)
            else:
                source.low = min(max(source.low, node.low), source.high)


def _cut(
    flow: _Flow,
    nodes: Sequence[_Node],
    boundary: int,
    trips: Mapping[int, int],
    unsendable: Collection[LocalValue],
) -> None:
    """Puts each of the nodes on one side of the boundary after a stage, so that the fewest bytes cross it."""
    import networkx  # slow to import, and only pipelines need it

    network = networkx.DiGraph()  # an edge with no capacity can't be cut
    network.add_nodes_from(("before", "after", *nodes))

    def side(node: _Node) -> Iterable[object]:
        low, high = (node.low, node.high) if node.sense or node.pinned else (node.goal, node.goal)
        if low is None or high is None:
            return ()
        return ["before" if high <= boundary else "after" if low > boundary else node]

    for value in dict.fromkeys(x for node in nodes for x in (*node.reads, *node.instr.outputs)):
        maker, readers = flow.makers[value], flow.readers[value]
        once = value in flow.weights or not any(reader.sense for reader in readers)
        cost = local_bytes([value]) * (1 if once else trips.get(maker.instr.origin.section, 1))
        network.add_edge((value, "in"), (value, "out"), capacity=_NEVER if value in unsendable else cost + 1)
        for member in (x for node in (maker, *readers) for x in side(node)):
            network.add_edges_from([(member, (value, "in")), ((value, "out"), member)])
    inside = set(nodes)
    for node in nodes:
        edges = ((node, source)[:: node.sense] for source in flow.sources(node) if source in inside)
        network.add_edges_from(edges)
    _, (before, _) = networkx.minimum_cut(network, "before", "after")
    for node in nodes:
        node.low, node.high = (node.low, boundary) if node in before else (boundary + 1, node.high)


def _place_the_rest(flow: _Flow) -> None:
    """Places what is in no pass. In a loop it must keep to the direction of the pass that it follows."""
    backward: set[_Node] = set()
    for node in flow.nodes:
        makers = [flow.makers[x] for x in node.reads]
        late = [maker for maker in makers if maker in backward]
        if node.sense < 0 or late:
            backward.add(node)
        if node.sense or node.pinned or not makers:
            continue
        if node.goal is not None and not node.instr.is_scalar:
            node.low = node.goal
        elif node.instr.origin.section % 2:
            node.low = min(maker.low for maker in late) if late else max(maker.low for maker in makers)
        else:
            node.low = max((x.value.nbytes, flow.makers[x].low) for x in node.reads)[1]
