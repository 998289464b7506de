import contextlib
import io
import re
import sys
from pathlib import Path

import pytest

from fshard.runtime.calls import operands
from support import mesh

pytest.importorskip("peft")


def run_quick(*flags):
    """The example's own command line, on ranks where a step that repacks its parameters fails."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        import finetune_lora

        patch.setattr(operands, "packed_buffer", packed_state_only(operands.packed_buffer))
        patch.setattr(finetune_lora.fshard, "launch", lambda fn, nprocs, *args: fn(*args))
        patch.setattr(finetune_lora.fshard, "make_mesh", mesh)
        patch.setattr(sys, "argv", ["finetune_lora.py", "--quick", *flags])
        finetune_lora.main()
    return out.getvalue()


def packed_state_only(pack):
    def checked(tensors, *rest):
        assert not any(x.to_local().any() for x in tensors), "only the fresh optimizer state may be copied"
        return pack(tensors, *rest)

    return checked


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--qlora",)], ids=["lora", "qlora"])
def test_it_learns_and_both_steps_use_the_parameters_where_they_are(ranks, flags):
    before, after = re.search(r"held-out loss (\S+) -> (\S+)", ranks(2).run(run_quick, *flags)[0]).groups()
    assert float(after) < float(before)
