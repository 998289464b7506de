"""A folded step has the program that it would have had unfolded, and layers that differ stay right."""

import itertools
import random
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Place, Shard, Wrap, optim
from fshard.ir.inspection import lines_of
from fshard.ir.regions import NotPeriodicError
from fshard.passes import pipeline
from fshard.passes.lower import driver, lower
from fshard.passes.lower.listing import ProgramListing
from fshard.passes.lower.ops import seeded
from fshard.passes.schedule import FoldedSchedule
from fshard.trees import flatten
from support import mesh
from support.llama import Config, Llama

WIDTH = 6


@dataclass(frozen=True)
class Stack:
    """A residual stack in plain functions, with no modules to say where a layer starts."""

    depth: int = 16
    scales: dict = field(default_factory=dict)  # by layer
    period: int = 1  # each first layer of a period has another activation
    frozen: tuple = ()
    wraps: dict = field(default_factory=dict)
    wrap: Wrap = Wrap()
    taps: tuple = ()  # the layers whose outputs the loss reads too
    skip: int = 0  # each layer also adds the input of the one this far back
    dropout: float = 0.0
    counts: bool = False  # each layer updates a buffer of its own, and returns a statistic
    noise: bool = False
    clip: str = ""
    microbatches: int = 0
    by_name: bool = False  # the parameters are sorted as text: 1, 10, 11, 2
    tensor_parallel: bool = False

    def optimizer(self):
        clipping = [optim.clip_by_global_norm(0.1)] * (self.clip == "sum")
        return optim.chain(*clipping, optim.sgd(0.1, momentum=0.9))

    def loss(self, params, buffers, x):
        inputs, extra, means = [], 0, []
        for i in range(self.depth):
            inputs.append(x)
            hidden = x @ params[f"blocks.{i}.up"] + params[f"blocks.{i}.bias"]
            hidden = hidden.sin() if self.period > 1 and i % self.period == 0 else hidden.tanh()
            x = x + F.dropout(hidden, self.dropout) @ params[f"blocks.{i}.down"] * self.scales.get(i, 0.3)
            if self.skip and i >= self.skip:
                x = x - 0.1 * inputs[i - self.skip]
            if i in self.taps:
                extra = extra + x.cos().sum(1, keepdim=True)
            if self.counts:
                means.append((buffers[i] + 1, x.detach().sum(1)))
        return ((x @ params["head"]).square() + extra).mean(), means

    def step(self, params, state, buffers, x):
        live, rest = fshard.partition(params, self.trains)
        gradient = grad_and_value(lambda p, x: self.loss(p | rest, buffers, x), has_aux=True)
        if self.microbatches:
            grads, loss = fshard.accumulate(lambda p, x: _without_aux(*gradient(p, x)), self.microbatches)(
                live, x
            )
            means = []
        else:
            grads, (loss, means) = gradient(live, x)
        if self.clip == "stack":
            norm = torch.stack([g.norm() for g in grads.values()]).norm()
            grads = {path: g / (1 + norm) for path, g in grads.items()}
        if self.noise:
            noise = {path: torch.randn_like(g) for path, g in grads.items()}
            grads = {path: g + noise[path] for path, g in grads.items()}
        updates, state = self.optimizer().update(grads, state, live)
        return params | optim.apply_updates(live, updates), state, means, loss

    def trains(self, path, leaf):
        return not any(path.startswith(f"blocks.{i}.") for i in self.frozen)

    def arguments(self):
        torch.manual_seed(0)
        shapes = {"up": (WIDTH, 2 * WIDTH), "bias": (2 * WIDTH,), "down": (2 * WIDTH, WIDTH)}
        paths = {f"blocks.{i}.{name}": shape for i in range(self.depth) for name, shape in shapes.items()}
        paths = dict(sorted(paths.items())) if self.by_name else paths
        params = {
            path: torch.randn(shape).double() / 3 for path, shape in (paths | {"head": (WIDTH, 2)}).items()
        }
        state = self.optimizer().init(fshard.partition(params, self.trains)[0])
        return (
            params,
            state,
            [torch.tensor(float(i)) for i in range(self.depth)],
            torch.randn(12, WIDTH).double(),
        )

    def sharded(self, on):
        policy = {f"blocks.{i}": self.wraps.get(i, self.wrap) for i in range(self.depth)}
        if self.tensor_parallel:
            policy |= {
                "*.*.up": Place(tp=Shard(1)),
                "*.*.bias": Place(tp=Shard(0)),
                "*.*.down": Place(tp=Shard(0)),
            }
        return fshard.shard(self.step, on, fshard.path_policy(policy), donate_argnums=(0, 1))


def _without_aux(grads, results):
    return grads, results[0]


def unfolded():
    return mock.patch.object(pipeline, "worth_folding", lambda units: False)


def scheduled(step, arguments):
    return step._traces.scheduled(*flatten((arguments, {})), planning=True)


def omitted(call):
    folds = call.schedule.folded.folds if isinstance(call.schedule, FoldedSchedule) else ()
    return {layer.path for fold in folds for layer in fold.omitted}


def compare_programs(step, arguments):
    """Asserts that folding changes neither the schedule nor a rank's program. Returns what it omits."""
    short = scheduled(step, arguments)
    with unfolded():
        whole = pipeline.schedule_call(step._traces._options, short.traced, short.assignment)
    coords = tuple(size - 1 for size in whole.schedule.mesh.sizes)
    programs = [lower(call.schedule, coords, step._device) for call in (short, whole)]
    assert [*lines_of(ProgramListing.of(programs[0]))] == [*lines_of(ProgramListing.of(programs[1]))]
    facts = [
        ([(c.label, c.collectives) for c in program.calls], sorted(b.positions for b in program.overwrites))
        for program in programs
    ]
    assert facts[0] == facts[1]
    if omitted(short):
        assert [*lines_of(short.schedule.unrolled().listing())] == [*lines_of(whole.schedule.listing())]
    return omitted(short)


def layers(*indices):
    return {f"blocks.{i}" for i in indices}


FOLDING = {
    "plain": Stack(),
    "every second differs": Stack(24, period=2),
    "one is frozen": Stack(28, frozen=(13,)),
    "one has another policy": Stack(28, wraps={14: Wrap("no_shard")}),
    "one has another constant": Stack(28, scales={14: 0.31}),
    "one is read by the loss": Stack(28, taps=(14,)),
    "all are read by the loss": Stack(20, taps=tuple(range(20))),
    "skips": Stack(20, skip=2),
    "dropout": Stack(dropout=0.25),
    "buffers and statistics": Stack(counts=True),
    "noisy gradients": Stack(noise=True),
    "clipped": Stack(clip="sum"),
    "microbatches": Stack(microbatches=2),
    "recomputed, in rows": Stack(wrap=Wrap(remat=True, layout="rows")),
}
NOT_FOLDING = {
    "shallow": Stack(6),
    "each has its own constant": Stack(scales={i: 1 / (i + 2) for i in range(16)}),
    "one op reads them all": Stack(clip="stack"),
    "out of order": Stack(by_name=True),
}


@pytest.mark.parametrize("name", [*FOLDING, *NOT_FOLDING])
def test_folding_changes_no_program(name):
    stack = (FOLDING | NOT_FOLDING)[name]
    left_out = compare_programs(stack.sharded(fshard.abstract_mesh(dp=3)), stack.arguments())
    assert bool(left_out) == (name in FOLDING)
    assert left_out.isdisjoint(layers(*stack.frozen, *stack.wraps, *stack.scales))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_llama_folds_with_replicas_tensor_parallelism_and_fused_dropout(device):
    with torch.device("meta"):
        model = Llama(Config(width=128, layers=14, vocab=64))
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda module, args, out: F.dropout(out, 0.1))
    optimizer, params = optim.adamw(1e-3), dict(model.named_parameters())

    def train(params, state, batch):
        grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    places = {"**.gate.weight": Place(tp=Shard(0)), "**.up.weight": Place(tp=Shard(0))}
    policy = fshard.path_policy(
        {"blocks.*": Wrap("full_shard", "dp"), **places, "**.down.weight": Place(tp=Shard(1))}
    )
    step = fshard.shard(
        train, fshard.abstract_mesh(device, replicas=2, dp=2, tp=2), policy, donate_argnums=(0, 1)
    )
    tokens = torch.empty(16, 64, dtype=torch.int64, device="meta")
    with mock.patch.object(FoldedSchedule, "unrolled", side_effect=AssertionError("it was lowered unrolled")):
        step.plan(params, optimizer.init(params), (tokens, tokens))
    assert compare_programs(step, (params, optimizer.init(params), (tokens, tokens)))


def test_the_passes_see_as_many_ops_at_any_depth():
    def sizes(depth):
        stack = Stack(depth)
        short = scheduled(stack.sharded(fshard.abstract_mesh(dp=2)), stack.arguments()).schedule
        return len(short.folded.job.graph.ops), len(short.short.instructions), len(short.regions)

    assert sizes(16) == sizes(160)


@pytest.mark.parametrize("stage", ["schedule", "program"])
def test_a_result_that_does_not_repeat_is_made_in_full(stage):
    stack = Stack(dropout=0.5)
    module, name = (pipeline, "extended") if stage == "schedule" else (driver, "_unrolled")
    with mock.patch.object(module, name, side_effect=NotPeriodicError) as failed:
        left_out = compare_programs(stack.sharded(fshard.abstract_mesh(dp=2)), stack.arguments())
    assert failed.called and bool(left_out) == (stage == "program")


def test_a_rank_whose_collectives_would_come_in_another_order_lowers_the_whole_schedule():
    stack = Stack()
    schedule = scheduled(stack.sharded(fshard.abstract_mesh(dp=2)), stack.arguments()).schedule
    for order, unrolls in ((schedule.order, 0), (schedule.order[::-1], 1)):
        with mock.patch.object(FoldedSchedule, "unrolled", wraps=schedule.unrolled) as unrolled:
            lower(replace(schedule, order=order), (0,))
        assert unrolled.call_count == unrolls


def attend(q):
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True, 0.5)[0]


def attention_stack(params, x):
    for block in params["blocks"]:
        x = x + attend(x * block["w"])
    return x, attend(params["latents"])


def test_each_attention_has_its_own_dropout_and_ranks_agree_on_it():
    params = {"blocks": [{"w": torch.ones(8)} for _ in range(14)], "latents": torch.ones(1, 1, 4, 8)}
    arguments = params, torch.ones(3, 1, 4, 8)  # the last rank has no rows
    step = fshard.shard(attention_stack, fshard.abstract_mesh(dp=4), fshard.path_policy({"blocks.*": True}))
    assert compare_programs(step, arguments)
    programs = (lower(scheduled(step, arguments).schedule, (rank,)) for rank in (0, 3))
    first, last = ([call.args[1] for call in program.calls if call.fn is seeded] for program in programs)
    assert len(set(first)) == 15 and first[-1] == last[-1]


TICKETS = itertools.count()


@torch.library.custom_op("folding::ticket", mutates_args=())
def ticket(x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, next(TICKETS))


ticket.register_fake(torch.empty_like)


def take_tickets(side_at):
    def fn(params, x):
        first, hidden = ticket(x), x
        for i, block in enumerate(params["blocks"]):
            if i == side_at:
                side = ticket(x * params["side"][0]["w"]) - first
            hidden = hidden * block["w"] / 2 + ticket(hidden) - first
        return hidden, side

    params = {name: [{"w": torch.ones(2)} for _ in range(n)] for name, n in (("blocks", 16), ("side", 1))}
    step = fshard.shard(fn, mesh(dp=1), fshard.path_policy({"*.*": True}))
    torch.testing.assert_close(fshard.gather(step(params, torch.ones(3, 2))), fn(params, torch.ones(3, 2)))
    return bool(omitted(scheduled(step, (params, torch.ones(3, 2)))))


def test_custom_ops_keep_their_order(ranks):
    folded = [ranks(1).run(take_tickets, side_at)[0] for side_at in (0, 3, 8, 12)]
    assert folded[0]


def run_against_one_device(stack, axes):
    """Takes two steps. With dropout, the oracle is the unfolded step, since eager draws other values."""

    def run(step):
        params, state, buffers, x = stack.arguments()
        for _ in range(2):
            params, state, means, loss = step(params, state, buffers, x)
        return fshard.gather((params, state, means, loss))

    actual = run(stack.sharded(mesh(**axes)))
    with unfolded():
        expected = run(stack.sharded(mesh(**axes)) if stack.dropout else stack.step)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def random_stack(seed):
    rng = random.Random(seed)
    depth = rng.randrange(14, 30)

    def some():
        return tuple(rng.sample(range(depth), rng.choice([0, 0, 0, 1])))

    wraps = [Wrap(), Wrap("shard_grad_op"), Wrap("no_shard"), Wrap(remat=True), Wrap(layout="rows")]
    stack = Stack(
        depth,
        scales=dict.fromkeys(some(), 0.2),
        period=rng.choice([1, 1, 1, 2, 3]),
        frozen=rng.choice([some(), tuple(range(depth // 2))]),
        wraps=dict.fromkeys(some(), rng.choice(wraps)),
        wrap=rng.choice(wraps),
        taps=some(),
        skip=rng.choice([0, 0, 1, 2]),
        dropout=rng.choice([0, 0, 0.2]),
        counts=rng.random() < 0.3,
        clip=rng.choice(["", "sum"]),
        microbatches=rng.choice([0, 0, 0, 2]),
        tensor_parallel=seed % 4 == 3,
    )
    return stack, {"dp": 2, "tp": 2} if stack.tensor_parallel else {"dp": 1 + seed % 4}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_stacks_match_one_device(ranks, seed):
    stack, axes = random_stack(seed)
    ranks(1 + seed % 4).run(run_against_one_device, stack, axes)


@pytest.mark.parametrize("name", ["every second differs", "one is frozen", "dropout"])
def test_folded_stacks_match_one_device(ranks, name):
    ranks(2).run(run_against_one_device, FOLDING[name], {"dp": 2})
