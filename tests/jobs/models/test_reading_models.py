"""Models that read their batch: packed sequences, CTC, and Hugging Face's that look at their masks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fshard
from support import gathers_the_batch, mesh, on_ranks
from tests.jobs.models.checks import assert_matches

LAYERS = {
    "gru": lambda: nn.GRU(3, 2, batch_first=True, bidirectional=True),
    "lstm": lambda: nn.LSTM(3, 3, num_layers=2, proj_size=2, batch_first=True),
    "rnn": lambda: nn.RNN(3, 2, bias=False, batch_first=True),
}


def gradients_of(model, loss_of):
    def gradients(params, batch):
        live = {name: p.detach().requires_grad_() for name, p in params.items()}
        loss = loss_of(lambda *args, **kwargs: functional_call(model, live, args, kwargs), batch)
        grads = torch.autograd.grad(loss, list(live.values()), materialize_grads=True)
        return dict(zip(live, grads, strict=True)), loss.detach()

    return gradients


def packed_loss(model, batch):
    x, lengths = batch
    out, last = model(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    padded, found = pad_packed_sequence(out, batch_first=True, padding_value=0.5, total_length=5)
    return (padded.square().mean((1, 2)) * found).sum() + (last[-1] * x[:, 0, :1]).sum()


@gathers_the_batch
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "form"), [("gru", list), *((name, torch.tensor) for name in LAYERS)])
@on_ranks(3)
def test_packed_sequences(name, form):
    torch.manual_seed(0)
    model = LAYERS[name]().double()
    params, fn = dict(model.named_parameters()), gradients_of(model, packed_loss)
    step = fshard.shard(fn, mesh(dp=3), lambda node: None)
    for lengths in ([2, 3, 1, 3, 1], [3, 2, 2, 1, 2]):
        batch = torch.randn(5, 4, 3, dtype=torch.float64), form(lengths)
        assert_matches(step(params, batch), fn(params, batch), 1e-9)
    assert len(step._traces._variants) == (2 if form is list else 1)
    with pytest.raises(RuntimeError, match="greater than 0"):
        step(params, (batch[0], form([1, 0, 1, 1, 1])))


IDS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = IDS | {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
XLM = IDS | {"emb_dim": 8, "n_layers": 1, "n_heads": 2, "pad_index": 0}
SEQ2SEQ = {"d_model": 8, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
FSMT = SEQ2SEQ | {"src_vocab_size": 16, "tgt_vocab_size": 16, "pad_token_id": 0, "use_cache": False}
SPEECH = {"conv_dim": (4, 4), "conv_kernel": (4, 3), "conv_stride": (2, 2), "num_conv_pos_embeddings": 4}
MODELS = {
    "XLMWithLMHeadModel": XLM,
    "FlaubertWithLMHeadModel": XLM,
    "FSMTForConditionalGeneration": FSMT,
    "LEDForConditionalGeneration": IDS | SEQ2SEQ | {"attention_window": 4},
    "LongformerForMaskedLM": STACK | {"attention_window": 4},
    "Wav2Vec2ForCTC": STACK | SPEECH | {"num_conv_pos_embedding_groups": 2, "ctc_zero_infinity": True},
}


def padded_batch(name, lengths):
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, 16, mask.shape)
    labels = tokens.where(mask, -100)
    if "CTC" in name:  # the clips of length 5 are too short for their labels
        heard = torch.arange(48) < torch.tensor([12 if n == 5 else 40 + n for n in lengths])[:, None]
        return {"input_values": torch.randn(4, 48) * heard, "attention_mask": heard.long(), "labels": labels}
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}
    if name.startswith(("LED", "Longformer")):
        batch["global_attention_mask"] = (torch.arange(8) < torch.tensor(lengths)[:, None] // 4).long()
    return batch | ({"decoder_input_ids": tokens * mask} if "FSMT" in name else {})


def match_gradients(name):
    torch.manual_seed(0)
    kind = getattr(pytest.importorskip("transformers"), name)
    model = kind(kind.config_class(**MODELS[name])).eval()
    params = {key: p.detach() + 0.2 * torch.randn_like(p) for key, p in model.named_parameters()}
    fn = gradients_of(model, lambda model, batch: model(**batch).loss)
    step = fshard.shard(fn, mesh(dp=2), lambda node: None)
    for lengths in ([8, 3, 5, 2], [2, 5, 3, 8]):
        batch = padded_batch(name, lengths)
        own = {key: x.chunk(2)[dist.get_rank()].clone() for key, x in batch.items()}
        assert_matches(step(params, fshard.from_local(own, mesh(dp=2))), fn(params, batch), 1e-3)
    assert len(step._traces._variants) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models_that_read_their_batch(ranks, name):
    pytest.importorskip("transformers")
    ranks(2).run(match_gradients, name)
