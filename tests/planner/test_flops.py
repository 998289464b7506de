"""The arithmetic that a plan counts, against torch's count of the same work written as plain products."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import fshard
from fshard.compat.ops import find_op
from fshard.planner.flops import FORMULAS, flops

aten = torch.ops.aten


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_of(fn, *args, device="cpu", dp=1):
    return fshard.shard(fn, fshard.abstract_mesh(device, dp=dp), lambda node: None).plan(*args)


def planned(fn, *args):
    return sum(task.flops for task in plan_of(lambda _, *args: fn(*args), {}, *args).tasks)


def counted(fn, *args):
    with FlopCounterMode(display=False) as counter:
        fn(*args)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda q, p: aten._scaled_dot_product_efficient_attention(q, q, q, None, True, p, True),
        lambda q, p: aten._scaled_dot_product_flash_attention(q, q, q, p, True),
        lambda q, p: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True, p, True),
    ],
)
def test_dropout_does_not_hide_attention(kernel):
    def attention(p):
        step = grad(lambda params, x: kernel(x * params["w"], p)[0].sum())
        plan = plan_of(step, {"w": meta(64)}, meta(4, 2, 128, 64), dp=2)
        return [(task.name, task.flops, task.itemsize) for task in plan.tasks if task.flops]

    assert attention(0.1) == attention(0.0)
    assert sum(count for _, count, _ in attention(0.1)) == 7 * 2 * 2 * 128 * 128 * 64


def test_multi_head_attention_with_dropout_is_fused_on_cuda():
    layer = nn.MultiheadAttention(64, 2, dropout=0.1, batch_first=True, device="meta")
    step = grad(lambda p, x: functional_call(layer, p, (x, x, x), {"need_weights": False})[0].sum())
    plan = plan_of(step, dict(layer.named_parameters()), meta(1, 4096, 64, dtype=None), device="cuda")
    assert plan.peak_bytes < 4096 * 4096 * 4  # one head's scores


@pytest.mark.parametrize("causal", [False, True])
def test_rewritten_attention_costs_half_if_it_is_causal(causal):
    def loss(q, padding):
        mask = padding[:, None, None] & (torch.arange(128)[:, None] >= torch.arange(128) if causal else True)
        return F.scaled_dot_product_attention(q, q, q, mask.expand(4, 1, 128, 128)).square().sum()

    args = meta(4, 2, 128, 64), meta(4, 128, dtype=torch.bool)
    tasks = plan_of(lambda _, *args: grad(loss)(*args), {}, *args).tasks
    product = 2 * 4 * 2 * 128 * 128 * 64 / (1 + causal)
    assert [(task.name, task.flops) for task in tasks if task.flops] == [
        ("fshard.attention.default", 2 * product),
        ("fshard.attention_backward.default", 5 * product),
    ]


@pytest.mark.parametrize("argnums", [(), (0,), (0, 1)])
def test_the_fused_loss_costs_the_products_that_it_replaces(argnums):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels)

    fn = grad(loss, argnums) if argnums else loss
    args = meta(1024, 16, dtype=None), meta(2048, 16, dtype=None), meta(1024, dtype=torch.long)
    tasks = plan_of(lambda _, *args: fn(*args), {}, *args).tasks
    expected = [("fshard.linear_cross_entropy.default", counted(fn, *args))]
    assert [(task.name, task.flops) for task in tasks if task.flops] == expected


def test_a_grouped_matmul_costs_one_product_for_each_row():
    def both_gradients(product):
        return grad(lambda x, w, *rest: product(x, w, *rest).sum(), (0, 1))

    x, w, offsets = meta(96, 32), meta(3, 32, 16), meta(3, dtype=torch.int32)
    squared = both_gradients(lambda *args: torch._grouped_mm(*args).square())
    assert planned(squared, x, w, offsets) == counted(both_gradients(lambda x, w: (x @ w[0]).square()), x, w)
    assert planned(torch._grouped_mm, meta(3, 96, 32), w) == counted(torch.bmm, meta(3, 96, 32), w)
    assert planned(torch._grouped_mm, meta(3, 96, 32), w[0], offsets) == counted(torch.mm, x, w[0])


@pytest.mark.parametrize(
    ("fn", "plain", "shapes"),
    [
        (torch.mv, lambda a, b: a @ b[:, None], [(5, 7), (7,)]),
        (torch.dot, lambda a, b: a[None] @ b[:, None], [(7,), (7,)]),
        (torch.addbmm, lambda _, a, b: a @ b, [(5, 3), (2, 5, 7), (2, 7, 3)]),
        (torch.baddbmm, torch.baddbmm, [(2, 5, 3), (2, 5, 7), (2, 7, 3)]),
        (lambda a, b: torch._int_mm(a.char(), b.char()), torch.mm, [(32, 16), (16, 8)]),
        (F.conv_transpose1d, F.conv_transpose1d, [(2, 3, 9), (3, 4, 2)]),
        (grad(lambda x, w: F.conv1d(x, w).square().sum(), (0, 1)), None, [(2, 3, 9), (4, 3, 2)]),
        (
            torch.conv_tbc,
            lambda x, w, _: F.conv1d(x.permute(1, 2, 0), w.permute(2, 1, 0)),
            [(9, 2, 3), (2, 3, 4), (4,)],
        ),
        (F.bilinear, lambda a, _, w: a @ w.transpose(0, 1).flatten(1), [(6, 3), (6, 4), (5, 3, 4)]),
    ],
)
def test_products(fn, plain, shapes):
    args = [meta(*shape, dtype=None) for shape in shapes]
    assert planned(fn, *args) == counted(plain or fn, *args) > 0


@pytest.mark.parametrize(
    "fn",
    [
        *(getattr(torch.linalg, name) for name in ("cholesky", "inv", "det", "slogdet", "qr", "svd", "eigh")),
        *(getattr(torch.linalg, name) for name in ("eig", "lu", "lu_factor", "pinv", "matrix_exp")),
        torch.cholesky_inverse,
        lambda a: torch.linalg.solve(a, a),
        lambda a: torch.linalg.solve_triangular(a, a, upper=True),
        lambda a: torch.cholesky_solve(a, a),
        lambda a: torch.cdist(a, a, p=1),
        grad(lambda a: torch.cdist(a, a, p=1).sum()),
        grad(lambda a: torch.pdist(a[0]).sum()),
    ],
)
def test_linear_algebra_is_cubic(fn):
    small, large = (planned(fn, meta(2, n, n, dtype=None)) for n in (64, 128))
    assert small > 64**3 / 2 and large == pytest.approx(8 * small, rel=0.02)


def test_packed_and_windowed_attention():
    packed, ends = meta(1024, 4, 64), meta(9, dtype=torch.int32)
    args = packed, packed, packed, ends, ends, 128, 128, 0.0, True, False
    whole = flops(aten._flash_attention_forward.default, args, {}, packed.numel())
    assert whole == counted(F.scaled_dot_product_attention, *[meta(8, 4, 128, 64)] * 3) / 2
    assert flops(aten._flash_attention_forward.default, args, {"window_size_left": 15}, 0) == whole / 4


def test_every_formula_reads_arguments_that_its_op_has():
    class Anything(int):
        shape = (2, 2, 2, 2)

    lists = {"dim": [0], "output_mask": [True] * 3, "expand1": [], "expand2": [], "expand3": []}
    for name, formula in FORMULAS.items():
        if name.startswith("aten::") and (op := find_op(name.removeprefix("aten::"))):
            named = {x.name: lists.get(x.name, Anything(2)) for x in op._schema.arguments}
            assert formula(named, 16) > 0, name


@torch.library.custom_op("flops_test::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


gram.register_fake(lambda x: x.new_empty(len(x), len(x)))
register_flop_formula(torch.ops.flops_test.gram)(lambda x, out_shape: 2 * out_shape.numel() * x[1])


def test_a_custom_op_has_the_formula_that_torch_was_given():
    assert planned(gram, meta(8, 3)) == counted(lambda x: x @ x.T, meta(8, 3))
