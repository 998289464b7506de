"""The tracer's messages for Hugging Face code."""

import pytest
import torch

from tests.capture.interpreter import run, traced


def test_a_check_keeps_the_message_that_transformers_leaves_out():
    utils = pytest.importorskip("transformers.utils")
    result = traced(lambda x: utils.torch_compilable_check(x > 0, "too few image tokens"), torch.ones(2))
    with pytest.raises(RuntimeError, match="too few image tokens"):
        run(result, torch.zeros(2))
