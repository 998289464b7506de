import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import fshard
from fshard.trees import tree_map
from support import mesh
from support.checkpoints import assert_same, check_state, error_of, save_state, state


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1))


def with_fsdp2(seed):
    model = network(seed)
    for module in (*model, model):
        fully_shard(module, mesh=mesh(dp=-1))
    return model


def distributed(model):
    return fshard.distribute(model, mesh(dp=-1), lambda node: None)


def fsdp2_reads_ours(path):
    fshard.save(path, {"model": distributed(network(1)), "step": 4, "losses": [2.0, 1.0]})
    theirs = {"model": with_fsdp2(2).state_dict(), "step": 0, "losses": []}
    dcp.load(theirs, checkpoint_id=path)
    assert_same(theirs, {"model": network(1).state_dict(), "step": 4, "losses": [2.0, 1.0]})


def test_plain_dcp_load_reads_ours(ranks, tmp_path):
    ranks(2).run(fsdp2_reads_ours, tmp_path)


def test_dcp_converts_every_kind_of_leaf(ranks, tmp_path):
    ranks(4).run(save_state, tmp_path / "run", 1, "tp")
    dcp_to_torch_save(tmp_path / "run", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    for part in ("params", "plain", "values"):
        assert_same(whole[part], state(1)[part])


def fsdp2_saves(path):
    model = with_fsdp2(1)
    optimizer = torch.optim.AdamW(model.parameters())
    for p in model.parameters():
        p.grad = p.detach() * 2
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    tree = {"model": dict(weights), "optimizer": moments}
    dcp.save(tree, checkpoint_id=path)
    return fshard.gather(tree)


def we_read(path, expected):
    like = tree_map(lambda x: torch.zeros_like(x) if isinstance(x, torch.Tensor) else 0, expected)
    assert_same(fshard.load(path, like | {"model": distributed(network(2))}), expected)


def test_we_read_and_verify_and_replace_fsdp2s(ranks, tmp_path):
    expected = ranks(2).run(fsdp2_saves, tmp_path)[0]
    ranks(3).run(we_read, tmp_path, expected)
    file, row = tmp_path / "__0_0.distcp", bytes(expected["model"]["0.weight"][0].view(torch.uint8).tolist())
    file.write_bytes(file.read_bytes().replace(row, row[::-1]))
    assert f"model.0.weight from {file}" in error_of(fshard.load, tmp_path, expected)
    save_state(tmp_path, 1)
    check_state(tmp_path, 1)
    assert not file.exists()


def export(path, params):
    fshard.save_safetensors(path, distributed(params))


def export_state(path):
    tree = state(1, "tp")
    fshard.save_safetensors(path, tree["params"] | tree["plain"])


def test_safetensors_reads_every_dtype_and_shape(ranks, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    params = state(1)["params"] | state(1)["plain"]
    ranks(4).run(export_state, tmp_path / "plain.safetensors")
    found = safetensors.load_file(tmp_path / "plain.safetensors")
    assert_same({name: found[name] for name in params}, params)
    assert "can't hold step" in error_of(fshard.save_safetensors, tmp_path, {"step": 1})


@pytest.mark.slow
def test_hugging_face_loads_tied_weights_and_adapters(ranks, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.tensor([[1, 5, 3]])
    ranks(2).run(export, tmp_path / "base", dict(model.named_parameters()))
    config.save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    assert base.lm_head.weight is base.model.embed_tokens.weight
    torch.testing.assert_close(base(tokens).logits, model(tokens).logits)

    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["norm"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, lora)
    adapters = {name: nn.init.normal_(p) for name, p in tuned.named_parameters() if p.requires_grad}
    ranks(2).run(export, tmp_path / "adapter", adapters)
    lora.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(loaded(tokens).logits, tuned(tokens).logits)
