import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("peft")


@pytest.mark.slow
def test_the_example_learns_as_one_device_does():
    example = Path(__file__).parents[2] / "examples" / "dpo.py"
    command = [sys.executable, example, "--quick", "--check", "--ranks", "2"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    margins = [float(margin) for margin in re.findall(r"margin (\S+)", out)]
    gaps = re.search(r"difference: (\S+) in a loss, (\S+) in a weight", out).groups()
    assert margins[0] == 0 and abs(margins[2]) > 1e-3, out  # the reference is not the adapter's own score
    assert max(map(float, gaps)) < 1e-4, out
