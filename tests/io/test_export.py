import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fshard
from fshard.io import export

load_file = pytest.importorskip("safetensors.torch").load_file


def test_a_save_in_the_middle_of_another_does_not_mix_with_it(tmp_path, monkeypatch):
    first = {name: torch.ones(5000) for name in "abc"}
    second = {name: torch.zeros(9000) for name in "abc"}
    whole_of, seen = export.whole_of, []

    def interrupted(x):
        if x is first["c"]:
            with ThreadPoolExecutor() as other:
                other.submit(fshard.save_safetensors, tmp_path, second).result()
            seen.append({name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()})
        return whole_of(x)

    monkeypatch.setattr(export, "whole_of", interrupted)
    fshard.save_safetensors(tmp_path, first)
    torch.testing.assert_close([*seen, load_file(tmp_path / "model.safetensors")], [second, first])
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_the_draft_of_a_killed_save_is_deleted_by_the_next(tmp_path):
    (tmp_path / ".model.safetensors.0123456789abcdef.tmp").write_text("half")
    fshard.save_safetensors(tmp_path, {"w": torch.ones(2)})
    assert os.listdir(tmp_path) == ["model.safetensors"]
