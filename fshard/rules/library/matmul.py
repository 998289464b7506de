"""Rules for matrix products, and for linear algebra over batch dimensions."""

from torch.distributed.tensor import Shard

from fshard.rules.base import OpInfo, Rule, Strategy, named, results
from fshard.rules.build import (
    REPLICATED,
    SUM,
    Family,
    Strategies,
    aligned,
    contraction,
    einsum_rule,
    unstrided,
    wrap,
)


def _with_bias(formula: str) -> Rule:
    """Returns the rule of a product plus the op's first tensor, which is pending where the product is."""
    *terms, result = formula.replace("->", ",").split(",")

    def rule(info: OpInfo) -> Strategies:
        (bias, *operands), (output,) = info.inputs, results(info)
        for product in contraction(terms, operands, result, output):
            (entry,) = product.outputs
            added = aligned(bias, output.shape, entry.dim) if isinstance(entry, Shard) else SUM
            yield Strategy((added, *product.inputs), product.outputs)

    return rule


def _matrices(info: OpInfo) -> Strategies:
    """Splits a batch of matrices. An output that wasn't asked for is empty, with no batch."""
    batch = info.inputs[0].shape[:-2]
    args = named(info)
    trailing = {args.get("LU_pivots"): 1, args.get("pivots"): 1, args.get("tau"): 1}
    tolerances = [args.get("atol"), args.get("rtol")]
    if all(spec.shape[: -trailing.get(spec, 2)] == batch for spec in info.inputs if spec not in tolerances):
        for dim in range(len(batch)):
            outputs = (Shard(dim) if s.shape[: len(batch)] == batch else REPLICATED for s in results(info))
            inputs = (aligned(s, batch, dim) if s in tolerances else Shard(dim) for s in info.inputs)
            yield Strategy(tuple(inputs), tuple(outputs))


def _cross(info: OpInfo) -> Strategies:
    shape = results(info)[0].shape
    for dim in range(len(shape)):
        if dim not in wrap(named(info)["dim"], len(shape)):
            yield Strategy(tuple(aligned(spec, shape, dim) for spec in info.inputs), (Shard(dim),))


MATMULS = Family(
    rules={
        "mm": einsum_rule("mk,kn->mn"),
        "bmm": einsum_rule("bmk,bkn->bmn"),
        "mv": einsum_rule("mk,k->m"),
        "dot vdot": einsum_rule("k,k->"),
        "addmm": _with_bias("mk,kn->mn"),
        "baddbmm": _with_bias("bmk,bkn->bmn"),
        "addbmm": _with_bias("bmk,bkn->mn"),
        "linalg_cross": _cross,
        "_linalg_check_errors": lambda info: (),  # every rank sees every status, so all of them raise
        "lu_unpack linalg_lu_solve linalg_pinv.atol_rtol_tensor linalg_householder_product": _matrices,
        "_cdist_backward": _matrices,
        "linalg_cholesky_ex linalg_inv_ex linalg_qr linalg_lu linalg_lu_factor_ex linalg_eig": _matrices,
        "_linalg_det _linalg_slogdet _linalg_svd _linalg_eigh _linalg_solve_ex linalg_matrix_exp": _matrices,
        "linalg_solve_triangular triangular_solve cholesky_solve cholesky_inverse _cdist_forward": _matrices,
    },
    lowerings={"_linalg_check_errors _cdist_backward": unstrided},
)
