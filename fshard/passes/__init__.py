"""Takes a traced graph down to one rank's program. A pass returns a new form and leaves its input alone.

In: a call's trace, a mesh and a policy. Out: a schedule for all ranks, and from that a program for each.
`pipeline` has the order: `annotate` and `rewrite`, `folding`, `propagate`, then `schedule`, or `stages`
if the policy makes a pipeline. `lower` follows.
No pass touches a process group. It may import `policy`, `rules`, `kernels` and the folders before them.
"""
