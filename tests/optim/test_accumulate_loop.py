"""`accumulate` as a loop: against one device and against unrolling, and what makes it unroll."""

import itertools
import math
import random
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.func import functional_call, grad, grad_and_value
from torch.utils.checkpoint import checkpoint

import fshard
from fshard import Place, Wrap, accumulate, optim
from fshard.ir.regions import unroll
from fshard.optim import accumulation
from fshard.passes.lower import lower
from fshard.passes.lower.codegen import to_python
from fshard.passes.lower.trips import loops_of
from fshard.passes.schedule import FoldedSchedule
from fshard.trees import flatten
from support import gathers_the_batch, mesh, on_ranks


@contextmanager
def unrolled():
    with mock.patch.object(accumulation, "_MOST_UNROLLED", math.inf):
        yield


def schedule_of(step, *args):
    return step._traces.scheduled(*flatten((args, {}))).schedule


def program_of(step, *args):
    schedule = schedule_of(step, *args)
    return lower(schedule, schedule.mesh.origin)


def trips_of(step, *args):
    calls = program_of(step, *args).calls
    return [calls[begin].args[0] for begin, _ in loops_of(calls)]


class Block(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.up, self.down = nn.Linear(job.width, 2 * job.width), nn.Linear(2 * job.width, job.width)
        self.norm = nn.BatchNorm1d(3) if job.buffers else nn.Identity()
        self.dropout = job.dropout

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).tanh(), self.dropout))


@dataclass(frozen=True)
class Job:
    n: int = 4
    rows: int = 16
    depth: int = 2
    width: int = 4
    wrap: Wrap = Wrap()
    weighted: bool = False
    dropout: float = 0.0
    buffers: str = ""  # "closed" over, or "passed"
    tensor_parallel: bool = False
    autocast: bool = False
    twice: bool = False
    donate: bool = False
    compile: bool = False

    @staticmethod
    def random(seed, ranks):
        choose = random.Random(seed).choice
        strategy = choose(["full_shard", "full_shard", "shard_grad_op", "no_shard"])
        n = choose([3, 4, 5, 7])
        return Job(
            n=n,
            rows=choose([n * ranks, n * choose([1, 2, 3]) + choose(range(n)), n - 1]),
            wrap=Wrap(strategy, layout=choose(["flat", "flat", "rows"]), remat=choose([False, True])),
            weighted=choose([False, True]),
            dropout=choose([0.0, 0.3]),
            buffers=choose(["", "closed", "passed"]),
            tensor_parallel=ranks % 2 == 0 and choose([False, True]),
            twice=choose([False, False, True]),
            donate=choose([False, True]),
        )

    def build(self):
        """Returns the step, its arguments, the model, and a list that grows whenever the body runs."""
        torch.manual_seed(0)
        dtype = torch.float32 if self.autocast else torch.float64
        model = nn.ModuleDict({"blocks": nn.Sequential(*(Block(self) for _ in range(self.depth)))}).to(dtype)
        model.forward, runs = model.blocks.forward, []
        optimizer = optim.sgd(0.1, momentum=0.9)

        def count(batch):
            return batch["mask"].sum()

        def step(params, state, buffers, batch):
            def loss(params, buffers, batch):
                runs.append(None)
                with torch.autocast("cpu", enabled=self.autocast):
                    errors = functional_call(model, (params, buffers), batch["x"]).square().mean((1, 2))
                return (errors * batch["mask"]).sum() / count(batch) if self.weighted else errors.mean()

            def gradient(params, batch):
                if self.buffers != "closed":
                    return grad_and_value(loss)(params, buffers, batch)
                params = {name: p.detach().requires_grad_() for name, p in params.items()}
                value = loss(params, buffers, batch)  # torch.func refuses writes to closed-over tensors
                return dict(zip(params, torch.autograd.grad(value, [*params.values()]), strict=True)), value

            average = accumulate(gradient, self.n, count if self.weighted else None)
            for _ in range(1 + self.twice):
                grads, value = average(params, batch)
                updates, state = optimizer.update(grads, state, params)
                params = optim.apply_updates(params, updates)
            return params, state, buffers, value + self.dropout * torch.rand(())

        params = {name: p.detach().clone() for name, p in model.named_parameters()}
        buffers = {name: b.clone() for name, b in model.named_buffers() if self.buffers == "passed"}
        mask = (torch.arange(self.rows) % 3 != 1).to(dtype)
        batch = {"x": torch.randn(self.rows, 3, self.width, dtype=dtype), "mask": mask}
        return step, (params, optimizer.init(params), buffers, batch), model, runs

    def sharded(self, step, on):
        policy = {"blocks.*": self.wrap}
        if self.tensor_parallel:
            policy |= {"*.*.up.*": Place(tp=Shard(0)), "*.*.down.weight": Place(tp=Shard(1))}
        donated = (0, 1) if self.donate else ()
        return fshard.shard(
            step, on, fshard.path_policy(policy), donate_argnums=donated, compile=self.compile
        )

    def outcome(self, on):
        """Returns all that two steps leave, on a mesh or else on one device."""
        step, (*state, batch), model, _ = self.build()
        step = self.sharded(step, on) if on else step
        for _ in range(2):
            *state, loss = step(*state, batch)
        return fshard.gather((state, loss, dict(model.named_buffers())))

    def check(self, ranks, **tolerances):
        on = mesh(dp=ranks // 2, tp=2) if self.tensor_parallel else mesh(dp=ranks)
        got = self.outcome(on)
        with unrolled():  # one device draws other values
            expected = self.outcome(on if self.dropout else None)
        torch.testing.assert_close(got, expected, msg=lambda text: f"{self}\n{text}", **tolerances)


def check_random_job(ranks, seed):
    Job.random(seed, ranks).check(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), [(1, 10), (1, 11), (1, 12), (2, 21), (3, 30), (4, 40)])
def test_random_jobs_match_one_device_or_unrolling(ranks, size, seed):
    ranks(size).run(check_random_job, size, seed)


@pytest.mark.slow
@on_ranks(2)
def test_folded_layers_draw_and_carry_their_own():
    job = Job(n=3, rows=6, depth=12, dropout=0.2, buffers="closed")
    with mock.patch("fshard.passes.lower.driver.unroll", wraps=unroll) as unrolling:
        got = job.outcome(mesh(dp=2))
    with mock.patch("fshard.passes.pipeline.worth_folding", return_value=False):
        torch.testing.assert_close(got, job.outcome(mesh(dp=2)))
    assert unrolling.called


@on_ranks(1)
def test_fused_kernels_add_in_place():
    Job(n=3, rows=6, depth=1, width=128, weighted=True).check(1)


@on_ranks(2)
def test_the_stretches_for_inductor_end_at_the_loop():
    with mock.patch("fshard.passes.lower.inductor.compile_function", lambda fn, inputs: fn):
        Job(n=3, rows=6, depth=1, weighted=True, compile=True).check(2)


def planned(job, **axes):
    step, args, _, runs = job.build()
    return job.sharded(step, fshard.abstract_mesh(**(axes or {"dp": 2}))), args, runs


@pytest.mark.parametrize(
    ("job", "runs", "trips"),
    [
        (Job(n=8, weighted=True, dropout=0.1), 1, [8]),
        (Job(n=8, rows=19), 2, [3, 5]),
        (Job(n=8, rows=17), 2, [7]),
        (Job(n=8, rows=5), 1, [5]),
        (Job(n=8, buffers="closed"), 2, [7]),
        (Job(n=8, rows=19, buffers="passed"), 3, [2, 5]),
        (Job(n=8, twice=True), 2, [8, 8]),
        (Job(n=2), 2, []),
    ],
)
def test_the_body_runs_once_for_each_size(job, runs, trips):
    step, args, ran = planned(job)
    assert trips_of(step, *args) == trips
    assert len(ran) == runs


@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op", "no_shard"])
def test_the_plan_counts_the_trips_and_the_program_does_not(strategy):
    plans, sizes = [], []
    for n in (3, 30):
        step, args, _ = planned(Job(n=n, rows=4 * n, depth=3, wrap=Wrap(strategy), autocast=True))
        plans.append(step.plan(*args))
        sizes.append(len(program_of(step, *args).calls))
        expected = {
            "full_shard": {"all_gather": 1 + 3 * n, "reduce_scatter": 3 * n, "all_reduce": 1},
            "shard_grad_op": {"all_gather": 3, "reduce_scatter": 3, "all_reduce": 1},
            "no_shard": {"all_reduce": 4},
        }
        assert Counter(c.kind for c in plans[-1].collectives) == expected[strategy]
    few, many = (sum(task.flops for task in plan.tasks) for plan in plans)
    assert sizes[0] == sizes[1]
    assert many == pytest.approx(10 * few, rel=0.05)
    assert plans[1].step_time > 3 * plans[0].step_time
    assert plans[1].peak_bytes - plans[0].peak_bytes <= sum(x.nbytes for x in args[-1].values())


@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op"])
def test_a_deep_model_folds(strategy):
    step, args, _ = planned(Job(depth=12, wrap=Wrap(strategy), dropout=0.1, weighted=True))
    schedule = schedule_of(step, *args)
    assert isinstance(schedule, FoldedSchedule)
    with mock.patch.object(FoldedSchedule, "unrolled", side_effect=AssertionError):
        assert trips_of(step, *args) == [4]


def loss_of(w, x):
    return (x @ w).tanh().square().mean()


def a_counter_in_the_step(w, x):
    count = 0

    def body(w, x):
        nonlocal count
        count += 1
        return count * loss_of(w, x)

    return accumulate(body, 4)(w, x)


def an_iterator_in_the_step(w, x):
    listed, generated = iter([1, 2, 3, 4]), (k * k for k in itertools.count())
    return [accumulate(lambda w, x, it=it: next(it) * loss_of(w, x), 4)(w, x) for it in (listed, generated)]


def a_generator_and_an_array_in_the_step(w, x):
    generator, array = random.Random(0), np.zeros(1)

    def body(w, x):
        array[0] += 1
        return float(array[0]) * loss_of(w, x)

    return accumulate(lambda w, x: generator.random() * loss_of(w, x), 4)(w, x), accumulate(body, 4)(w, x)


def a_list_of_losses(w, x):
    losses = []
    accumulate(lambda w, x: losses.append(loss_of(w, x)), 4)(w, x)
    return torch.stack(losses)


def gradients_in_grad(w, x):
    w = w.detach().requires_grad_()
    accumulate(lambda w, x: (loss_of(w, x) + w.sum()).backward(), 4)(w, x)
    return w.grad


def a_backward_pass_afterwards(w, x):
    w = w.detach().requires_grad_()
    return [torch.autograd.grad(accumulate(fn, 4)(w, x), w) for fn in (loss_of, lambda w, x: w.sum())]


def writes_to_the_microbatch(w, x):
    x = x.clone()
    return accumulate(lambda w, micro: loss_of(w, micro.mul_(2)) + x.sum(), 4)(w, x), x


def writes_to_the_batch(w, x):
    x = x.clone()
    return accumulate(lambda w, micro: x.add_(1).mean() + loss_of(w, micro), 4)(w, x), x


def reads_of_a_constant_batch(w, x):
    total = accumulate(lambda w, k: int(k[0]) * w, 4)(w, torch.arange(8))
    return total * float(accumulate(lambda _, k: k.sum(), 4)(None, torch.arange(8)))


def a_count_that_is_read(w, x):
    count = torch.zeros(())
    return accumulate(lambda w, x: int(count.add_(1)) * loss_of(w, x), 4)(w, x)


def state_that_is_only_carried(w, x):
    first, second = torch.zeros(()), torch.ones(())

    def body(w, x):
        old = first.clone()
        first.copy_(second + x.mean())
        second.copy_(old)
        return first * loss_of(w, x)

    return accumulate(body, 4)(w, x)


def new_data_for_a_tensor(w, x):
    gain = torch.ones(())

    def body(w, x):
        gain.data = gain * 2
        return gain * loss_of(w, x)

    return accumulate(body, 4)(w, x)


def the_whole_batch_beside_its_rows(w, x):
    return accumulate(lambda w, micro: micro[0] * x[0] + x[::4].sum(), 4, lambda micro: micro[0, 0].abs())(
        w, x
    )


def nested(w, x):
    return accumulate(accumulate(grad(loss_of), 3), 3)(w, x.repeat(3, 1))


def other_results(w, x):
    return accumulate(lambda w, x: (x, w, x.argmax(1), 0.3, 2, None, torch.ones(2)), 4)(w, x)


def weights_that_are_numbers(w, x):
    weights = iter([1, 1, 0, 0, 2, 3, 3, 3])
    return accumulate(grad(loss_of), 8, lambda _: next(weights))(w, x)


def a_gradient_of_the_weights_alone(w, x):
    return accumulate(grad(lambda w, x: (w @ w).sum()), 4)(w, x)


def seeds_inside(w, x):
    def body(w, x):
        torch.manual_seed(1)
        return F.dropout(x)

    return accumulate(body, 4)(w, x), torch.rand(3)


def seeds_before(w, x):
    torch.manual_seed(1)
    return accumulate(lambda w, x: F.dropout(x) * float(torch.rand(()) < 2), 4)(w, x), torch.rand(3)


def rewinds_inside(w, x):
    state = torch.get_rng_state()

    def body(w, x):
        torch.set_rng_state(state)
        return F.dropout(x)

    return accumulate(body, 4)(w, x), torch.rand(3)


def rewinds_between(w, x):
    with torch.random.fork_rng():
        first = accumulate(lambda w, x: F.dropout(x), 4)(w, x)
    return first, accumulate(lambda w, x: F.dropout(x).square(), 4)(w, x)


def recomputes_its_dropout(w, x):
    def body(w, x):
        w = w.detach().requires_grad_()
        return torch.autograd.grad(
            checkpoint(lambda w: F.dropout(x @ w).sin().sum(), w, use_reentrant=False), w
        )

    return accumulate(body, 4)(w, x), torch.rand(3)


def a_shard_map_inside(w, x):
    rows = Place(dp=Shard(0))
    total = fshard.shard_map(lambda x: fshard.psum(x.sum(0), "dp"), mesh(dp=2), (rows,), Place())
    return accumulate(lambda w, x: w * total(x), 4)(w, x)


def inside_a_shard_map(w, x):
    def body(w, x):
        return fshard.psum(accumulate(grad(loss_of), 4)(w, x), "dp")

    return fshard.shard_map(body, mesh(dp=2), (Place(), Place(dp=Shard(0))), Place())(w, x)


def a_product_of_weights_alone(w, x):
    return accumulate(lambda w, x: (w.view(-1, 1) @ w.view(1, -1), loss_of(w, x)), 4)(w, x)


def updates_in_place(w, x):
    w = w.clone().mul_(0.5)
    return accumulate(lambda w, x: loss_of(w.mul_(0.9), x), 4)(w, x), w


def no_rows(w, x):
    return accumulate(lambda w, x: (x @ w).sum(), 4)(w, x[:0])


STEPS = [
    *(a_shard_map_inside, inside_a_shard_map, updates_in_place, no_rows, a_product_of_weights_alone),
    *(a_counter_in_the_step, an_iterator_in_the_step, a_generator_and_an_array_in_the_step, a_list_of_losses),
    *(gradients_in_grad, a_backward_pass_afterwards, writes_to_the_microbatch, writes_to_the_batch),
    *(reads_of_a_constant_batch, a_count_that_is_read, state_that_is_only_carried, new_data_for_a_tensor),
    *(the_whole_batch_beside_its_rows, nested, other_results, weights_that_are_numbers),
    a_gradient_of_the_weights_alone,
]
RANDOM_STEPS = [seeds_inside, seeds_before, rewinds_inside, rewinds_between, recomputes_its_dropout]


def operands():
    torch.manual_seed(0)
    return torch.randn(3, 3), torch.randn(8, 3)


def sharded(step):
    return fshard.shard(step, mesh(dp=2), fshard.path_policy({"": Wrap()}))


@gathers_the_batch
@pytest.mark.parametrize("step", STEPS + RANDOM_STEPS)
@on_ranks(2)
def test_a_body_with_state_is_right(step):
    got = fshard.gather(sharded(step)(*operands()))
    with unrolled():
        expected = fshard.gather(sharded(step)(*operands())) if step in RANDOM_STEPS else step(*operands())
    torch.testing.assert_close(got, expected)


TICKETS = itertools.count()


@torch.library.custom_op("accumulation::ticket", mutates_args=())
def ticket(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, next(TICKETS))


ticket.register_fake(torch.empty_like)


@on_ranks(1)
def test_a_custom_op_runs_on_every_trip():
    def step(w, x):
        first = ticket(w)
        return accumulate(lambda w, x: ticket(w), 4)(w, x) - first, ticket(w) - first

    step = fshard.shard(step, mesh(dp=1), fshard.path_policy({}))
    assert [x.unique().item() for x in fshard.gather(step(*operands()))] == [2.5, 5]
    assert trips_of(step, *operands()) == [4]


def seeds_of_kernels():
    """Returns the seed of each fused attention with dropout, of which the CPU has none to run."""

    def attend(w, q):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q * w, q, q, None, True, 0.5)[0].sum()

    def step(w, q):
        return attend(w, q), accumulate(lambda w, q: attend(attend(w, q), q), 4)(w, q), attend(w, q)

    def kernel(q, *_):
        seeds.append(torch.initial_seed())
        return q, q, q, q

    seeds, args = [], (torch.ones(()), torch.ones(8, 1, 4, 8))
    program = program_of(fshard.shard(step, fshard.abstract_mesh(dp=1), fshard.path_policy({})), *args)
    with mock.patch("fshard.passes.lower.ops.binding", return_value=kernel):
        to_python(program)([7, *(torch.ones(var.shape, dtype=var.dtype) for var in program.inputs[1:])])
    return seeds


def test_fused_attention_has_a_seed_for_each_trip():
    seeds = seeds_of_kernels()
    with unrolled():
        assert seeds == seeds_of_kernels()
    assert len(set(seeds)) == 10


class Counting:
    def __init__(self, resets, reads):
        self.count, self.resets, self.reads = 4, resets, reads

    def body(self, w, x):
        self.count += 1
        return loss_of(w, x) * (self.count if self.reads == "inside" else 1)

    def step(self, w, x):
        if self.resets:
            self.count = 0
        return accumulate(self.body, 4)(w, x) * (self.count if self.reads == "after" else 1)


@pytest.mark.parametrize(("resets", "reads"), [(False, "inside"), (False, "after"), (True, "inside")])
@on_ranks(2)
def test_a_closed_over_counter_that_is_read_counts_every_microbatch(resets, reads):
    ours, theirs = Counting(resets, reads), Counting(resets, reads)
    with warnings.catch_warnings(action="ignore"):  # of the retraces
        torch.testing.assert_close(sharded(ours.step)(*operands()), theirs.step(*operands()))
    assert ours.count == theirs.count


def test_a_second_trace_is_refused_if_it_would_take_an_item_twice():
    gains = iter([1.0, 2.0])

    def step(w, x):
        return a_backward_pass_afterwards(w, x), next(gains) * w

    with pytest.raises(fshard.TraceError, match="takes items from gains"):
        fshard.shard(step, fshard.abstract_mesh(dp=2), fshard.path_policy({})).plan(*operands())


def test_a_counter_of_traces_and_a_print_do_not_unroll(capsys):
    traces = 0

    def body(w, x):
        nonlocal traces
        traces += 1
        print("tracing")
        return loss_of(w, x)

    step = fshard.shard(accumulate(body, 4), fshard.abstract_mesh(dp=2), fshard.path_policy({}))
    assert trips_of(step, *operands()) == [4]
    assert (traces, capsys.readouterr().out) == (1, "tracing\n")


@on_ranks(2)
def test_a_rank_that_fails_in_a_trip_leaves_none_waiting():
    def loss(params, batch):
        return F.cross_entropy(batch[0] @ params["a"]["w"] @ params["b"]["w"], batch[1])

    params, x = {name: {"w": operands()[0]} for name in "ab"}, operands()[1]
    fn = accumulate(grad(loss), 4)
    step = fshard.shard(fn, mesh(dp=2), fshard.path_policy({"*": Wrap()}))
    labels = torch.zeros(8, dtype=torch.int64)
    with pytest.raises((IndexError, RuntimeError, fshard.FshardError), match="out of bounds"):
        step(params, (x, labels.index_fill(0, torch.tensor(5), 9)))
    with torch.profiler.profile(acc_events=True):
        got = step(params, (x, labels))
    torch.testing.assert_close(fshard.gather(got), fn(params, (x, labels)))
