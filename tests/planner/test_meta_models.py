"""A model on the meta device can be planned, buffers and all, but not run."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Hardware, TraceError
from support import mesh


class Rotated(nn.Linear):
    def __init__(self, lends_device):
        super().__init__(4, 4)
        self.lends_device = lends_device
        self.register_buffer("angles", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "angles"):
            self.angles.copy_(torch.arange(4.0))

    def forward(self, x):
        angles = self.angles * (0 if self.angles.is_meta else 1)  # so that a stale trace shows
        if self.lends_device:
            ramp = torch.arange(4, device=self.angles.device).to(self.angles)
            x = x + ramp + self.angles.new_ones(4) + torch.ones_like(self.angles)
        return (super().forward(x) * angles.cos()).square().mean()


def step_of(model):
    return grad_and_value(lambda params, x: functional_call(model, params, x))


def policy_of(name):
    if name == "auto":
        pytest.importorskip("scipy")
    return fshard.auto(hardware=Hardware.cpu()) if name == "auto" else fshard.size_policy(1)


def check_plan_then_run(name, real_on):
    with torch.device("cpu" if dist.get_rank() in real_on else "meta"):
        model = Rotated(lends_device=not real_on)
    step, x = (
        fshard.shard(step_of(model), mesh(dp=-1), policy_of(name)),
        torch.randn(6, 4, generator=torch.manual_seed(1)),
    )
    blank = {name: torch.empty_like(p, device="meta") for name, p in model.named_parameters()}
    plan = step.plan(blank, x)
    with pytest.raises(TraceError, match=r"angles.*meta device" if real_on else "meta device"):
        step({name: torch.ones_like(p, device="cpu") for name, p in blank.items()}, x)
    params = fshard.distribute(model, mesh(dp=-1), plan.policy)
    if dist.get_rank() == 0:
        assert step.plan(blank, x).collectives == plan.collectives
    torch.testing.assert_close(fshard.gather(step(params, x)), step_of(model)(fshard.gather(params), x))


@pytest.mark.parametrize("name", ["size", "auto"])
@pytest.mark.parametrize(("size", "real_on"), [(1, ()), (3, ()), (2, (0,))])
def test_a_plan_leaves_nothing_for_a_real_call_to_reuse(ranks, name, size, real_on):
    policy_of(name)
    ranks(size).run(check_plan_then_run, name, real_on)


@pytest.mark.parametrize("name", ["size", "auto"])
@pytest.mark.parametrize(("family", "head"), [("Llama", "ForCausalLM"), ("Bert", "ForMaskedLM")])
def test_a_hugging_face_model_plans_as_it_does_in_memory(name, family, head):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = getattr(hf, f"{family}Config")(**sizes, num_hidden_layers=1, use_cache=False)

    def plan(device):
        with torch.device(device):
            model, tokens = getattr(hf, family + head)(config), torch.zeros(4, 8, dtype=torch.int64)
        step = grad_and_value(lambda p, x: functional_call(model, p, (x,), {"labels": x}).loss)
        sharded = fshard.shard(step, fshard.abstract_mesh("cuda", dp=2), policy_of(name))
        return sharded.plan(dict(model.named_parameters()), tokens)

    on_meta, in_memory = plan("meta"), plan("cpu")
    assert on_meta.tasks == in_memory.tasks and on_meta.peak_bytes == in_memory.peak_bytes
