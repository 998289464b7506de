"""Value types that say where a tensor lives. Nothing here touches a process group."""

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
