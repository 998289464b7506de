"""What `from_pretrained` loads, `distribute` loads alike, or refuses by name."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import save_file

import fshard
from fshard import CheckpointError, Place, Shard
from fshard.io import safetensors as reading
from support import mesh
from support.pretrained import assert_equal, build, distributed, loaded, state

LLAMA = "LlamaForCausalLM"


def load(name, weights, options=None, **changes):
    return loaded(build(name, "meta", **changes), weights, **options or {})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("T5ForConditionalGeneration", torch.float16),
        ("T5ForConditionalGeneration", torch.bfloat16),
        ("DeepseekV3ForCausalLM", torch.bfloat16),
    ],
)
def test_what_a_model_keeps_in_float32_is_not_narrowed(ranks, tmp_path, name, dtype):
    build(name).save_pretrained(tmp_path)
    expected = state(getattr(hf, name).from_pretrained(tmp_path, dtype=dtype))
    assert_equal(ranks(3).run(load, name, tmp_path, dtype=dtype)[2], expected)


def bytes_read(name, path):
    counts, read_at = [], reading._read_at
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_read_at", lambda *args: counts.append(read_at(*args)) or counts[-1])
        params = distributed(build(name, "meta"), path)
    assert sum(counts) == sum(x.nbytes for x in fshard.to_local(params).values())
    return fshard.gather(params)


@pytest.mark.parametrize("name", ["NomicBertModel", "MixtralForCausalLM"])
def test_a_rank_reads_only_its_piece_of_what_is_cut_or_joined(ranks, tmp_path, name):
    build(name).save_pretrained(tmp_path)
    assert_equal(ranks(3).run(bytes_read, name, tmp_path)[1], dict(build(name).named_parameters()))


@pytest.mark.parametrize("legacy", [False, True])
def test_torch_save_files_load_sharded_or_not(ranks, tmp_path, legacy):
    model = build(tie_word_embeddings=True)
    tensors = {name: x.t().contiguous().t() for name, x in model.state_dict().items()}
    homes = {name: f"pytorch_model-{k % 2}.bin" for k, name in enumerate(tensors)}
    homes = dict.fromkeys(tensors, "pytorch_model.bin") if legacy else homes
    for file in set(homes.values()):
        shard = {name: x for name, x in tensors.items() if homes[name] == file}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=not legacy)
    if not legacy:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_equal(ranks(2).run(load, LLAMA, tmp_path, tie_word_embeddings=True)[1], state(model))


def test_a_later_file_wins(ranks, tmp_path):
    build().save_pretrained(tmp_path)
    later = {"model.norm.weight": torch.arange(16.0)}
    save_file(later, file := tmp_path / "later.safetensors")
    assert_equal(ranks(2).run(load, LLAMA, [tmp_path, file])[1], state(build()) | later)
    assert_equal(ranks(2).run(load, LLAMA, [file, tmp_path])[1], state(build()))


def load_with_more_tokens(name, path, axes, placed):
    model = build(name, "meta")
    with torch.device("meta"):
        model.resize_token_embeddings(29, mean_resizing=False)
    policy = (
        fshard.path_policy({"**.embed_tokens.weight": Place(tp=Shard(1))}) if placed else lambda node: None
    )
    with pytest.raises(CheckpointError, match=r"(?s)fewer tokens.*strict=False loads their rows"):
        fshard.distribute(model, mesh(**axes), policy, weights=path)
    return fshard.gather(fshard.distribute(model, mesh(**axes), policy, weights=path, strict=False))


@pytest.mark.parametrize(("name", "placed"), [(LLAMA, True), ("BertForMaskedLM", False)])
def test_added_tokens_are_initialised_after_the_stored_rows(ranks, tmp_path, name, placed):
    build(name).save_pretrained(tmp_path)
    got = ranks(4).run(load_with_more_tokens, name, tmp_path, {"dp": 2, "tp": 2}, placed)[3]
    assert_equal(got, ranks(1).run(load_with_more_tokens, name, tmp_path, {"dp": 1}, False)[0])
    for key, x in build(name).named_parameters():
        assert_equal(got[key][: len(x)], x)
        if x.shape == (22, 16):
            assert 0.01 < got[key][22:].std() < 0.03


def refused(path, message, **changes):
    for strict in (True, False):
        with pytest.raises(CheckpointError, match=message):
            load(LLAMA, path, {"strict": strict}, **changes)
    return dist.get_rank()


def test_tied_tables_are_compared_to_their_last_element(ranks, tmp_path):
    tensors = build(vocab_size=300).state_dict()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, tmp_path / "model.safetensors")
    ranks(3).run(refused, tmp_path, "unequal: model.embed", vocab_size=300, tie_word_embeddings=True)


T5 = "T5ForConditionalGeneration"


def load_untied(source, target):
    model = build(T5, "meta")
    params = distributed(model, source)
    assert model.lm_head.weight is not model.shared.weight is model.decoder.embed_tokens.weight
    if dist.get_rank() == 0:
        model.config.save_pretrained(target)
    fshard.save_safetensors(target, params)
    return fshard.gather(params)


def test_tables_that_no_configuration_can_untie_are_untied_as_stored(ranks, tmp_path):
    saved = build(T5)
    saved.lm_head.weight = torch.nn.Parameter(torch.randn_like(saved.shared.weight))
    saved.save_pretrained(source := tmp_path / "source")
    assert_equal(ranks(3).run(load_untied, source, tmp_path / "target")[2], state(saved))
    assert_equal(state(getattr(hf, T5).from_pretrained(tmp_path / "target")), state(saved))


def load_part_of_bert(path):
    with pytest.raises(CheckpointError, match=r"Extra: bert\.encoder\.layer\.1\."):
        load("BertForMaskedLM", path)
    return load("BertForMaskedLM", path, num_hidden_layers=2)


def test_layers_that_only_another_architecture_has_are_not_extra(ranks, tmp_path):
    config = build("BertForMaskedLM", num_hidden_layers=2).config
    hf.BertForPreTraining(config).save_pretrained(tmp_path)
    config.architectures = ["BertForMaskedLM"]  # as in the published folders
    config.save_pretrained(tmp_path)
    expected = state(hf.BertForMaskedLM.from_pretrained(tmp_path))
    assert_equal(ranks(2).run(load_part_of_bert, tmp_path)[1], expected)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    "quantized",
    [
        {"weight": torch.ones(12, 16).to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 1)},
        {"weight": torch.ones(12, 16, dtype=torch.int8), "SCB": torch.ones(12)},
        {"qweight": torch.ones(2, 12, dtype=torch.int32), "scales": torch.ones(1, 12)},
    ],
)
def test_scales_are_never_dropped(ranks, tmp_path, quantized):
    tensors = {name: x for name, x in build().state_dict().items() if name != f"{UP}.weight"}
    save_file(tensors | {f"{UP}.{key}": x for key, x in quantized.items()}, tmp_path / "model.safetensors")
    ranks(2).run(refused, tmp_path, f"quantized.*{UP}")


def test_files_that_hold_no_weights_for_the_model_say_why(ranks, tmp_path):
    tensors = build().state_dict()
    save_file({f"module.{name}": x for name, x in tensors.items()}, tmp_path / "other.safetensors")
    torch.save({"state_dict": tensors, "epoch": 3}, tmp_path / "nested.pt")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "nested.pt").read_bytes()[:-100])
    for name in ("pointer.safetensors", "pointer.bin"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    for name, message in {
        "other.safetensors": "No key.*module.*the model has model.embed_tokens",
        "nested.pt": "entries state_dict, epoch",
        "cut.bin": "damaged",
        "pointer.safetensors": "Git LFS pointer",
        "pointer.bin": "Git LFS pointer",
    }.items():
        ranks(2).run(refused, tmp_path / name, message)
