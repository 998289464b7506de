import pytest
import torch

import fshard
from support import mesh

hf = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TINY | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "Llama": DECODER | {"tie_word_embeddings": True, "pad_token_id": 3},
    "Mixtral": DECODER | {"num_local_experts": 11},
    "Bert": TINY | {"intermediate_size": 24},
    "GPT2": TINY | {"hidden_size": 64, "bos_token_id": 0, "eos_token_id": 0},
    "T5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
}


def build(family, head, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(hf, family + head)(getattr(hf, f"{family}Config")(**CONFIGS[family]))


def tensors(model):
    return {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}


def distributed(model, path):
    params = fshard.distribute(model, mesh(dp=2), fshard.size_policy(1000), weights=path)
    return tensors(model) | {name: x.detach() for name, x in fshard.gather(params).items()}


def load(family, head, path=None):
    return distributed(build(family, head, "meta"), path)


@pytest.mark.parametrize(
    ("family", "saved", "loaded"),
    [
        ("Llama", "ForCausalLM", "ForCausalLM"),
        ("Llama", "Model", "ForCausalLM"),
        ("Mixtral", "ForCausalLM", "ForCausalLM"),
        ("Mixtral", "ForCausalLM", "Model"),
        ("T5", "ForConditionalGeneration", "ForConditionalGeneration"),
        ("Bert", "ForPreTraining", "ForSequenceClassification"),
    ],
)
def test_a_folder_loads_as_from_pretrained_loads_it(ranks, tmp_path, family, saved, loaded):
    build(family, saved).save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    expected = tensors(getattr(hf, family + loaded).from_pretrained(tmp_path))
    got = ranks(2).run(load, family, loaded, tmp_path)[1]
    if "classifier.weight" in got:
        assert 0.01 < got["classifier.weight"].std() < 0.03
        expected["classifier.weight"] = got["classifier.weight"]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_legacy_names_are_renamed(ranks, tmp_path):
    model = build("Bert", "Model")
    model.embeddings.LayerNorm.weight.detach().normal_()
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for k, x in model.state_dict().items()
    }
    files.save_file(old, tmp_path / "model.safetensors")
    torch.testing.assert_close(ranks(2).run(load, "Bert", "Model", tmp_path)[0], tensors(model))


def check_lost_head(path):
    with pytest.raises(fshard.CheckpointError, match=r"Missing: lm_head\.weight\n"):
        load("Mixtral", "ForCausalLM", path)


def test_the_head_of_the_same_architecture_may_not_be_missing(ranks, tmp_path):
    model = build("Mixtral", "ForCausalLM")
    model.save_pretrained(
        tmp_path, state_dict={k: x for k, x in model.state_dict().items() if "lm_head" not in k}
    )
    ranks(2).run(check_lost_head, tmp_path)


@pytest.mark.parametrize(
    ("family", "head"), [("GPT2", "LMHeadModel"), ("Llama", "ForCausalLM"), ("T5", "Model")]
)
def test_the_default_initialisation_is_the_models_own(ranks, family, head):
    got, expected = ranks(2).run(load, family, head)[0], tensors(build(family, head))
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert torch.equal(got[name] == 0, x == 0), name
        torch.testing.assert_close(got[name].std(), x.std(), rtol=0.3, atol=0, msg=name)


def load_with_lora(path):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["norm"])
    return distributed(peft.get_peft_model(build("Llama", "ForCausalLM", "meta"), config), path)


def test_lora_gets_the_base_weights_and_its_own_initialisation(ranks, tmp_path):
    pytest.importorskip("peft")
    model = build("Llama", "ForCausalLM")
    model.model.norm.weight.detach().normal_()
    model.save_pretrained(tmp_path)
    got = ranks(2).run(load_with_lora, tmp_path)[0]
    got = {name.removeprefix("base_model.model.model."): x for name, x in got.items()}
    q = "layers.1.self_attn.q_proj"
    assert torch.equal(got[f"{q}.base_layer.weight"], model.model.get_submodule(q).weight)
    assert torch.equal(got["norm.modules_to_save.default.weight"], model.model.norm.weight)
    assert 0.2 < got[f"{q}.lora_A.default.weight"].abs().max() <= 0.25
    assert not got[f"{q}.lora_B.default.weight"].any()
