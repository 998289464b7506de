"""Writes a formula as C++, for the CPU or for CUDA.

Both get one function, `along_row`, which makes a pass over part of a row for each round of reductions, and a
last one that stores. The prelude's `KERNEL` deals the rows out to threads. Sizes, strides and numbers are
arguments, so one kernel serves every layer and every length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

import torch

from fshard.kernels.formulas import COMPUTED_AS, HALVES, Formula

NAME = "fshard_fused"
_STORED_AS = COMPUTED_AS | {torch.float16: "u16", torch.bfloat16: "u16", torch.bool: "u8"}

Access = Literal["broadcast", "dense", "strided"]
"""How an operand moves along a row: not at all, one element at a time, or by a stride that is an argument."""


@dataclass(frozen=True)
class Loop:
    """All that a kernel's code depends on, apart from its formula."""

    cuda: bool
    outer_dims: int
    accesses: tuple[Access, ...]  # for each operand
    vector: int = 1  # how many elements a CUDA thread takes at once


@cache
def _prelude() -> str:
    return files(__package__).joinpath("prelude.h").read_text("utf-8")


def source_of(formula: Formula, loop: Loop) -> str:
    """Returns the translation unit. Its `Args` has eight bytes a field, in the order that `Fused` packs."""
    count, dims = len(formula.operands), loop.outer_dims
    numbers = [term for term in formula.terms if term.kind == "number"]
    lines = [
        f"#define ON_CUDA {int(loop.cuda)}",
        f"#define ROWWISE {int(formula.rowwise)}",
        _prelude(),
        "struct Args {",
        f"  i64 bases[{count}], tasks, pieces, piece, width, threads, sizes[{dims + 1}];",
        f"  i64 strides[{count}][{dims + 1}];",
        *(f"  alignas(8) {term.ctype} number{term.slot};" for term in numbers),
        "};",
        "INLINE void along_row(const Args &a, unsigned row, i64 first, i64 stop, i64 step) {",
        *_RowFunction(formula, loop).lines(),
        "}",
        f"KERNEL({NAME})",
    ]
    return "\n".join(lines) + "\n"


class _RowFunction:
    """Writes the body of `along_row`."""

    def __init__(self, formula: Formula, loop: Loop) -> None:
        self._formula, self._loop, self._terms = formula, loop, formula.terms
        self._varies: list[bool] = []  # along the row
        self._rounds: list[int] = []  # of reductions that must be over first
        for term in self._terms:
            reduces = term.kind in ("sum", "max")
            moves = term.kind == "load" and loop.accesses[term.slot] != "broadcast"
            self._varies.append(moves or (not reduces and any(self._varies[k] for k in term.args)))
            self._rounds.append(max((self._rounds[k] for k in term.args), default=0) + reduces)

    def lines(self) -> list[str]:
        lines, stores = self._addresses(), self._formula.stores
        needed = self._ancestors(stores.values(), everywhere=True)
        for stage in range(max(self._rounds) + 1):
            current = [k for k in needed if self._rounds[k] == stage and not self._varies[k]]
            sums = [k for k in current if self._terms[k].kind in ("sum", "max")]
            lines += self._reduction(sums) if sums else []
            lines += [self._definition(k) for k in current if k not in sums]
        along = {slot: k for slot, k in stores.items() if not self._formula.is_row_value(slot)}
        if along:
            assignments = [f"{self._element(slot)} = {self._stored(slot, k)};" for slot, k in along.items()]
            lines += self._pass(along.values(), assignments, list(along))
        lines += [
            f"if (!first) *p{slot} = {self._stored(slot, k)};"
            for slot, k in stores.items()
            if slot not in along
        ]
        return lines

    def _addresses(self) -> list[str]:
        """Writes where each operand's row starts."""
        dims, lines = self._loop.outer_dims, []
        for dim in reversed(range(dims)):
            size = f"(unsigned)a.sizes[{dim}]"
            lines.append(f"const i64 i{dim} = row % {size}; row /= {size};" if dim else "const i64 i0 = row;")
        for slot, (value, _) in enumerate(self._formula.operands):
            kind = "i64 " if value in self._formula.iotas else f"{_STORED_AS[value.dtype]} *"
            offset = "".join(f" + i{dim} * a.strides[{slot}][{dim}]" for dim in range(dims))
            lines.append(f"{kind}const p{slot} = ({kind})a.bases[{slot}]{offset};")
        return lines

    def _ancestors(self, roots: Iterable[int], everywhere: bool = False) -> list[int]:
        """Returns the terms that `roots` need, in order: unless `everywhere`, only those that vary."""
        wanted, found = set(roots), []
        for k in reversed(range(len(self._terms))):
            if k in wanted and (everywhere or self._varies[k]):
                found.append(k)
                wanted.update(self._terms[k].args)
        return found[::-1]

    def _packed(self, slot: int) -> bool:
        in_memory = self._formula.operands[slot].value not in self._formula.iotas
        return self._loop.vector > 1 and self._loop.accesses[slot] == "dense" and in_memory

    def _element(self, slot: int) -> str:
        if self._packed(slot):
            return f"pack{slot}.at[k]"
        column = "(j + k)" if self._loop.vector > 1 else "j"
        steps = {
            "broadcast": "0",
            "dense": column,
            "strided": f"{column} * a.strides[{slot}][{self._loop.outer_dims}]",
        }
        index = steps[self._loop.accesses[slot]]
        return (
            f"p{slot} + {index}"
            if self._formula.operands[slot].value in self._formula.iotas
            else f"p{slot}[{index}]"
        )

    def _definition(self, k: int) -> str:
        term = self._terms[k]
        if term.kind == "load":
            half, text = HALVES.get(self._formula.operands[term.slot].value.dtype), self._element(term.slot)
            text = f"from_{half}({text})" if half else text
        elif term.kind == "number":
            text = f"a.number{term.slot}"
        else:
            text = term.text.format(*(f"t{arg}" for arg in term.args))
        return f"const {term.ctype} t{k} = {text};"

    def _stored(self, slot: int, k: int) -> str:
        half = HALVES.get(self._formula.operands[slot].value.dtype)
        return f"to_{half}(t{k})" if half else f"t{k}"

    def _reduction(self, sums: Sequence[int]) -> list[str]:
        """Writes a pass of reductions. The CPU has few lanes for a long sum, so it adds in doubles."""
        before, inside, after, clauses = [], [], [], ""
        for k in sums:
            term, cuda = self._terms[k], self._loop.cuda
            x, largest = f"t{term.args[0]}", term.kind == "max"
            ctype = term.ctype if cuda or largest else "double"
            before.append(f"{ctype} r{k} = {f'-infinity<{ctype}>()' if largest else 0};")
            inside.append(f"r{k} = {x} > r{k} ? {x} : r{k};" if largest else f"r{k} += {x};")
            total = f"across_threads<{str(largest).lower()}>(r{k})" if cuda else f"r{k}"
            after.append(f"const {term.ctype} t{k} = {total};")
            clauses += f" reduction({'max' if largest else '+'}:r{k})"
        return [*before, *self._pass([self._terms[k].args[0] for k in sums], inside, [], clauses), *after]

    def _pass(
        self, roots: Iterable[int], statements: list[str], written: list[int], clauses: str = ""
    ) -> list[str]:
        """Writes one loop along the row. It loads before it stores, so an output may be an input's memory."""
        terms, vector = self._ancestors(roots), self._loop.vector
        body = [*map(self._definition, terms), *statements]
        if not self._loop.cuda:
            return [f"#pragma omp simd{clauses}", "for (i64 j = first; j < stop; ++j) {", *body, "}"]
        if vector > 1:
            read = [self._terms[k].slot for k in terms if self._terms[k].kind == "load"]
            packs = {
                slot: f"Pack<{_STORED_AS[self._formula.operands[slot].value.dtype]}, {vector}>"
                for slot in (*read, *written)
                if self._packed(slot)
            }
            body = [
                *(f"const {packs[s]} pack{s} = *({packs[s]} *)(p{s} + j);" for s in read if s in packs),
                *(f"{packs[s]} pack{s};" for s in written if s in packs),
                "#pragma unroll",
                f"for (int k = 0; k < {vector}; ++k) {{",
                *body,
                "}",
                *(f"*({packs[s]} *)(p{s} + j) = pack{s};" for s in written if s in packs),
            ]
        if not self._formula.rowwise:
            return ["const i64 j = first;", *body]
        return ["for (i64 j = first; j < stop; j += step) {", *body, "}"]
