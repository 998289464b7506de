import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import scripts
from support.llama import Config, Llama

ROOT = Path(__file__).parents[2]


def python(*args):
    done = subprocess.run(
        [sys.executable, *args],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("options", [{}, {"kv_heads": 1, "rotary": True}])
def test_llama_is_causal(options):
    model = Llama(Config(width=16, layers=2, vocab=8, head_dim=4, **options))
    first, second = model(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2], second[2])


@pytest.mark.slow
def test_train_llama_shows_its_plan_and_a_falling_loss():
    out = python("examples/train_llama.py", "--quick")
    start, end = map(float, re.search(r"loss (\S+) -> (\S+)", out).groups())
    assert "blocks.0" in out
    assert end < start - 1


@pytest.mark.slow
def test_finetune_t5_matches_one_device():
    pytest.importorskip("transformers")
    assert "the losses match one device" in scripts.python("examples/finetune_t5.py", "--quick", "--check")


@pytest.mark.slow
def test_train_moe_dispatches_its_tokens_and_its_loss_falls():
    pytest.importorskip("transformers")
    out = scripts.python("examples/train_moe.py", "--quick")
    start, end = map(float, re.findall(r"step \d+: loss (\S+)", out))
    assert "rows to their experts" in out and end < start - 1


@pytest.mark.slow
def test_train_pipeline_shows_its_plan_and_a_falling_loss():
    pytest.importorskip("transformers")
    out = scripts.python("examples/train_pipeline.py", "--quick", "--layers=2")
    start, end = map(float, re.findall(r"step \d+: loss (\S+)", out))
    assert "bubble" in out and end < start - 1


@pytest.mark.slow
def test_the_port_matches_fsdp2():
    pytest.importorskip("transformers")
    assert "the losses agree" in scripts.python("examples/port_fsdp2.py", "--quick")


@pytest.mark.slow
def test_the_benchmark_runs_beside_fsdp2():
    systems = "fsdp2", "fshard", "fshard-no-shard", "fshard-tp"
    out = scripts.python(
        "-m", "benchmarks", "--workloads", "small", "--steps=1", "--warmup=2", "--systems", *systems
    )
    assert all(re.search(rf"\| {name} +\| +[\d.]+ ms", out) for name in systems)
