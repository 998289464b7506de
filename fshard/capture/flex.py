"""What `flex_attention` and `create_block_mask` are in a step: ops of fshard's that take traced mods.

torch's own would build every score unless Inductor compiled them, and have no backward pass on the CPU. The
ops are defined in `kernels/flex.py`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.weak import WeakIdKeyDictionary

from fshard.capture.flex_mods import TracedMod, trace_mod
from fshard.capture.origins import refuse
from fshard.capture.recorder import Recorder
from fshard.compat.flex import diverting
from fshard.compat.tracing import active_transforms, in_forward_ad
from fshard.ir.flex import SCORE_DIMS

Function = Callable[..., Any]

_CPU_TILE, _DEVICE_TILE = 256, 2048  # the most queries, and keys, whose scores exist at once
_NO_MOD = TracedMod("", [])
_PARTIAL, _FULL = 1, 2
_DENSE_REMEDY = "Write that attention with scaled_dot_product_attention and a dense mask."
# The other parts of each mask that a step has made, by its `kv_indices`. A cache may outlive the trace.
_MADE = WeakIdKeyDictionary()


def recording_flex(recorder: Recorder, device: torch.device) -> AbstractContextManager[None]:
    """Records the calls of both functions. `device` is the mesh's, which this machine may lack."""
    calls = _Calls(recorder, _CPU_TILE if device.type == "cpu" else _DEVICE_TILE)
    return diverting({flex_attention: calls.attend, create_block_mask: calls.create_mask})


class _Calls:
    def __init__(self, recorder: Recorder, tile: int) -> None:
        self._recorder, self._tile = recorder, tile

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Function | None = None,
        block_mask: BlockMask | None = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: object = None,
        *,
        return_aux: AuxRequest | None = None,
    ) -> Any:
        """Stands for `flex_attention`. The options of its kernels change no result."""
        if return_lse and return_aux is not None:
            raise ValueError("flex_attention takes return_lse or return_aux, but not both.")
        if set(active_transforms()) - {"Grad"} or in_forward_ad():
            raise refuse("flex_attention can't be traced under vmap or forward-mode AD", _DENSE_REMEDY)
        if torch.is_autocast_enabled(kind := query.device.type):
            narrow = torch.get_autocast_dtype(kind)
            query, key, value = (x if x.dtype == torch.float64 else x.to(narrow) for x in (query, key, value))
        _check(query, key, value, block_mask, enable_gqa)
        if key.shape[0] != query.shape[0]:
            key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
        indices = self._indices((*query.shape[:3], key.shape[2]))
        wide = torch.promote_types(query.dtype, torch.float32)
        score = _NO_MOD if score_mod is None else trace_mod(self._recorder, score_mod, indices, wide)
        mask = _NO_MOD if block_mask is None else trace_mod(self._recorder, self._seen(block_mask), indices)
        scale = 1 / math.sqrt(query.shape[3]) if scale is None else float(scale)
        options = _Options(score.name, mask.name, scale, self._tile, len(score.operands))
        with_peaks = return_aux is not None and return_aux.max_scores
        apply: Function = _Attention.apply
        out, lse, *peaks = apply(options, with_peaks, query, key, value, *score.operands, *mask.operands)
        if return_aux is not None:
            return out, AuxOutput(lse if return_aux.lse else None, *peaks)
        return (out, lse) if return_lse else out

    def _indices(self, shape: Sequence[int]) -> list[Tensor]:
        counts = (torch.arange(size, device=self._recorder.device) for size in shape)
        return [x.view([-1 if d == dim else 1 for d in range(SCORE_DIMS)]) for dim, x in enumerate(counts)]

    def _seen(self, mask: BlockMask) -> Function:
        """Returns whether a query sees a key, as torch's kernels decide it.

        They skip the blocks that the mask doesn't list, and ask its `mask_mod` only in the partial ones.
        """
        mask_mod, (height, width), made = mask.mask_mod, mask.BLOCK_SIZE, _MADE.get(mask.kv_indices)
        if made and all(a is b for a, b in zip(_other_parts(mask), made, strict=True)):
            return mask_mod  # the tables say no more than it does, and are never computed
        columns = -(-mask.seq_lengths[1] // width)
        kinds = _listed(mask.kv_num_blocks, mask.kv_indices, columns) * _PARTIAL
        if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
            kinds = kinds | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns) * _FULL
        kinds = kinds[(None,) * (SCORE_DIMS - kinds.ndim)]

        def sees(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
            row, head = (index if size > 1 else 0 for index, size in zip((b, h), kinds.shape, strict=False))
            kind = kinds[row, head, q // height, kv // width]
            return (kind >= _FULL) | ((kind == _PARTIAL) & mask_mod(b, h, q, kv))

        return sees

    def create_mask(
        self,
        mask_mod: Function,
        B: int | None,
        H: int | None,
        Q_LEN: int,
        KV_LEN: int,
        device: object = None,
        BLOCK_SIZE: int | tuple[int, int] = 128,
        _compile: bool = False,
        separate_full_blocks: bool = True,
        compute_dq_write_order: bool = False,
        dq_kv_order: bool = True,
    ) -> BlockMask:
        """Stands for `create_block_mask`. Its tables are on the step's device, and are free unless read."""
        height, width = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
        indices = self._indices((1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN))
        mod = trace_mod(self._recorder, mask_mod, indices)
        operands = [x.detach() for x in mod.operands]
        counts = torch.ops.fshard.flex_block_counts(indices, operands, mod.name, height, width, self._tile)
        full = counts == height * width
        kinds = {"": (counts > 0) & ~full, "full_": full} if separate_full_blocks else {"": counts > 0}
        tables: dict[str, Any] = {}
        for kind in ("", "full_"):
            for side in ("kv", "q"):
                blocks = kinds.get(kind)
                pair = (None, None) if blocks is None else _in_order(blocks if side == "kv" else blocks.mT)
                tables[f"{kind}{side}_num_blocks"], tables[f"{kind}{side}_indices"] = pair
        mask = BlockMask(seq_lengths=(Q_LEN, KV_LEN), BLOCK_SIZE=(height, width), mask_mod=mask_mod, **tables)
        _MADE[mask.kv_indices] = _other_parts(mask)
        return mask


def _other_parts(mask: BlockMask) -> tuple[object, ...]:
    return mask.mask_mod, mask.kv_num_blocks, mask.full_kv_num_blocks, mask.full_kv_indices


def _in_order(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many blocks of each row are set, and all its columns with those first."""
    return blocks.sum(-1, dtype=torch.int32), (~blocks).int().argsort(dim=-1, stable=True).int().contiguous()


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Undoes `_in_order`: returns 1 for the blocks among the first `counts` of each row's `indices`."""
    valid = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(valid, indices.long().clamp(max=columns), columns)
    table = torch.zeros((*places.shape[:-1], columns + 1), dtype=torch.int8, device=indices.device)
    return table.scatter(-1, places, 1)[..., :columns]


def _check(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask | None, enable_gqa: bool) -> None:
    """Raises for the calls that torch's `flex_attention` refuses on every device."""
    tensors = query, key, value
    if any(x.ndim != SCORE_DIMS for x in tensors):
        problem = "needs tensors of shape [batch, heads, length, features]"
    elif not query.is_floating_point() or any(x.dtype != query.dtype for x in tensors):
        problem = f"needs one floating dtype, not {query.dtype}, {key.dtype} and {value.dtype}"
    elif query.shape[3] != key.shape[3]:
        problem = "needs as many features in a query as in a key"
    elif key.shape[:3] != value.shape[:3]:
        problem = "needs a value for each key"
    elif query.shape[1] != key.shape[1] and (not enable_gqa or query.shape[1] % key.shape[1]):
        problem = "needs as many query heads as key heads, or with enable_gqa=True a multiple"
    elif query.shape[0] != key.shape[0] and (key.shape[0] != 1 or mask is None):
        problem = "needs keys for each row of the batch, or one row of them and a block_mask"
    elif mask is not None and tuple(mask.seq_lengths) != (query.shape[2], key.shape[2]):
        problem = f"needs a block_mask that was created for these lengths, not for {mask.seq_lengths}"
    else:
        return
    shapes = ", ".join(str(list(x.shape)) for x in tensors)
    raise ValueError(f"flex_attention {problem}. Its query, key and value have shapes {shapes}.")


class _Options(NamedTuple):
    score_mod: str
    mask_mod: str
    scale: float
    tile: int
    score_operands: int  # how many of the operands are the score_mod's. The rest are the mask_mod's

    def around(self, operands: Sequence[Tensor]) -> tuple[Any, ...]:
        """Returns the arguments that both ops share."""
        count = self.score_operands
        return operands[:count], operands[count:], self.score_mod, self.mask_mod, self.scale, self.tile


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(options: _Options, with_peaks: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.fshard.flex_attention(*tensors[:3], *options.around(tensors[3:]), with_peaks))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*output[:2], *inputs[2:])
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None, *_: object) -> tuple[Any, ...]:
        out, *saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad[5:]
        learned = [k for k in range(ctx.options.score_operands) if wanted[k]]
        apply: Function = _Gradients.apply
        given = torch.zeros_like(out) if grad is None else grad
        grads = apply(ctx.options, tuple(learned), given, lse_grad, out, *saved)
        of_operands = dict(zip(learned, grads[3:], strict=True))
        return None, None, *grads[:3], *map(of_operands.get, range(len(wanted)))


class _Gradients(torch.autograd.Function):
    """The backward op, which refuses whatever would differentiate or batch it."""

    @staticmethod
    def forward(options: _Options, learned: Sequence[int], *tensors: Any) -> tuple[Tensor, ...]:
        # Where the sequence is split, the copies are gathered anew, so only a rank's own keys and values
        # are kept until now. Their gradients are summed at once, or all ranks would project all of them.
        op, beside = torch.ops.fshard.flex_attention_backward, torch.ops.fshard.copy_beside
        given, (query, key, value), operands = tensors[:4], tensors[4:7], tensors[7:]
        key, value = beside(key, key), beside(value, value)
        of_query, of_key, of_value, *rest = op(query, key, value, *options.around(operands), *given, learned)
        return of_query, beside(key, of_key), beside(value, of_value), *rest

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keeps nothing."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise refuse("flex_attention has no second derivative", _DENSE_REMEDY)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        raise refuse("The gradient of flex_attention can't be traced under vmap or jacrev", _DENSE_REMEDY)
