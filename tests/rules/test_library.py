"""Every built-in rule is sound on every sample of its op."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.capture import is_replaced
from fshard.compat.ops import find_op
from fshard.ir.graph import map_arguments, substitute
from fshard.ir.mesh import local_shape
from fshard.kernels.experts import SORTED_OUTER_MM
from fshard.rules import Spec, check_rule, describe, is_elementwise, localize, options, rule_for, unwrap
from fshard.rules.__main__ import main
from fshard.rules.base import leaves, output_specs, results, spec_of, tensors_of
from fshard.rules.check import check_builtin
from fshard.rules.library import FAMILIES, LOWERINGS, RULES
from rules.recording import Sample, record
from rules.samples import samples

aten = torch.ops.aten
CUDA_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
CUDA_ONLY = {
    find_op(f"{name}{suffix}")
    for name in ("_fused_rms_norm", *(f"_scaled_dot_product_{kernel}_attention" for kernel in CUDA_ATTENTION))
    for suffix in ("", "_backward")
} | FAMILIES["recurrent"].keys()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("ignore::UserWarning")  # some of these ops are deprecated or in beta
@pytest.mark.parametrize("op", [op for op in RULES if op not in CUDA_ONLY], ids=str)
def test_rule_is_sound(op):
    assert op in samples(), "every op with a rule needs a sample"
    for sample in samples()[op]:
        check_builtin(op, RULES[op], sample.args, sample.kwargs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lowered_calls_take_any_strides():
    def reversed_strides(x):
        order = list(reversed(range(x.ndim)))
        return torch.stack([x, x]).permute(*(dim + 1 for dim in order), 0).contiguous()[..., 0].permute(order)

    wrong = set()
    for op in RULES.keys() & samples().keys():
        for sample in samples()[op]:
            tensors, result = tensors_of(sample.args, sample.kwargs), sample.run()
            info = describe(*sample, [spec_of(x) for x in tensors], output_specs(result))
            strided = {spec: reversed_strides(x) for spec, x in zip(info.inputs, tensors, strict=True)}
            call, args, kwargs = localize(info)
            args, values = map_arguments((args, tuple(kwargs.values())), Spec, strided.get)
            got = call(*args, **dict(zip(kwargs, values, strict=True)))
            for one, other in zip(leaves(got), leaves(result), strict=True):
                if one is not None and not torch.allclose(one, other, atol=1e-5, equal_nan=True):
                    wrong.add(op)
    assert wrong <= FAMILIES["attention"].keys()  # which need dense rows, as the lowering stage ensures


def test_tagged_pointwise_ops_are_sound():
    tagged = [op for op in samples() if op not in RULES and rule_for(op)]
    assert {aten.tanh_backward.default, aten.frexp.Tensor} <= set(tagged)
    for op in tagged:
        check_builtin(op, rule_for(op), *samples()[op][0][1:])


def test_elementwise_ops_run_on_a_flat_range():
    for op, calls in samples().items():
        sample, shapes = calls[0], {x.shape for x in tensors_of(*calls[0][1:]) if x.ndim}
        if is_elementwise(op) and len(shapes) == 1 and "empty" not in str(op):
            args = map_arguments(sample.args, torch.Tensor, lambda x: x.flatten()[1:3] if x.ndim else x)
            want = [x.flatten()[1:3] for x in leaves(sample.run())]
            torch.testing.assert_close(list(leaves(op(*args, **sample.kwargs))), want, equal_nan=True)


@pytest.mark.parametrize("name", ["lerp.Scalar", "addcmul", "_to_copy", "silu_backward", "where.self"])
def test_is_elementwise(name):
    assert is_elementwise(find_op(name))


@pytest.mark.parametrize("name", ["equal", "cumsum", "flip", "bernoulli", "view"])
def test_is_not_elementwise(name):
    assert not is_elementwise(find_op(name))


def test_a_custom_op_tagged_pointwise_has_a_rule():
    with torch.library._scoped_library("rules_test", "DEF") as library:
        library.define("hypot(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.pointwise,))
        library.impl("hypot", torch.hypot, "CompositeExplicitAutograd")
        op = torch.ops.rules_test.hypot.default
        check_rule(op, rule_for(op), torch.rand(3, 4), torch.rand(4))


def test_every_lowering_belongs_to_a_rule():
    assert LOWERINGS.keys() - RULES.keys() == {SORTED_OUTER_MM}  # which stands for an op that has one


def test_no_rule_is_for_an_op_that_tracing_replaces():
    assert not [op for op in RULES if is_replaced(op)]
    assert is_replaced(aten.randn_like.default) and not is_replaced(aten.poisson.default)


def test_the_command_lists_ops_by_family(capsys):
    main([])
    assert "addmm" in capsys.readouterr().out
    main(["aten.addr", "mean.dim", "_foreach_add.List"])
    assert capsys.readouterr().out.split("\n")[:3] == [
        "aten.addr.default: decomposition",
        "aten.mean.dim: rule, rewrite",
        "aten._foreach_add.List: traced as other ops",
    ]


@pytest.mark.parametrize("kernel", CUDA_ATTENTION)
def test_cuda_attention_pieces_have_the_shapes_that_the_kernel_gives(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"
    query, key, bias = (
        torch.empty(shape, device="meta", dtype=torch.float16, requires_grad=True)
        for shape in ((4, 6, 32, 64), (4, 6, 16, 64), (4, 6, 32, 16))
    )
    extra = () if kernel == "flash" else (bias.requires_grad_(kernel == "efficient"), True)
    calls = record(lambda *args: find_op(name)(*args)[0], query, key, key, *extra)
    fused = [sample for sample in calls if sample.op in CUDA_ONLY]
    assert len(fused) == 2
    for op, args, kwargs in fused:
        info = unwrap(op, args, kwargs)
        found = options(info, RULES[op], 2, [], contiguous=False)
        assert [option.outputs[0].dim for option in found[1:]] == [0, 1, 2][: 3 if kernel == "flash" else 2]
        for option in found[1:]:
            pairs = zip(tensors_of(args, kwargs), option.inputs, strict=True)
            pieces = [x.new_empty(local_shape(tuple(x.shape), (state,), (0,))) for x, state in pairs]
            local = unwrap(op, *substitute(args, kwargs, torch.Tensor, pieces))
            for whole, piece, state in zip(results(info), results(local), option.outputs, strict=True):
                assert piece.shape == local_shape(whole.shape, (state,), (0,))


def _check_on_cuda(calls: list[Sample]) -> None:
    fused = [sample for sample in calls if sample.op in CUDA_ONLY]
    assert len(fused) == 2
    for op, args, kwargs in fused:
        check_builtin(op, RULES[op], args, kwargs)


@needs_cuda
@pytest.mark.parametrize("kernel", CUDA_ATTENTION)
def test_cuda_attention(kernel):
    def draw(heads):
        return torch.randn(3, heads, 64, 64, device="cuda", dtype=torch.float16, requires_grad=True)

    shared = 6 if kernel == "efficient" else 3
    mask = None if kernel == "flash" else torch.randn(3, 1, 64, 64, device="cuda", dtype=torch.float16)
    with sdpa_kernel(CUDA_ATTENTION[kernel]):
        attend = torch.nn.functional.scaled_dot_product_attention
        _check_on_cuda(record(attend, draw(6), draw(shared), draw(shared), mask, enable_gqa=shared != 6))


@needs_cuda
def test_cuda_rms_norm():
    x, weight = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((3, 5, 8), (8,)))
    _check_on_cuda(record(torch.nn.functional.rms_norm, x, (8,), weight))


@needs_cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rules_hold_on_cuda():
    for op in RULES.keys() & samples().keys():
        if "for_cpu" not in str(op) and "log_sigmoid" not in str(op):
            for _, args, kwargs in samples()[op][:2]:
                check_builtin(op, RULES[op], map_arguments(args, torch.Tensor, torch.Tensor.cuda), kwargs)
