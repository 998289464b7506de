"""`python -m fshard.rules` lists the ops that have a rule; with op names, it says what each has."""

import argparse
import textwrap
from collections.abc import Iterable, Sequence

from fshard.capture import is_replaced
from fshard.compat.ops import Target, aten_ops, find_op, torch_decomposition
from fshard.rules.decompositions import DECOMPOSITIONS
from fshard.rules.library import FAMILIES, RULES
from fshard.rules.registry import own_decomposition, rule_for


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fshard.rules", description="Which ops have a rule.")
    parser.add_argument("ops", nargs="*", help="ATen ops to look up, such as mm or aten.sum.dim_IntList")
    names = parser.parse_args(argv).ops
    for name in names:
        op = find_op(name.removeprefix("aten."))
        if op is None:
            parser.error(f"there is no ATen op {name!r}: name an overload, such as add.Tensor")
        print(f"{op}: {_support(op)}")
    if not names:
        for family, rules in FAMILIES.items():
            _show(family, rules)
        _show("tagged pointwise", (op for op in aten_ops() if op not in RULES and rule_for(op)))
        _show("rewritten where their rule can't take a split", DECOMPOSITIONS)
        _show("traced as other ops", filter(is_replaced, aten_ops()))
        print("Other ops are decomposed if torch can do so. The rest run replicated: see plan.fallbacks.")


def _support(op: Target) -> str:
    if is_replaced(op):
        return "traced as other ops"
    own = [name for name, find in (("rule", rule_for), ("rewrite", own_decomposition)) if find(op)]
    return ", ".join(own) or ("decomposition" if torch_decomposition(op) else "none, so it runs replicated")


def _show(title: str, ops: Iterable[Target]) -> None:
    names = sorted(str(op).removeprefix("aten.").removesuffix(".default") for op in ops)
    print(f"{title} ({len(names)})", textwrap.indent(textwrap.fill(" ".join(names), 98), "  "), "", sep="\n")


if __name__ == "__main__":
    main()
