"""The CUDA and NCCL path: on GPUs if there are any, on null ones under a CUDA build, and on the CPU."""

import contextlib
import itertools
import tempfile
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.func import functional_call, grad, grad_and_value
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fshard
from benchmarks import null_gpu
from fshard import optim
from fshard.kernels import experts as kernels
from fshard.kernels.masks import Mask
from fshard.passes.lower import dispatch
from fshard.runtime.ranks.mesh import mesh_device
from fshard.trees import flatten
from support.cases import CASES
from support.kernels import GRAPHS, at_any_size, check_kernel, counting, operands, rms_norm
from support.llama import Block, Config, Llama
from support.pipelines import OPTIMIZER, training
from tests.jobs.models import experts

GPUS = min(torch.cuda.device_count(), 4)
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def moved(tree, mesh):
    return {name: x.to(mesh_device(mesh)) for name, x in tree.items()}


@contextlib.contextmanager
def no_syncs(device):
    """Raises if the host waits for the GPU."""
    if device == "cuda":
        with warnings.catch_warnings(action="ignore"):  # that it is a prototype
            torch.cuda.set_sync_debug_mode("error")
    yield
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def cases(device):
    warnings.filterwarnings("ignore", "These ops gather the batch.*aten.sort")
    for axis in ("dp", "tp"):
        mesh = fshard.make_mesh(device, **{axis: -1})
        for make in CASES.values() if device == "cuda" else [CASES["ignored_tokens"]]:
            case = make()
            places = {k: fshard.Place(tp=fshard.Shard(dim)) for k, dim in case.tp.items() if axis == "tp"}
            step = fshard.shard(case.step, mesh, lambda node, places=places: places.get(node.path))
            params, batch = moved(case.params, mesh), moved(case.batch, mesh)
            torch.testing.assert_close(fshard.gather(step(params, batch)), case.step(params, batch))


def llama(device, compile=False):
    torch.manual_seed(0)
    mesh, policy = fshard.make_mesh(device, dp=-1), fshard.ModuleWrapPolicy({Block})
    model = Llama(Config(width=128, layers=2, vocab=256, kv_heads=2, rotary=True)).to(mesh_device(mesh))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(lambda step: 1e-3 / (1 + step)))

    def train(params, state, batch):
        with torch.autocast(device, torch.bfloat16):
            grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    step = fshard.shard(train, mesh, policy, donate_argnums=(0, 1), compile=compile)
    batch = tuple(torch.randint(256, (2, 4, 16)).to(mesh_device(mesh)))
    expected, params = (
        {k: p.detach() for k, p in model.named_parameters()},
        fshard.distribute(model, mesh, policy),
    )
    expected_state, state = optimizer.init(expected), optimizer.init(params)
    for index in range(4):
        expected, expected_state, expected_loss = train(expected, expected_state, batch)
        with no_syncs(device) if index >= 2 else contextlib.nullcontext():
            params, state, loss = step(params, state, batch)
        torch.testing.assert_close(loss, expected_loss, rtol=2e-2, atol=0)


def attention_dropout(device):
    mesh = fshard.make_mesh(device, dp=-1)
    q = torch.ones(8, 2, 16, 64, device=mesh_device(mesh), dtype=torch.bfloat16)
    step = fshard.shard(
        lambda p, q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), mesh, lambda node: None
    )
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(fshard.gather(step({}, q)))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert not torch.equal(results[0][0], results[0][-1])


def attend(params, x, mask):
    query = (x * params["scale"]).transpose(1, 2)
    return F.scaled_dot_product_attention(query, query, query, mask).float().square().mean()


def attention_masks(device):
    """Rows of 13 are not aligned, and the mask moves between ranks, since it is split as a batch."""
    mesh = fshard.make_mesh(device, dp=-1)
    kernels = [SDPBackend.EFFICIENT_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION]
    kernels += [SDPBackend.CUDNN_ATTENTION] * (device == "cuda" and torch.backends.cudnn.enabled)
    dtype, place = torch.float16 if device == "cuda" else torch.float32, mesh_device(mesh)
    torch.manual_seed(0)
    params, x = (
        moved({"scale": torch.randn(4, 64, dtype=dtype)}, mesh),
        torch.randn(8, 13, 4, 64, dtype=dtype),
    )
    for kernel, shape in itertools.product(kernels, [(13, 13), (8, 1, 13, 13)]):
        arguments = params, x.to(place), (torch.rand(shape) < 0.8).to(place)
        with sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True):
            got = fshard.shard(grad(attend), mesh, lambda node: None)(*arguments)
            torch.testing.assert_close(fshard.gather(got), grad(attend)(*arguments), rtol=2e-2, atol=1e-4)


def checkpoint(device):
    mesh, folders = fshard.make_mesh(device, dp=-1), [None]
    torch.manual_seed(0)
    params = fshard.distribute(torch.nn.Linear(5, 7), mesh, lambda node: None)
    with tempfile.TemporaryDirectory() as folders[0]:
        dist.broadcast_object_list(folders, device=torch.device("cpu"))
        fshard.save(f"{folders[0]}/step", params, block=False).result()
        loaded = fshard.load(f"{folders[0]}/step", params)
    torch.testing.assert_close(fshard.gather(loaded), fshard.gather(params))


def recurrent(device):
    mesh = fshard.make_mesh(device, dp=-1)
    torch.manual_seed(0)
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        model = kind(4, 4, batch_first=True).to(mesh_device(mesh), torch.float64)

        def grads(params, x, model=model):
            return torch.autograd.grad(functional_call(model, params, x)[0].sum(), list(params.values()))

        arguments = dict(model.named_parameters()), torch.randn(8, 2, 4).to(model.weight_ih_l0)
        got = fshard.shard(grads, mesh, lambda node: None)(*arguments)
        torch.testing.assert_close(fshard.gather(got), grads(*arguments))


def draws_on_the_host(device):
    mesh = fshard.make_mesh(device, dp=-1)
    step = fshard.shard(lambda p, x: x * torch.rand(()) + torch.rand(8).to(x), mesh, lambda node: None)
    assert step({}, torch.ones(8)).device == mesh_device(mesh)


def fused_kernels(device):
    """Each kind of kernel, with aligned rows and without."""
    place = mesh_device(fshard.make_mesh(device, dp=-1))
    if device == "cpu":
        check_kernel(rms_norm, operands(rms_norm, (3, 5, 42), torch.float32))
        return
    for fn in GRAPHS:
        check_kernel(fn, operands(fn, (3, 5, 4096), torch.bfloat16, device=place))
        check_kernel(fn, operands(fn, (3, 5, 42), torch.float32, "unaligned", place))


def dropout_as_on_the_cpu(device):
    def fn(params, x):
        return F.dropout(x, 0.5), torch.rand_like(x)

    results = []
    for mesh in (fshard.make_mesh(device, dp=-1), fshard.make_mesh("cpu", dp=-1)):
        torch.manual_seed(0)
        step = fshard.shard(fn, mesh, lambda node: None)
        results.append([x.cpu() for x in fshard.gather(step({}, torch.ones(8, 100, 100)))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def language_model(device):
    """A Hugging Face Llama: flash attention unless it is padded, fused chains, and the loss in chunks."""
    mesh = fshard.make_mesh(device, dp=-1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=300, num_hidden_layers=1, **sizes)
    )
    model.to(mesh_device(mesh), torch.bfloat16 if device == "cuda" else torch.float32)
    fn = grad_and_value(lambda p, batch: functional_call(model, p, kwargs=batch | {"use_cache": False}).loss)
    step, params = fshard.shard(fn, mesh, lambda node: None), dict(model.named_parameters())
    tokens = torch.randint(300, (8, 24))
    for real in (torch.ones_like(tokens), (torch.arange(24) < torch.arange(16, 24)[:, None]).long()):
        batch = moved({"input_ids": tokens, "labels": tokens, "attention_mask": real}, mesh)
        with at_any_size(chunk=20), sdpa_kernel(_WITHOUT_CUDNN):
            step(params, batch)
            with counting() as calls:
                got = step(params, batch)
        torch.testing.assert_close(fshard.gather(got), fn(params, batch), rtol=3e-2, atol=3e-3)
        assert calls["fused"] and not calls["_log_softmax"], calls
        if batch["attention_mask"].all() and (device == "cpu" or torch.cuda.get_device_capability()[0] >= 8):
            assert any("flash_attention" in name for name in calls), calls


def split_sequence(device):
    """Each way to run attention on a split sequence, in tiles, with no wait for the GPU."""
    mesh, dtype = fshard.make_mesh(device, cp=-1), torch.bfloat16 if device == "cuda" else torch.float32
    tiles = mock.patch.multiple("fshard.passes.rewrite.attention", _CPU_TILE=16, _GPU_TILE=16)
    cases = [(2, None, "position_ids"), (1, None, "attention_mask"), (1, 9, None)]
    for key_heads, window, name in cases if device == "cuda" else cases[:1]:
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 300}
        config = transformers.MistralConfig(
            num_hidden_layers=1, num_key_value_heads=key_heads, sliding_window=window, **sizes
        )
        model = transformers.MistralForCausalLM(config).to(mesh_device(mesh), dtype)

        @grad_and_value
        def fn(params, batch, model=model):
            return functional_call(model, params, kwargs=batch | {"use_cache": False}).loss

        tokens, index = torch.randint(300, (2, 49)), torch.arange(49).repeat(2, 1)
        masks = {"position_ids": index % 20, "attention_mask": (index >= 18).long()}
        batch = moved({"input_ids": tokens, "labels": tokens} | ({name: masks[name]} if name else {}), mesh)
        params = dict(model.named_parameters())
        step = fshard.shard(fn, mesh, lambda node: None, in_specs={1: fshard.Place(cp=fshard.Shard(1))})
        with tiles, sdpa_kernel(_WITHOUT_CUDNN):
            step(params, batch)
            with no_syncs(device) if mesh.size() > 1 else contextlib.nullcontext():
                got = step(params, batch)
        torch.testing.assert_close(fshard.gather(got), fn(params, batch), rtol=3e-2, atol=3e-3)


def split_sequence_with_each_kernel(device):
    """With no mask and no grouped heads, the step keeps torch's own op."""
    mesh, dtype = fshard.make_mesh(device, cp=-1), torch.float16 if device == "cuda" else torch.float32
    kernels = [SDPBackend.FLASH_ATTENTION, *[SDPBackend.EFFICIENT_ATTENTION] * (device == "cuda")]
    kernels += [SDPBackend.CUDNN_ATTENTION] * (device == "cuda" and torch.backends.cudnn.enabled)
    torch.manual_seed(0)
    params, x = moved({"scale": torch.randn(64, dtype=dtype)}, mesh), torch.randn(2, 45, 3, 64)

    @grad
    def fn(params, x):
        query = (x * params["scale"]).transpose(1, 2)
        return F.scaled_dot_product_attention(query, query, query, is_causal=True).float().square().mean()

    x = x.to(params["scale"])
    for kernel in kernels:
        step = fshard.shard(fn, mesh, lambda node: None, in_specs={1: fshard.Place(cp=fshard.Shard(1))})
        with sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True):
            torch.testing.assert_close(fshard.gather(step(params, x)), fn(params, x), rtol=2e-2, atol=1e-3)
            assert mesh.size() == 1 or any("handler" in c.reason for c in step.plan(params, x).collectives)


def packed_rows(device):
    """Tiles of a packed batch whose sequences are whole: the host waits once, however many layers ask."""
    mesh, dtype = fshard.make_mesh(device, dp=-1), torch.float16 if device == "cuda" else torch.float32

    @grad
    def fn(params, x, documents):
        mask = documents[:, None, :, None] == documents[:, None, None]
        for _ in range(2):
            x = F.scaled_dot_product_attention(x * params["scale"], x, x, mask)
        return x.float().square().mean()

    torch.manual_seed(0)
    params = moved({"scale": torch.randn(64, dtype=dtype)}, mesh)
    x, documents = torch.randn(4, 2, 45, 64).to(params["scale"]), torch.arange(45).repeat(4, 1) // 20
    arguments = params, x, documents.to(x.device)
    step = fshard.shard(fn, mesh, lambda node: None)
    with mock.patch.multiple("fshard.passes.rewrite.attention", _CPU_TILE=16, _GPU_TILE=16):
        torch.testing.assert_close(fshard.gather(step(*arguments)), fn(*arguments), rtol=2e-2, atol=1e-3)
    with mock.patch.object(Mask, "_survey", autospec=True, side_effect=Mask._survey) as survey:
        step(*arguments)
    assert survey.call_count == 1


@contextlib.contextmanager
def counting_syncs(device):
    """Gives a list that ends up with an entry for each time that the host waits for the GPU."""
    syncs = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        yield syncs
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    syncs += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def mixture_of_experts(device):
    """Experts with biases, gathered and placed: the host waits once a layer at most."""
    mesh, dtype = fshard.make_mesh(device, ep=-1), torch.bfloat16 if device == "cuda" else torch.float32
    model, block = experts.build("GptOss", layers=2, output_router_logits=False, num_experts_per_tok=6)
    model.to(mesh_device(mesh), dtype)  # each token takes every expert, so no rounding changes its choice
    fn, params = grad_and_value(experts.loss_of(model)), dict(model.named_parameters())
    batch = moved(dict.fromkeys(("input_ids", "labels"), torch.arange(32).view(4, 8) % 16), mesh)
    grouped = device == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10)
    model.set_experts_implementation("batched_mm")  # for the oracle, which then needs no values to run
    for placed in (False, True):
        policy = experts.ep_policy(model, block) if placed else fshard.ModuleWrapPolicy({block})
        step = fshard.shard(fn, mesh, policy, data_axes="ep")
        step(params, batch)
        with counting_syncs(device) as syncs, counting() as calls:
            got = step(params, batch)
        torch.testing.assert_close(fshard.gather(got), fn(params, batch), rtol=5e-2, atol=2e-2)
        waits = device == "cuda" and (not grouped or (placed and mesh.size() > 1))
        assert len(syncs) == 2 * waits, [str(sync) for sync in syncs]
        assert calls["_grouped_mm"] == 2 * 6 * grouped, calls


def flex(device):
    mesh = fshard.make_mesh(device, cp=-1)
    torch.manual_seed(0)
    params, x = moved({"slopes": torch.rand(2) / 8}, mesh), torch.randn(2, 2, 21, 16).to(mesh_device(mesh))
    distance = torch.arange(21, device=x.device) - torch.arange(21, device=x.device)[:, None]

    def tiled(params, x):
        mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 21, 21, x.device)
        return (
            flex_attention(x, x, x, lambda s, b, h, q, kv: s + params["slopes"][h] * (kv - q), mask)
            .sin()
            .sum()
        )

    def dense(params, x):
        bias = (params["slopes"][:, None, None] * distance).masked_fill(distance > 0, -torch.inf)
        return ((x @ x.mT / 4 + bias).softmax(3) @ x).sin().sum()

    step = fshard.shard(grad(tiled), mesh, lambda node: None, in_specs={1: fshard.Place(cp=fshard.Shard(2))})
    step(params, x)
    with no_syncs(device):
        got = step(params, x)
    torch.testing.assert_close(fshard.gather(got), grad(dense)(params, x), rtol=1e-3, atol=1e-3)


def pipeline(device):
    """Interleaved stages with a tied head, under each schedule, with no wait for the GPU."""
    torch.manual_seed(0)
    mesh = fshard.make_mesh(device, pp=-1)
    model = Llama(Config(width=64, layers=2 * mesh.size(), vocab=64, rotary=True)).to(mesh_device(mesh))
    model.head.weight = model.embed.weight
    policy = fshard.pipeline_policy(model, Block, 2 * mesh.size())
    fn = training(lambda params, batch: functional_call(model, params, batch), 4)
    batch = tuple(torch.randint(64, (2, 8, 16)).to(mesh_device(mesh)))
    whole = {name: p.detach() for name, p in model.named_parameters()}
    expected, expected_state, _ = fn(whole, OPTIMIZER.init(whole), batch)
    expected_loss = fn(expected, expected_state, batch)[2]
    for schedule in ("1f1b", "zero_bubble") if device == "cuda" else ("zero_bubble",):
        step = fshard.shard(fn, mesh, policy, donate_argnums=(0, 1), schedule=schedule)
        params = fshard.distribute(model, mesh, policy)
        params, state, _ = step(params, OPTIMIZER.init(params), batch)
        params, state, loss = step(params, state, batch)
        torch.testing.assert_close(loss, expected_loss, rtol=1e-3, atol=0)
        with (
            no_syncs(device),
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as swap,
        ):
            step(params, state, batch)
        assert (swap.call_count >= 8) == (device == "cuda" and mesh.size() > 1)


def fused_norm_backward(device):
    def loss(params, x):
        return F.layer_norm(F.rms_norm(x, [64], params["gain"]), [64], params["gain"]).sin().sum()

    mesh = fshard.make_mesh(device, dp=-1)
    torch.manual_seed(0)
    arguments = moved({"gain": torch.randn(64)}, mesh), torch.randn(8, 64).to(mesh_device(mesh))
    step = fshard.shard(grad(loss), mesh, lambda node: None)
    torch.testing.assert_close(fshard.gather(step(*arguments)), grad(loss)(*arguments), rtol=1e-4, atol=1e-4)
    with counting() as calls:
        step(*arguments)
    assert calls["native_layer_norm_backward"] == 1, calls
    assert calls["_fused_rms_norm_backward"] == (device == "cuda"), calls


def drifting_rate(device):
    """On GPUs it is found by the next call, so that no call waits for its own arguments."""
    mesh = fshard.make_mesh(device, dp=-1)
    step = fshard.shard(lambda p, lr: lr.expand(2) + 0, mesh, lambda node: None)
    same, own = (torch.tensor(float(value)).to(mesh_device(mesh)) for value in (1, 1 + dist.get_rank()))
    step({}, same)
    with no_syncs(device):
        step({}, same)
    if mesh.size() > 1:
        with pytest.raises(fshard.RankMismatchError, match="differs between rank 0 and rank 1"):
            step({}, own)
            step({}, same)
    step({}, same)


def generation(device):
    """A processor ends each loop, since null kernels would never say that it is over."""
    mesh, policy = fshard.make_mesh(device, dp=-1), fshard.size_policy(10_000)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16().to(mesh_device(mesh)).eval()
    tokens, mask = torch.randint(3, 64, (8, 5)), torch.arange(5) >= torch.arange(8)[:, None] % 3
    prompts = moved({"input_ids": tokens, "attention_mask": mask.long()}, mesh)

    def scores_of(generate):
        seen = []

        def note(tokens, scores):
            seen.append(scores)
            if len(seen) == 4:
                raise EOFError
            return torch.arange(64.0, device=scores.device).expand_as(scores)

        with pytest.raises(EOFError):
            generate(**prompts, logits_processor=[note], max_new_tokens=8, pad_token_id=0)
        return seen

    sharded = partial(fshard.hf_generate(model, mesh, policy), dict(model.named_parameters()))
    torch.testing.assert_close(scores_of(sharded), scores_of(model.generate), rtol=0, atol=2e-2)


def tools(device):
    """Each optimizer's update never makes the host wait. The debugging tools may."""
    mesh, seen = fshard.make_mesh(device, dp=-1), []
    torch.manual_seed(0)
    whole, x = moved({"w": torch.randn(8, 6)}, mesh), torch.randn(8, 8).to(mesh_device(mesh))
    both = optim.chain(optim.adafactor(), optim.from_torch(torch.optim.RAdam))
    optimizer = optim.loss_scale(both, init_scale=1.0)

    def train(params, state, x):
        updates, state = optimizer.update(grad(lambda p: (x @ p["w"]).square().mean())(params), state, params)
        return optim.apply_updates(params, updates), state

    step = fshard.shard(train, mesh, lambda node: None)
    params = fshard.distribute(whole, mesh, lambda node: None)
    got, expected = (params, optimizer.init(params)), (whole, optimizer.init(whole))
    for index in range(3):
        expected = train(*expected, x)
        with no_syncs(device) if index == 2 else contextlib.nullcontext():
            got = step(*got, x)
    torch.testing.assert_close(fshard.gather(got[0]), expected[0])

    def shown(params, x):
        fshard.debug.callback(seen.append, x @ params["w"])
        return x.sum()

    fshard.shard(shown, mesh, lambda node: None, check_nans=True)(params, x)
    torch.testing.assert_close(seen, [(x @ whole["w"]).cpu()] * (mesh.get_rank() == 0))


CHECKS = [
    *(generation, tools),
    *(cases, llama, attention_masks, checkpoint, recurrent, draws_on_the_host, drifting_rate),
    *(fused_kernels, dropout_as_on_the_cpu, language_model, fused_norm_backward),
    *(split_sequence, split_sequence_with_each_kernel, packed_rows, mixture_of_experts, flex, pipeline),
]


def without_values(device, checks):
    def alike(got, expected, **tolerances):
        kinds = [[(x.shape, x.dtype, x.device) for x in flatten(tree)[0]] for tree in (got, expected)]
        assert kinds[0] == kinds[1]

    torch.testing.assert_close, torch.backends.cudnn.enabled = alike, False
    warnings.simplefilter("error", fshard.FshardWarning)
    # Null kernels count nothing, so these are the counts of `mixture_of_experts`: 16 tokens a rank.
    counts_on_host = kernels.counts_on_host
    kernels.counts_on_host = dispatch.counts_on_host = lambda *both: counts_on_host(*both).fill_(16)
    for check in checks:
        check(device)
    return torch.cuda.current_device()


@needs_gpu
@pytest.mark.parametrize(
    ("check", "options"), [*((check, ()) for check in (*CHECKS, attention_dropout)), (llama, (True,))]
)
def test_on_gpus(check, options):
    fshard.launch(check, GPUS, "cuda", *options)


@pytest.mark.slow
@pytest.mark.skipif(not null_gpu.AVAILABLE, reason="needs a CUDA 13 build of torch and a C compiler")
@pytest.mark.parametrize(
    ("capability", "checks"), [("8", CHECKS), ("9", [mixture_of_experts])], ids=["all", "grouped"]
)
def test_on_null_gpus(tmp_path, monkeypatch, capability, checks):
    monkeypatch.setenv("NULL_GPU_MAJOR", capability)
    for name, value in null_gpu.build(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so results are zeros, on which ranks agree
    assert fshard.launch(without_values, 2, "cuda", checks) == [0, 1]


@pytest.mark.parametrize("check", [*CHECKS, attention_dropout])
def test_on_the_cpu(ranks, check):
    ranks(2).run(check, "cpu")
