import re

import pytest

from support import scripts

pytest.importorskip("peft")


@pytest.mark.slow
def test_the_example_learns_as_one_device_does():
    out = scripts.python("examples/dpo.py", "--quick", "--check", "--ranks", "2")
    margins = [float(margin) for margin in re.findall(r"margin (\S+)", out)]
    gaps = re.search(r"difference: (\S+) in a loss, (\S+) in a weight", out).groups()
    assert margins[0] == 0 and abs(margins[2]) > 1e-3, out  # the reference is not the adapter's own score
    assert max(map(float, gaps)) < 1e-4, out
