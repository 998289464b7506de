"""Steps that branch on their batch, or take a shape from it."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.func import functional_call, grad, grad_and_value, vmap

import fshard
from fshard import FshardWarning, Place, RankMismatchError, TraceError, optim
from fshard.runtime.calls import reads
from fshard.runtime.ranks.control import ControlPlane
from support import gathers_the_batch, mesh, on_ranks

LENGTHS = ([4, 4, 4, 4, 4], [2, 3, 1, 3, 1], [1, 1, 3, 2, 3], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0])
SEEN = torch.tensor([0.5, 2.0], dtype=torch.float64)


def one_unit(node):
    return None


def weights():
    return {"w": torch.arange(12.0, dtype=torch.float64).view(3, 4).sin()}


def batch_of(lengths):
    n, seed = torch.tensor(lengths), sum(k * length for k, length in enumerate(lengths))
    mask = torch.arange(4) < n[:, None]
    x = (torch.arange(len(n) * 12.0, dtype=torch.float64) + seed).cos().view(-1, 4, 3)
    return {"x": x, "n": n, "mask": mask, "y": (x[..., 0].abs() * 4).long().where(mask, -100)}


def own_rows(batch, on, rows):
    """The batch as `from_local` joins it, given each rank's number of rows."""
    index = on.get_local_rank("dp")
    return fshard.from_local({name: x.split(rows)[index] for name, x in batch.items()}, on, "dp")


def traces_of(step):
    return len(step._traces._variants)


def assert_same(step, fn, params, batch, given=None):
    actual = fshard.gather(step(params, batch if given is None else given))
    torch.testing.assert_close(actual, fn(params, batch))


def assigned(h, b):
    out = h.clone()
    out[b["mask"]] = h[b["mask"]].flip(0) * 2
    return out


def ctc(h, b):
    targets = b["y"].masked_select(b["mask"]) % 3 + 1
    log_probs = h.repeat(1, 2, 1).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, targets, b["n"] + 4, b["n"]) if targets.numel() else h


READS = {
    "branch": lambda h, b: h if b["mask"].all() else h * b["mask"][..., None],
    "rows": lambda h, b: F.cross_entropy(h[b["mask"]], b["y"][b["mask"]], reduction="sum"),
    "inner mask": lambda h, b: h[:, b["mask"][0]],
    "assignment": assigned,
    "where": lambda h, b: h[torch.where(b["y"] > 1)] + b["mask"].nonzero().sum(),
    "masked_select": lambda h, b: h.masked_select(b["mask"][..., None]).cumsum(0),
    "expanded mask": lambda h, b: h[b["mask"][..., None].expand_as(h)].cumsum(0),
    "unique": lambda h, b: h.sum() * torch.cat(b["y"].unique(return_counts=True)),
    "repeat_interleave": lambda h, b: h.repeat_interleave(b["n"], 0).cumsum(0),
    "bincount": lambda h, b: b["n"].bincount() * h.sum() + b["n"].bincount(h.detach()[:, 0, 0]),
    "one_hot": lambda h, b: F.one_hot(b["n"]) * h[:, 0, :1],
    "longest": lambda h, b: h[:, : int(b["n"].max())].sum() + h[:, : b["n"].min()].sum() * b["n"][2].item(),
    "lists": lambda h, b: h.sum() * sum(b["n"].tolist()[:2]) + h.mean() * float(b["mask"].numpy().mean()),
    "split": lambda h, b: torch.stack([x.sum(0).sin() for x in h[b["mask"]].split(b["n"].tolist())]),
    "nested": lambda h, b: h * b["y"][b["mask"]].max().item() if b["mask"].any() else h,
    "buffer": lambda h, b: h * float(SEEN[1]) if b["n"].sum() > SEEN[0] else h,
    "constrained": lambda h, b: h if fshard.constrain(b["mask"], Place()).any() else -h,
    "ctc": ctc,
}


def step_of(read):
    def fn(params, batch):
        live = {"w": params["w"].detach().requires_grad_()}
        loss = read(batch["x"] @ live["w"], batch).sin().sum()
        return torch.autograd.grad(loss, live["w"])[0], loss.detach()

    return fn


@gathers_the_batch
@pytest.mark.slow
@pytest.mark.parametrize("name", READS)
@on_ranks(3)
def test_each_batch_gets_one_devices_result(name):
    on, fn = mesh(dp=3), step_of(READS[name])
    step = fshard.shard(fn, on, one_unit)
    for k, lengths in enumerate((*LENGTHS, LENGTHS[1])):
        batch = batch_of(lengths)
        assert_same(step, fn, weights(), batch, own_rows(batch, on, [1, 1, 3]) if k % 2 else batch)


def selected_loss(params, batch):
    h = batch["x"] @ params["w"]
    if not batch["mask"].all():
        h = h[batch["mask"]]
    return h.sin().sum() / int(batch["n"].max())


def by_columns(node):
    return Place(tp=Shard(1)) if node.shape else None


def run_selected(axes, rows, policy, options):
    on, fn = mesh(**axes), grad_and_value(selected_loss)
    step = fshard.shard(fn, on, policy or fshard.auto(), **options)
    for lengths in (*LENGTHS[:4], LENGTHS[0]):
        assert_same(step, fn, weights(), batch_of(lengths), own_rows(batch_of(lengths), on, rows))
    return traces_of(step)


@pytest.mark.parametrize(
    ("size", "axes", "rows", "policy", "options"),
    [
        (1, {"dp": 1}, [5], one_unit, {}),
        (2, {"dp": 2}, [5, 0], one_unit, {"check_ranks": False}),
        (2, {"dp": 2}, [3, 2], None, {}),
        (4, {"dp": 2, "tp": 2}, [2, 3], by_columns, {}),
    ],
)
def test_batches_with_the_same_answers_share_a_trace(ranks, size, axes, rows, policy, options):
    assert ranks(size).run(run_selected, axes, rows, policy, options) == [3] * size


@on_ranks(1)
def test_only_what_python_saw_is_guarded():
    def fn(p, b):
        text = f"{b['n'].sum()}"
        return p["w"] * (len(text) > 0) * int(b["x"].abs().mean() + 1) if b["n"].sum() else p["w"]

    step = fshard.shard(fn, mesh(dp=1), one_unit)
    for lengths in LENGTHS[:4]:
        assert_same(step, fn, weights(), batch_of(lengths))
    assert traces_of(step) == 1


@on_ranks(2)
def test_only_the_leaves_that_are_read_are_gathered():
    on, gathered, exchanges = mesh(dp=2), [], []
    plain, sharded = batch_of(LENGTHS[1]), own_rows(batch_of(LENGTHS[1]), mesh(dp=2), [3, 2])
    steps = [fshard.shard(step_of(read), on, one_unit) for read in (lambda h, b: h, READS["branch"])]
    costs, whole_of, agree = [], reads.whole_of, ControlPlane.agree
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            reads, "whole_of", lambda x: gathered.append(type(x) is not torch.Tensor) or whole_of(x)
        )
        patch.setattr(ControlPlane, "agree", lambda *a, **k: exchanges.append(1) or agree(*a, **k))
        for step, batch in ((steps[0], sharded), (steps[1], plain), (steps[1], sharded)):
            for _ in range(2):
                del gathered[:], exchanges[:]
                step(weights(), batch)
            costs.append((list(gathered), len(exchanges)))
    assert costs == [([], 2), ([False], 2), ([True], 3)]


@on_ranks(3)
def test_a_bad_batch_raises_the_steps_own_error_everywhere():
    def fn(p, b):
        if (b["n"] > 3).any():
            raise KeyError("too long")
        return (b["x"] @ p["w"]).repeat_interleave(b["n"], 0).sum()

    on = mesh(dp=3)
    step = fshard.shard(fn, on, one_unit)
    for _ in range(2):
        with pytest.raises(KeyError, match="too long"):
            step(weights(), own_rows(batch_of([1, 1, 1, 1, 4]), on, [2, 2, 1]))
        assert_same(step, fn, weights(), batch_of(LENGTHS[1]), own_rows(batch_of(LENGTHS[1]), on, [2, 2, 1]))
        with pytest.raises(RuntimeError, match="negative"):
            step(weights(), own_rows(batch_of([-1, 1, 1, 1, 1]), on, [2, 2, 1]))
    assert traces_of(step) == 1


@pytest.mark.parametrize("policy", [one_unit, None])
@on_ranks(3)
def test_ranks_that_fail_or_have_the_trace_serve_the_others(policy):
    on, rank, state = mesh(dp=3), dist.get_rank(), {"fails": dist.get_rank() == 1, "logs": False}
    loss = grad_and_value(selected_loss)

    def fn(p, b):
        if state["fails"]:
            raise KeyError("only here")
        if state["logs"]:
            b["y"].tolist()
        return loss(p, b)

    step, batch = fshard.shard(fn, on, policy or fshard.auto()), batch_of(LENGTHS[1])
    with pytest.raises(KeyError if rank == 1 else fshard.FshardError, match="only here"):
        step(weights(), own_rows(batch, on, [2, 2, 1]))
    state["fails"] = False
    for state["logs"] in (False, rank == 2, rank == 2):
        assert_same(step, loss, weights(), batch, own_rows(batch, on, [2, 2, 1]))


@on_ranks(2)
def test_ranks_whose_plain_batches_answer_differently_all_raise():
    step = fshard.shard(lambda p, x: p["w"] * int(x.sum()), mesh(dp=2), one_unit)
    batches = [torch.full((1 << 17,), k) for k in range(2)]  # too large to be compared on each call
    for x in batches:
        step(weights(), x)
    with pytest.raises(RankMismatchError):
        step(weights(), batches[dist.get_rank()])


LEARNED, TOTAL = torch.ones(2, requires_grad=True), torch.zeros(())


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda p, s, x: x if (x @ p["w"]).sum() > 0 else -x, "the parameter p.w"),
        (lambda p, s, x: x[x[:, 0] > p["w"][0, 0]], "the parameter p.w"),
        (lambda p, s, x: x * float(LEARNED[0] + x[0, 0]), "a closed-over tensor that requires grad"),
        (lambda p, s, x: x * float(TOTAL) + TOTAL.add_(1), "TOTAL, which the step writes to"),
        (lambda p, s, x: x[torch.rand_like(x) > 0.5], "a random draw"),
        (lambda p, s, x: (x * int(s["t"]), {"t": s["t"] + 1}), "s.t, which the step advances"),
        (lambda p, s, x: x * int(s["t"].add_(1)), "s.t, which the step advances"),
    ],
)
def test_other_reads_are_refused_with_their_line_and_cause(fn, cause):
    step = fshard.shard(fn, fshard.abstract_mesh(dp=2), one_unit)
    line = rf"test_reads\.py:{fn.__code__.co_firstlineno}:\n.*\nIt depends on \S*{re.escape(cause)}"
    with pytest.raises(TraceError, match=line):
        step.plan(weights(), {"t": torch.tensor(3)}, torch.ones(4, 3, dtype=torch.float64))


def test_an_optimizers_state_is_not_read():
    adam = optim.adamw(0.1)

    def fn(params, state, x):
        scale = state.mu["w"].sum().item()
        return adam.update(grad(lambda p: (x @ p["w"]).sum() * scale)(params), state, params)

    step = fshard.shard(fn, fshard.abstract_mesh(dp=2), one_unit)
    with pytest.raises(TraceError, match=r"state\.mu\.w, which the step advances"):
        step.plan(weights(), adam.init(weights()), torch.ones(4, 3, dtype=torch.float64))


def writes_to_array(p, x):
    x.numpy()[0] = 2
    return x


@pytest.mark.parametrize(
    ("fn", "message"),
    [(writes_to_array, "writes to the array"), (lambda p, x: vmap(lambda y: y * int(y))(x), "under vmap")],
)
def test_reads_that_would_differ_from_eager_are_refused(fn, message):
    with pytest.raises(TraceError, match=message):
        fshard.shard(fn, fshard.abstract_mesh(dp=2), one_unit).plan(weights(), torch.ones(4))


def test_a_plan_needs_the_values_that_are_read():
    step = fshard.shard(grad(selected_loss), fshard.abstract_mesh(dp=2), one_unit)
    params, batch = {"w": weights()["w"].to("meta")}, batch_of(LENGTHS[1])
    assert not step.plan(params, batch | {"x": batch["x"].to("meta")}).fallbacks
    with pytest.raises(TraceError, match=r"batch\.mask, which is on the meta device"):
        step.plan(params, {name: x.to("meta") for name, x in batch.items()})


@on_ranks(2)
def test_a_plan_reads_a_sharded_batch():
    step = fshard.shard(grad(selected_loss), mesh(dp=2), one_unit)
    batch = own_rows(batch_of(LENGTHS[1]), mesh(dp=2), [3, 2])
    step.plan(weights(), batch)
    step(weights(), batch)
    assert traces_of(step) == 1


def test_a_read_that_keeps_changing_is_named():
    def fn(p, x):
        return p["w"] * x.item()

    step = fshard.shard(fn, fshard.abstract_mesh(dp=2), one_unit)
    with pytest.warns(
        FshardWarning, match=rf"reads of its batch at test_reads.py:{fn.__code__.co_firstlineno + 1}"
    ):
        for k in range(9):
            step.plan(weights(), torch.tensor(k))


@on_ranks(2)
def test_a_batch_may_be_edited_and_a_buffer_changed_between_calls():
    limit, log = torch.tensor(1), []

    def fn(p, b):
        b["y"].masked_fill_(b["y"] < 0, 0)
        log.append(kept := (b["x"] @ p["w"])[b["y"] >= limit])  # so the step is run twice
        return kept.sum(0), b

    step = fshard.shard(fn, mesh(dp=2), one_unit)
    for k in (1, 2, 1):
        limit.fill_(k)
        assert_same(step, fn, weights(), batch_of(LENGTHS[1]), batch_of(LENGTHS[1]))


@on_ranks(2)
def test_a_transformer_checks_the_mask_that_it_is_given():
    torch.manual_seed(0)
    model = nn.Transformer(4, 2, 1, 1, 4, dropout=0.0, batch_first=True).double()
    x = torch.randn(3, 4, 4, dtype=torch.float64)
    fn = grad(lambda p, b: functional_call(model, p, (b["x"], b["x"]), {"tgt_mask": b["mask"]}).sin().sum())
    params, step = dict(model.named_parameters()), fshard.shard(fn, mesh(dp=2), one_unit)
    causal = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64)
    for mask in (causal, causal.T.contiguous()):
        assert_same(step, fn, params, {"x": x, "mask": mask})


def test_selected_rows_are_split_again():
    def loss(p, b):
        return ((b["x"] @ p["w"])[b["mask"]].tanh() @ p["w"].T).sin().sum()

    step = fshard.shard(grad(loss), fshard.abstract_mesh(dp=2), one_unit)
    moves = [str(c) for c in step.plan(weights(), batch_of(LENGTHS[1])).collectives if c.unit is None]
    assert moves == [
        "reduce_scatter f64[10, 4]+dp -> f64[10@dp, 4]",
        "all_gather f64[10@dp, 4] -> f64[10, 4]",
    ]


@pytest.mark.parametrize("name", ["branch", "rows", "after"])
@on_ranks(2)
def test_microbatches_that_are_read_each_get_their_own_answer(name):
    def loss(params, batch):
        return READS.get(name, lambda h, b: h)(batch["x"] @ params["w"], batch).sin().sum()

    def fn(params, batch):
        grads = fshard.accumulate(grad(loss), 3)(params, batch)
        share = fshard.accumulate(lambda _, b: b["mask"].double().mean(), 3)(None, batch)
        return grads, 1 if name == "after" and share > 0.5 else 0

    step = fshard.shard(fn, mesh(dp=2), one_unit)
    for lengths in ([4, 2, 4, 4, 1, 4], [4, 4, 1, 4, 4, 3], [1, 1, 1, 2, 1, 1]):
        assert_same(step, fn, weights(), batch_of(lengths))
