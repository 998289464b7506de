"""An export is what `save_pretrained` would have written."""

import gc

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file

import fshard
from fshard import FshardWarning
from support.pretrained import assert_equal, build, distributed, state


def export(name, folder, known_by):
    model = build(name)
    params = distributed(model if known_by == "distribute" else dict(model.named_parameters()))
    if known_by == "config":
        if dist.get_rank() == 0:
            model.config.save_pretrained(folder)
        del model
        gc.collect()
    fshard.save_safetensors(folder, params, **{"model": model} if known_by == "argument" else {})


@pytest.mark.parametrize(
    ("name", "known_by"),
    [
        ("MixtralForCausalLM", "distribute"),
        ("NomicBertModel", "config"),
        ("DeepseekV3ForCausalLM", "argument"),
        ("BertForMaskedLM", "distribute"),
    ],
)
def test_the_file_is_that_of_save_pretrained(ranks, tmp_path, name, known_by):
    build(name).save_pretrained(tmp_path / "theirs")
    ranks(3).run(export, name, tmp_path / "ours", known_by)
    assert_equal(*(load_file(tmp_path / whose / "model.safetensors") for whose in ("ours", "theirs")))


def check_buffers(folder):
    params = distributed(model := build("DeepseekV3ForCausalLM"))
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder)
    with pytest.warns(FshardWarning, match="lacks buffers.*e_score_correction_bias.*model="):
        fshard.save_safetensors(folder, params)
    fshard.save_safetensors(folder, params | dict(model.named_buffers()))


def test_buffers_that_are_left_out_are_named(ranks, tmp_path):
    ranks(2).run(check_buffers, tmp_path)
    assert_equal(
        state(hf.AutoModelForCausalLM.from_pretrained(tmp_path)), state(build("DeepseekV3ForCausalLM"))
    )


def check_own_names(folder):
    params = distributed(model := build("NomicBertModel"))
    whole = fshard.gather(params)
    fshard.save_safetensors(folder / "lone.safetensors", params)
    assert_equal(load_file(folder / "lone.safetensors"), whole)
    queries = [name for name in params if "q_proj" in name]
    fshard.save_safetensors(folder / "part", {name: params[name] for name in queries}, model=model)
    assert_equal(load_file(folder / "part/model.safetensors"), {name: whole[name] for name in queries})
    fshard.save_safetensors(folder / "all", params)
    tree = {name: torch.empty_like(x, device="meta") for name, x in whole.items()}
    assert_equal(fshard.gather(distributed(tree, folder / "all")), whole)


def test_a_lone_file_a_part_and_a_tree_keep_the_names_in_memory(ranks, tmp_path):
    ranks(2).run(check_own_names, tmp_path)


def test_an_export_that_the_folders_model_would_not_find_gets_a_warning(tmp_path):
    (model := build()).config.save_pretrained(tmp_path)
    with pytest.warns(FshardWarning, match=r"load nothing.*the export has params\.model"):
        fshard.save_safetensors(tmp_path, {"params": dict(model.named_parameters())})
