"""The arguments that each sampler accepts, as eager torch checks them."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from fshard.trace.recorder import Recorder

Named = dict[str, Any]


def check_parameters(recorder: "Recorder", name: str, named: Named) -> None:
    """Numbers are checked now, and tensors when the step runs."""
    if name not in _DOMAINS:
        return
    wanted, test = _DOMAINS[name]
    holds, message = test(named), f"{name} expects {wanted}"
    if isinstance(holds, Tensor):
        recorder.checks.require(holds, message)
    elif not holds:
        raise RuntimeError(message)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


_DOMAINS: dict[str, tuple[str, Callable[[Named], Any]]] = {
    "bernoulli": ("0 <= p <= 1", lambda n: _is_probability(n["p" if "p" in n else "self"])),
    "multinomial": (
        "probabilities that are not negative, inf or nan",
        lambda n: (n["self"] >= 0) & (n["self"] < math.inf),
    ),
    "normal": ("std >= 0", lambda n: n["std"] >= 0),
    "log_normal": ("std > 0", lambda n: n["std"] > 0),
    "exponential": ("lambd > 0", lambda n: n["lambd"] > 0),
    "geometric": ("0 < p < 1", lambda n: 0 < n["p"] < 1),
    "cauchy": ("sigma > 0", lambda n: n["sigma"] > 0),
    "uniform": ("from <= to", lambda n: n["from"] <= n["to"]),
    "random": ("from < to", lambda n: n.get("to") is None or n.get("from", 0) < n["to"]),
    "randint": ("low < high", lambda n: n.get("low", 0) < n["high"]),
}
