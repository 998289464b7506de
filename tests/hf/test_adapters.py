"""Adapters go in and out as PEFT has them."""

import os

import peft
import pytest
import torch
import torch.distributed as dist
from torch.func import functional_call

import fshard
from fshard import CheckpointError, FshardWarning
from support.pretrained import assert_equal, build, distributed, loaded, state

TOKENS = torch.tensor([[1, 3, 5, 7]])
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
METHODS = {
    "lora": ("LoraConfig", {"r": 2, "modules_to_save": ["norm"]}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True, "bias": "all"}),
    "tokens": ("LoraConfig", {"r": 2, "trainable_token_indices": [3, 5], "bias": "lora_only"}),
    "vera": ("VeraConfig", {"r": 2}),
    "prompt": ("PromptTuningConfig", PROMPT),
    "encoder": ("PromptEncoderConfig", PROMPT | {"encoder_hidden_size": 4}),
}


def tuned(method, device="cpu", **changes):
    cls, options = METHODS[method]
    with torch.device(device):
        return peft.get_peft_model(build(device=device), getattr(peft, cls)(**options | changes)).eval()


def trained_values(model):
    torch.manual_seed(1)
    return {name: torch.randn(p.shape) for name, p in model.named_parameters() if p.requires_grad}


def logits(model, params=None):
    return functional_call(model, params or {}, kwargs={"input_ids": TOKENS}).logits.detach()


def save_with_peft(method, folder, **options):
    model = tuned(method)
    model.load_state_dict(trained_values(model), strict=False)
    build().save_pretrained(folder / "base")
    model.save_pretrained(folder / "adapter", **options)
    return logits(peft.PeftModel.from_pretrained(build(), folder / "adapter"))


def logits_with(method, device, weights):
    model = tuned(method, device)
    return logits(model, fshard.gather(distributed(model, weights)))


@pytest.mark.parametrize("method", ["lora", "dora", "tokens", "vera", "prompt"])
def test_a_saved_adapter_loads_alone_or_after_its_base(ranks, tmp_path, method):
    expected = save_with_peft(method, tmp_path, safe_serialization=method != "dora")
    both = [tmp_path / "base", tmp_path / "adapter"]
    torch.testing.assert_close(ranks(3).run(logits_with, method, "meta", both)[2], expected)
    torch.testing.assert_close(ranks(3).run(logits_with, method, "cpu", both[1])[2], expected)


def check_refusals(base, adapter, encoder):
    model = tuned("lora")
    before = {name: x.clone() for name, x in state(model).items()}
    loaded(model, adapter)
    assert_equal(state(model), before)
    for model, weights, message in [
        (tuned("lora", "meta"), adapter, r"only an adapter.*weights=\[base_folder"),
        (build(), adapter, "get_peft_model"),
        (tuned("lora", lora_alpha=5), adapter, "lora_alpha=8, not 5"),
        (tuned("lora", r=3), adapter, "size mismatch.*lora_A"),
        (
            tuned("lora", target_modules=["q_proj", "k_proj"]),
            adapter,
            "Missing: .*k_proj.*\n  Extra: .*v_proj",
        ),
        (tuned("lora", init_lora_weights="pissa"), base, "'pissa' changes the base"),
        (tuned("encoder"), encoder, "finished prompt"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            distributed(model, weights)


def test_an_adapter_that_would_compute_something_else_is_refused(ranks, tmp_path):
    save_with_peft("lora", tmp_path)
    tuned("encoder").save_pretrained(tmp_path / "encoder")
    ranks(2).run(check_refusals, *(tmp_path / name for name in ("base", "adapter", "encoder")))


def check_new_adapter(folder):
    config = peft.LoraConfig(r=2, trainable_token_indices=[3, 5], modules_to_save=["norm"])
    model = peft.get_peft_model(build(device="meta"), config)
    torch.testing.assert_close(logits(model, loaded(model, folder / "plain")), logits(build()))
    config = peft.LoraConfig(r=2, modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        model = peft.get_peft_model(build(device="meta", tie_word_embeddings=True), config)
    got = logits(model, fshard.gather(distributed(model, folder / "tied")))
    torch.testing.assert_close(got, logits(build(tie_word_embeddings=True)))


def test_a_new_adapter_that_copies_the_base_starts_from_the_loaded_weights(ranks, tmp_path):
    build().save_pretrained(tmp_path / "plain")
    build(tie_word_embeddings=True).save_pretrained(tmp_path / "tied")
    ranks(2).run(check_new_adapter, tmp_path)


def export(method, folder, whole=False):
    model = tuned(method)
    values = trained_values(model)
    params = distributed(model)
    if dist.get_rank() == 0:
        model.peft_config["default"].save_pretrained(folder)
    fshard.save_safetensors(folder, (params if whole else {}) | distributed(values))
    return logits(model, values)


@pytest.mark.parametrize("method", METHODS)
def test_peft_loads_an_exported_adapter(ranks, tmp_path, method):
    expected = ranks(3).run(export, method, tmp_path)[0]
    assert "model.safetensors" not in os.listdir(tmp_path)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(build(), tmp_path)), expected)


def export_by_name(folder, values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fshard.hf.lookup._DISTRIBUTED", {})
        fshard.save_safetensors(folder, distributed(values))


@pytest.mark.parametrize("method", ["tokens", "prompt"])
def test_the_common_adapters_are_exported_without_their_model(ranks, tmp_path, method):
    values = trained_values(model := tuned(method))
    ranks(2).run(export_by_name, tmp_path, values)
    model.peft_config["default"].save_pretrained(tmp_path)
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(build(), tmp_path)), logits(model, values)
    )


def test_all_of_a_tuned_model_is_exported_as_a_base_and_an_adapter(ranks, tmp_path):
    build().config.save_pretrained(tmp_path)
    expected = ranks(2).run(export, "lora", tmp_path, whole=True)[0]
    torch.testing.assert_close(logits(type(build()).from_pretrained(tmp_path)), expected)
    torch.testing.assert_close(ranks(2).run(logits_with, "lora", "meta", tmp_path)[1], expected)


def test_without_a_config_the_models_file_holds_all_of_a_tuned_model(ranks, tmp_path):
    expected = ranks(2).run(export, "lora", tmp_path, whole=True)[0]
    for path in (tmp_path, tmp_path / "model.safetensors"):
        torch.testing.assert_close(ranks(2).run(logits_with, "lora", "meta", path)[1], expected)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(build(), tmp_path)), expected)


def check_half_an_adapter(folder):
    params = distributed(model := tuned("dora"))
    with pytest.warns(FshardWarning, match="lacks .*lora_A"):
        fshard.save_safetensors(folder, {k: x for k, x in params.items() if "lora_B" in k}, model=model)


def test_an_export_of_part_of_an_adapter_says_what_it_lacks(ranks, tmp_path):
    ranks(2).run(check_half_an_adapter, tmp_path)


def export_with_added_tokens(folder):
    base = build(device="meta", name_or_path=str(folder / "base"))
    with torch.device("meta"):
        base.resize_token_embeddings(25, mean_resizing=False)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, trainable_token_indices=[22, 23, 24]))
    params = distributed(model, folder / "base", strict=False)
    trained = {name: x for name, x in params.items() if x.requires_grad}
    if dist.get_rank() == 0:
        model.peft_config["default"].save_pretrained(folder)
    with pytest.warns(FshardWarning, match="lm_head.weight, whose added tokens"):
        fshard.save_safetensors(folder, trained, model=model)
    fshard.save_safetensors(folder, trained | {k: x for k, x in params.items() if len(x) == 25}, model=model)
    return logits(model, fshard.gather(params))


def test_the_frozen_rows_of_added_tokens_are_exported_or_named(ranks, tmp_path):
    (base := build()).save_pretrained(tmp_path / "base")
    expected = ranks(2).run(export_with_added_tokens, tmp_path)[0]
    base.resize_token_embeddings(25, mean_resizing=False)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)
