"""The multiplications and additions of the ops that arithmetic bounds. Memory traffic bounds the rest.

To count another op, add its name and a formula to `FORMULAS`.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fshard.compat.ops import Target, is_op, packet_of, run_without_data, schema_of
from fshard.ir.graph import Value, map_call
from fshard.passes.lower.program import Var
from fshard.rules.base import by_name

Named = Mapping[str, Any]
Formula = Callable[[Named, int], float]
"""Takes the arguments by their names in the schema, and the number of elements in the first result."""

_WINDOW = ("window_size_left", "window_size_right")


def flops(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], numel: int) -> float:
    """For a call on anything that has shapes, whose first result has `numel` elements."""
    if not is_op(target):
        return 0.0
    schema = schema_of(target)
    if formula := FORMULAS.get(f"{schema.namespace}::{schema.name}"):
        return float(formula(by_name(target, args, kwargs), numel))
    return 0.0 if schema.namespace == "aten" else _registered(target, args, kwargs)


def _registered(target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    """A custom op's count from `torch.utils.flop_counter.register_flop_formula`, if it has one."""
    counter = sys.modules.get("torch.utils.flop_counter")
    if counter is None or (formula := counter.flop_registry.get(packet_of(target))) is None:
        return 0.0
    for kind in (Value, Var):
        args, kwargs = map_call(
            args, kwargs, kind, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")
        )
    try:
        return float(formula(*args, **kwargs, out_val=run_without_data(target, args, kwargs)))
    except RuntimeError:  # it reads values
        return 0.0


def _numel(x: Any) -> int:
    return int(math.prod(x.shape))


def product(left: str) -> Formula:
    """Each element of the result is a sum along the last dimension of the argument `left`."""
    return lambda named, numel: 2 * numel * named[left].shape[-1]


def _summed_batches(named: Named, numel: int) -> float:
    return 2.0 * _numel(named["batch1"]) * int(named["batch2"].shape[-1])


def _grouped(left: str, right: str, products: int = 1) -> Formula:
    """The groups share out a 2-D operand, so they cost one product in all. Two 3-D ones are a batch."""

    def formula(named: Named, numel: int) -> float:
        a, b = named[left].shape, named[right].shape
        return 2.0 * products * int(math.prod(a if len(b) == 3 else a[-2:]) * b[-1])

    return formula


def _outer_products(named: Named, numel: int) -> float:
    return 2.0 * _numel(named["left"]) * int(named["right"].shape[1])


def _trilinear(named: Named, numel: int) -> float:
    shapes = []
    for k in "123":
        sizes, added = iter(named[f"i{k}"].shape), named[f"expand{k}"]
        shapes.append(
            [1 if dim in added else next(sizes) for dim in range(len(named[f"i{k}"].shape) + len(added))]
        )
    return 2.0 * math.prod(torch.broadcast_shapes(*shapes))


def _convolution(named: Named, numel: int) -> float:
    places = _numel(named["input"]) if named["transposed"] else numel
    return 2.0 * places * int(math.prod(named["weight"].shape[1:]))


def _convolution_backward(named: Named, numel: int) -> float:
    return _convolution(named, _numel(named["grad_output"])) * int(sum(named["output_mask"][:2]))


def attention(*, backward: bool, positions: int = -2) -> Formula:
    """A fused kernel has two products, and five going back. It skips the blocks that its mask hides.

    `positions` is the keys' dimension of them. Packed sequences are counted at their greatest length.
    """

    def formula(named: Named, numel: int) -> float:
        query, key, value = (named[name].shape for name in ("query", "key", "value"))
        seen: float = named.get("max_k") or named.get("max_seqlen_k") or key[positions]
        causal = bool(named.get("is_causal") or named.get("custom_mask_type"))
        seen /= 1 + causal
        window = named.get("window_size")  # a width, or how far it reaches on each side
        left, right = window if isinstance(window, Sequence) else map(named.get, _WINDOW)
        right = 0 if causal else right
        if left is not None and right is not None and min(left, right) >= 0:
            seen = min(seen, left + right + 1)
        elif isinstance(window, int) and window:
            seen = min(seen, window)
        depth = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
        return 2.0 * seen * int(math.prod(query[:-1]) * depth)

    return formula


def _linear_cross_entropy(named: Named, numel: int) -> float:
    """One product for the logits, and one each for the gradients of the input and the weight."""
    products = 1 + sum(named["output_mask"][2:4])
    return 2.0 * _numel(named["input"]) * int(named["weight"].shape[0] * products)


def _distances(named: Named, numel: int) -> float:
    """A difference, a power and a sum for each pair and feature."""
    pairs = named.get("cdist") or named.get("pdist")
    return 3.0 * (_numel(pairs) if pairs else numel) * int((named.get("x1") or named["self"]).shape[-1])


def _fourier(named: Named, numel: int) -> float:
    shape = named["self"].shape
    return 5.0 * min(numel, _numel(named["self"])) * sum(math.log2(shape[dim] or 1) for dim in named["dim"])


def _factorisation(long: float, short: float) -> Formula:
    """The textbook's leading terms for an m by n matrix, with m >= n: `long` m n^2 + `short` n^3."""

    def formula(named: Named, numel: int) -> float:
        *batch, rows, columns = next(iter(named.values())).shape
        m, n = max(rows, columns), min(rows, columns)
        return float(math.prod(batch) * (long * m + short * n) * n * n)

    return formula


def _solve(matrix: str, triangles: int, factorises: bool = False) -> Formula:
    """A triangle of order n takes n for each element of the solution."""

    def formula(named: Named, numel: int) -> float:
        order = int(named[matrix].shape[-1])
        return order * (triangles * numel + factorises * 2 / 3 * _numel(named[matrix]))

    return formula


_FUSED = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
_ATEN: Mapping[str, Formula] = {
    "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm": product("self"),
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros": product(
        "self"
    ),
    "addmm _addmm_activation": product("mat1"),
    "addmv": product("mat"),
    "baddbmm": product("batch1"),
    "_mixed_dtypes_linear": product("input"),
    "_dyn_quant_matmul_4bit": product("inp"),
    "_euclidean_dist": product("x1"),
    "addbmm": _summed_batches,
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _grouped("self", "mat2"),
    "_trilinear": _trilinear,
    "convolution _convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "conv_tbc": lambda named, numel: 2 * numel * math.prod(named["weight"].shape[:2]),
    **{f"_scaled_dot_product_{kernel}": attention(backward=False) for kernel in _FUSED},
    **{f"_scaled_dot_product_{kernel}_backward": attention(backward=True) for kernel in _FUSED},
    "_flash_attention_forward _efficient_attention_forward": attention(backward=False, positions=-3),
    "_flash_attention_backward _efficient_attention_backward": attention(backward=True, positions=-3),
    "_cudnn_attention_forward": attention(backward=False),
    "_cudnn_attention_backward": attention(backward=True),
    "_cdist_forward _cdist_backward _pdist_forward _pdist_backward": _distances,
    "_fft_c2c _fft_c2r _fft_r2c": _fourier,
    "cholesky linalg_cholesky_ex linalg_ldl_factor_ex": _factorisation(0, 1 / 3),
    "linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet cholesky_inverse": _factorisation(1, -1 / 3),
    "linalg_inv_ex": _factorisation(0, 2),
    "geqrf linalg_householder_product linalg_lstsq": _factorisation(2, -2 / 3),
    "linalg_qr": _factorisation(4, -4 / 3),
    "_linalg_eigh": _factorisation(0, 9),
    "_linalg_eigvals": _factorisation(0, 10),
    "linalg_matrix_exp": _factorisation(0, 12),
    "linalg_eig": _factorisation(0, 25),
    "_linalg_svd linalg_pinv": _factorisation(6, 20),
    "linalg_solve_triangular": _solve("self", 1),
    "triangular_solve": _solve("A", 1),
    "cholesky_solve": _solve("input2", 2),
    "linalg_lu_solve": _solve("LU", 2),
    "linalg_ldl_solve": _solve("LD", 2),
    "_linalg_solve_ex": _solve("A", 2, factorises=True),
}

FORMULAS: Mapping[str, Formula] = {
    **{f"aten::{name}": formula for names, formula in _ATEN.items() for name in names.split()},
    "fshard::attention": attention(backward=False),
    "fshard::attention_backward": attention(backward=True),
    "fshard::flex_attention": attention(backward=False),
    "fshard::flex_attention_backward": attention(backward=True),
    "fshard::linear_cross_entropy": _linear_cross_entropy,
    "fshard::routed_linear": product("x"),
    "fshard::sorted_mm": product("x"),
    "fshard::routed_outer": _outer_products,
    "fshard::sorted_outer_mm": _outer_products,
    "bitsandbytes::gemm_4bit": product("A"),
    "bitsandbytes::gemv_4bit": product("A"),
    "torch_attn::_varlen_attn": attention(backward=False),
    "torch_attn::_varlen_attn_backward": attention(backward=True),
    "transformers::grouped_mm_fallback": _grouped("input", "weight"),
    "transformers::grouped_mm_fallback_backward": _grouped("input", "weight", products=2),
}
"""By the op's name, without its overload."""
