"""`embedding_bag` and `segment_reduce` through `shard`: values against one device, and the collectives."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad_and_value

import fshard
from fshard import Place, Shard
from jobs.placements.helpers import assert_matches, unwrapped
from support import gathers_the_batch, mesh

MODES = ("sum", "mean", "max")
REDUCTIONS = ("sum", "mean", "max", "min", "prod")
MATRIX = torch.tensor([[5, 0, 6], [4, 4, 4], [3, 1, 4], [2, 2, 0]])
OFFSETS = torch.tensor([0, 5, 5, 7])
PARAMS = {"table": (torch.arange(35.0, dtype=torch.float64).view(7, 5) * 3 % 4) - 3.5}  # with ties
SCALES = torch.linspace(-1, 2, 12, dtype=torch.float64)
BAGS = {
    "matrix": {"input": MATRIX},
    "offsets": {"input": MATRIX.flatten(), "offsets": OFFSETS},
    "last offset": {"input": MATRIX.flatten().int(), "offsets": torch.tensor([0, 5, 5, 7, 12])},
}
DATA = torch.arange(36.0, dtype=torch.float64).view(12, 3) * 5 % 4 + 1
SEGMENTS = {"lengths": torch.tensor([5, 0, 2, 5]), "offsets": torch.tensor([1, 5, 5, 7, 11])}


def pooling(bags, mode, **options):
    def loss(params, batch):
        last = bags == "last offset"
        pooled = F.embedding_bag(
            weight=params["table"], mode=mode, include_last_offset=last, **batch, **options
        )
        return pooled.sin().sum()

    return grad_and_value(loss)


def weighted_pooling(bags):
    def loss(params, scales, batch):
        options = {
            "per_sample_weights": scales,
            "include_last_offset": bags == "last offset",
            "padding_idx": 4,
        }
        return F.embedding_bag(weight=params["table"], mode="sum", **batch, **options).sin().sum()

    return grad_and_value(loss, argnums=(0, 1))


def table_on(dim):
    return unwrapped if dim is None else lambda node: node.shape and Place(tp=Shard(dim))


def keeping_split(fn, on, policy, batch, position):
    """Gathering so few elements would be cheapest, unless the offsets are whole and nothing need move."""
    whole = {
        name: Place() if x.ndim == 1 and name != "input" else Place(dp=Shard(0)) for name, x in batch.items()
    }
    return fshard.shard(fn, on, policy, in_specs={position: whole} if "dp" in on.mesh_dim_names else None)


def check_bags(axes, dim):
    def check(fn, batch, *args):
        sharded = keeping_split(fn, mesh(**axes), table_on(dim), batch, 1 + len(args))
        assert_matches(sharded(PARAMS, *args, batch), fn(PARAMS, *args, batch))

    for mode, (bags, padding) in itertools.product(
        MODES, [("matrix", 4), ("offsets", 4), ("last offset", None)]
    ):
        check(pooling(bags, mode, padding_idx=padding), BAGS[bags])
    for bags in ("matrix", "last offset"):
        check(weighted_pooling(bags), BAGS[bags], SCALES.view(BAGS[bags]["input"].shape))
    check(pooling("offsets", "mean", scale_grad_by_freq=True), BAGS["offsets"])
    check(pooling("matrix", "mean"), {"input": MATRIX[:1]})  # some ranks have no bag
    check(pooling("offsets", "max"), {"input": MATRIX[0, :1], "offsets": OFFSETS[:1]})


@pytest.mark.parametrize(
    ("size", "axes", "dim"),
    [
        (2, {"dp": 2}, None),
        (3, {"dp": 3}, None),
        (3, {"tp": 3}, 0),
        (2, {"tp": 2}, 1),
        (4, {"dp": 2, "tp": 2}, 0),
    ],
    ids=str,
)
def test_embedding_bag_matches_one_device(ranks, size, axes, dim):
    ranks(size).run(check_bags, axes, dim)


def reducing(reduce, **options):
    def loss(params, data, segments):
        reduced = torch.segment_reduce(data * params["scale"], reduce, **segments, **options)
        return reduced.nan_to_num(0, 0, 0).sin().sum()

    return grad_and_value(loss, argnums=(0, 1))


SCALE = {"scale": torch.tensor([1.0, -0.5, 0.25], dtype=torch.float64)}


def check_segments(size):
    rows = DATA.view(2, 6, 3), {"lengths": torch.tensor([[2, 4], [6, 0]])}
    for reduce in REDUCTIONS:
        for options, args in [
            ({}, (DATA, {"lengths": SEGMENTS["lengths"]})),
            ({"initial": 0.75}, (DATA, {"offsets": SEGMENTS["offsets"]})),
            ({"axis": 1}, rows),
        ]:
            fn = reducing(reduce, **options)
            sharded = keeping_split(fn, mesh(dp=size), unwrapped, args[1], 2)
            assert_matches(sharded(SCALE, *args), fn(SCALE, *args))


@gathers_the_batch
@pytest.mark.parametrize("size", [2, 3])
def test_segment_reduce_matches_one_device(ranks, size):
    ranks(size).run(check_segments, size)


def check_bad_input():
    errors = RuntimeError, fshard.FshardError
    pool = keeping_split(pooling("offsets", "sum"), mesh(dp=2), unwrapped, BAGS["offsets"], 1)
    for offsets in (OFFSETS + 1, OFFSETS * 2):
        with pytest.raises(errors, match="offsets must start at 0, and not exceed"):
            pool(PARAMS, BAGS["offsets"] | {"offsets": offsets})
    with pytest.raises(errors, match="int32 or int64"):
        pool(PARAMS, BAGS["offsets"] | {"offsets": OFFSETS.float()})
    segments = {"lengths": OFFSETS}
    with pytest.raises(errors, match=r"must sum to data\.size\(axis\)"):
        keeping_split(reducing("sum"), mesh(dp=2), unwrapped, segments, 2)(SCALE, DATA, segments)


def test_bad_offsets_raise_on_every_rank(ranks):
    ranks(2).run(check_bad_input)


def collectives(fn, axis, policy, *args):
    plan = fshard.shard(fn, fshard.abstract_mesh(**{axis: 8}), policy).plan(*args)
    assert not plan.fallbacks
    return [str(c) for c in plan.collectives if "the root" not in str(c) and "[]" not in str(c)]


TABLE = {"table": torch.empty(7000, 16)}
MANY = {"input": torch.zeros(400_000, dtype=torch.long), "offsets": torch.zeros(256, dtype=torch.long)}
GATHER_OFFSETS = "all_gather i64[256@dp] -> i64[256]"
MAXIMA = ["all_reduce f32[256, 16]", "all_reduce i64[256, 16]"]


@pytest.mark.parametrize("padding", [None, 4])
@pytest.mark.parametrize("mode", MODES)
def test_bags_of_one_length_move_only_their_results(mode, padding):
    fn, batch = pooling("matrix", mode, padding_idx=padding), {"input": MATRIX.repeat(64, 1)}
    assert collectives(fn, "dp", unwrapped, TABLE, batch) == []
    assert collectives(fn, "tp", table_on(1), TABLE, batch) == []
    by_rows = MAXIMA if mode == "max" else ["all_reduce f32[256, 16]+tp -> f32[256, 16]"]
    assert collectives(fn, "tp", table_on(0), TABLE, batch) == by_rows


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("sum", ["all_reduce f32[256, 16]+dp -> f32[256, 16]"]),
        (
            "mean",
            [
                "reduce_scatter f32[256, 16]+dp -> f32[256@dp, 16]",
                "all_gather f32[256@dp, 16] -> f32[256, 16]",
            ],
        ),
        ("max", MAXIMA),
    ],
)
def test_flat_indices_stay_split(mode, expected):
    assert collectives(pooling("offsets", mode), "dp", unwrapped, TABLE, MANY) == [GATHER_OFFSETS, *expected]


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", ["all_reduce f64[256, 3]+dp -> f64[256, 3]"]),
        (
            "mean",
            ["reduce_scatter f64[256, 3]+dp -> f64[256@dp, 3]", "all_gather f64[256@dp, 3] -> f64[256, 3]"],
        ),
        ("max", ["all_reduce f64[256, 3]+dp:max -> f64[256, 3]", "all_reduce f64[256, 3]+dp -> f64[256, 3]"]),
    ],
)
def test_segments_stay_split(reduce, expected):
    flat = DATA[:1].expand(600_000, 3), {"lengths": MANY["offsets"]}
    assert collectives(reducing(reduce), "dp", unwrapped, SCALE, *flat) == [GATHER_OFFSETS, *expected]
    batched = DATA.expand(8, 12, 3), {"lengths": SEGMENTS["lengths"].expand(8, 4)}
    assert collectives(reducing(reduce, axis=1), "dp", unwrapped, SCALE, *batched) == []


def check_short_last_offset():
    batch = {"input": torch.tensor([1, 2, 3, 4, 5, 6, 1, 1]), "offsets": torch.tensor([0, 2, 5])}
    for mode, dtype, padding in itertools.product(
        ("sum", "mean", "max"), (torch.float32, torch.float64), (None, 0)
    ):
        if (mode, dtype, padding) == ("mean", torch.float32, None):
            continue  # torch divides the shorter bag's sum by the longer one's size
        options, table = {"mode": mode, "padding_idx": padding}, torch.randn(7, 4, dtype=dtype)

        def fn(params, batch, options=options):
            return F.embedding_bag(weight=params["table"], include_last_offset=True, **batch, **options)

        result = fshard.shard(fn, mesh(dp=2), lambda node: None)({"table": table}, batch)
        torch.testing.assert_close(
            fshard.gather(result), fn({"table": table}, batch), msg=f"{options}, {dtype}"
        )


@gathers_the_batch
def test_indices_past_the_last_offset_go_where_torch_puts_them(ranks):
    ranks(2).run(check_short_last_offset)
