"""`auto`: integer programs propose policies, and the real pipeline and cost model judge the best of them."""

from fshard.planner.search.auto import Auto, Chosen, auto, choose

__all__ = ["Auto", "Chosen", "auto", "choose"]
