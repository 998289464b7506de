"""The intermediate representation: graphs of ops, the layouts of their values, and the tools on both.

Nothing here runs a step or touches a process group. `graph` and `effects` define ops, and `layout` says where
a value lives, with `mesh`, `cut` and `segment`. `builder`, `patterns` and `editor` make and rewrite graphs.
`listing` is the view that all the stages' forms share, which `inspection` prints and verifies, and in which
`regions` finds what repeats. `sizes` has the symbolic numbers that stand for a batch's sizes, and `resizing`
fills them in. It may import `errors`, `compat` and `trees`.
"""

from fshard.ir.cut import Cut, Spans
from fshard.ir.layout import Layout, Slot, spell
from fshard.ir.mesh import VARYING, WHOLE, Coords, MeshShape, Pending, Shape, Split, State, States
from fshard.ir.place import Place, from_placements, to_placements
from fshard.ir.segment import Member, Run, Segment

__all__ = [
    "VARYING",
    "WHOLE",
    "Coords",
    "Cut",
    "Layout",
    "Member",
    "MeshShape",
    "Pending",
    "Place",
    "Run",
    "Segment",
    "Shape",
    "Slot",
    "Spans",
    "Split",
    "State",
    "States",
    "from_placements",
    "spell",
    "to_placements",
]
