"""`auto`: integer programs propose policies, and the real pipeline and cost model judge the best of them.

In: a traced call and a memory budget. Out: a policy. `placements` splits parameters, over the folded step's
`classes` of ops, and `storage` forms the units. Both use the estimates of `survey`. `stages` has them work
within the stages of a pipeline. It may import the rest of `planner`, and the folders before that.
"""

from fshard.planner.search.auto import Auto, Chosen, auto, choose

__all__ = ["Auto", "Chosen", "auto", "choose"]
