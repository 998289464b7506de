"""Which subtrees may be units, and decisions by path as a short policy."""

from collections import Counter
from collections.abc import Collection, Mapping

from fshard.layout import Place
from fshard.plan.words import grouped, pattern
from fshard.policy import Policy, Wrap, path_policy
from fshard.policy.paths import matches, prefixes, split

_SMALLEST_UNIT = 1 / 16  # of the model, or else half a block


def unit_paths(sizes: Mapping[str, float]) -> list[str]:
    """Each numbered block, and each other module that holds a good part of the parameters itself."""
    blocks: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for path, size in sizes.items():
        modules = split(path)[:-1]
        depth = next((k + 1 for k in range(len(modules)) if "*" in pattern(modules[k])), 0)
        (blocks if depth else others)[".".join(modules[:depth] if depth else modules)] += round(size)
    least = min(
        _SMALLEST_UNIT * sum(sizes.values()), blocks.total() / len(blocks) / 2 if blocks else float("inf")
    )
    return [*blocks, *(path for path, size in others.items() if path and size >= least)]


def short_policy(decisions: Mapping[str, Wrap | Place], leaves: Collection[str]) -> Policy:
    """Like paths become one pattern, after any exceptions, if it matches no other node over `leaves`."""
    nodes = {".".join(parts) for leaf in leaves for parts in prefixes(split(leaf))}
    folded: dict[str, Wrap | Place] = {}
    for paths in grouped(decisions, pattern):
        wildcard = pattern(paths[0])
        common, count = Counter(decisions[path] for path in paths).most_common(1)[0]
        if count > 1 and {node for node in nodes if matches(wildcard, node)} == set(paths):
            folded |= {path: decisions[path] for path in paths if decisions[path] != common}
            folded[wildcard] = common
        else:
            folded |= {path: decisions[path] for path in paths}
    return path_policy(folded)
