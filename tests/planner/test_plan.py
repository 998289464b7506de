"""Plans on abstract meshes: the table, the cost model and the page."""

import pickle
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Hardware, Link, Place, Shard, Wrap, optim
from fshard.ir import MeshShape
from fshard.planner.formatting import size
from fshard.planner.html import COLOURS
from support.llama import Config, Llama


def llama_plan(policy, layers=3, donate=(0, 1), device="cpu", length=16, **axes):
    with torch.device("meta"):
        model = Llama(Config(width=64, layers=layers, vocab=128))
    optimizer = optim.adamw(1e-3)

    def step(params, state, batch):
        grads, loss = grad_and_value(lambda p: functional_call(model, p, batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    params, tokens = dict(model.named_parameters()), torch.empty(8, length, dtype=torch.int64, device="meta")
    sharded = fshard.shard(step, fshard.abstract_mesh(device, **axes), policy, donate_argnums=donate)
    return sharded.plan(params, optimizer.init(params), (tokens, tokens))


def blocks(**wrap):
    return fshard.path_policy({"blocks.*": Wrap(**wrap)})


@pytest.fixture(scope="module")
def plan():
    return llama_plan(blocks(), dp=4)


def test_the_table_folds_repeated_blocks(plan):
    text = str(plan)
    assert "blocks.0-2 for the forward pass" in text
    assert "blocks.0-1 again for the backward pass" in text
    assert "llama.py:" in text
    assert len(str(llama_plan(blocks(), layers=6, dp=4)).splitlines()) == len(text.splitlines())


def test_a_table_of_unlike_units_still_fits_a_screen():
    params = {f"m{k}": {"w": torch.empty(4, k + 1)} for k in range(60)}
    step = fshard.shard(
        lambda p, x: sum((x @ m["w"]).sum() for m in p.values()),
        fshard.abstract_mesh(dp=2),
        fshard.size_policy(1),
    )
    text = str(step.plan(params, torch.empty(4, 4)))
    assert len(text.splitlines()) < 45
    assert "m59" in text
    assert "and 52 more rows" in text


def test_memory_is_split_by_what_it_holds(plan):
    stored = sum(unit.numel for unit in plan.units) * 4 // 4
    assert (plan.memory.parameters, plan.memory.optimizer_state) == (stored, 2 * stored)
    assert plan.peak_bytes == sum(plan.memory.parts().values())
    assert plan.memory_over_time[0].gradients == plan.memory_over_time[-1].gradients == 0
    assert max(memory.gradients for memory in plan.memory_over_time) >= 4 * plan.units[1].numel


def test_state_that_is_not_donated_is_held_twice(plan):
    end = llama_plan(blocks(), donate=(), dp=4).memory_over_time[-1]
    assert (end.parameters, end.optimizer_state) == (
        2 * plan.memory.parameters,
        2 * plan.memory.optimizer_state,
    )


def test_remat_trades_time_for_memory(plan):
    again = llama_plan(blocks(remat=True), dp=4)
    assert again.memory.activations < 0.6 * plan.memory.activations
    assert again.timeline.compute > plan.timeline.compute


def test_flops_are_those_of_the_local_products():
    policy = fshard.path_policy({"w": Place(tp=Shard(1))})
    step = fshard.shard(lambda p, x: x @ p["w"], fshard.abstract_mesh(dp=2, tp=4), policy)
    plan = step.plan({"w": torch.empty(32, 64)}, torch.empty(16, 32))
    assert sum(task.flops for task in plan.tasks) == 2 * 8 * 32 * 16


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_on_cuda_is_the_fused_kernel(dropout):
    def step(p, x):
        def loss(p):
            return F.scaled_dot_product_attention(x * p["w"], x, x, dropout_p=dropout, is_causal=True).sum()

        return grad_and_value(loss)(p)

    x = torch.empty(2, 4, 4096, 64, device="meta")
    sharded = fshard.shard(step, fshard.abstract_mesh("cuda", dp=2), lambda node: None)
    plan = sharded.plan({"w": torch.empty(64, device="meta")}, x)
    assert plan.hardware == Hardware.h100()
    assert plan.peak_bytes < 4096 * 4096 * 4  # one head's scores
    assert sum(task.flops for task in plan.tasks) == 7 * 4 * 4096 * 4096 * 64


def test_overlap_hides_collectives_only_behind_compute(plan):
    serial, beside = (plan.on(replace(Hardware.cpu(), overlap=share)).timeline for share in (0, 1))
    assert serial.total == pytest.approx(serial.compute + serial.communication)
    assert max(beside.compute, beside.communication) < beside.total < serial.total


def test_the_last_axis_stays_within_a_node():
    hardware, mesh = Hardware.h100(), MeshShape(("dp", "tp"), (16, 8))
    assert hardware.link([1], mesh) == hardware.within_node
    assert hardware.link([0], mesh) == hardware.between_nodes
    assert hardware.link([0, 1], mesh).bandwidth == 8 * hardware.between_nodes.bandwidth
    assert replace(hardware, axes=(("tp", Link(1, 2)),)).link([0, 1], mesh) == Link(1, 2)


def test_bad_hardware_is_refused(plan):
    with pytest.raises(fshard.MeshError, match="bandwidth=0"):
        replace(Hardware.a100(), bandwidth=0)
    with pytest.raises(fshard.MeshError, match="takes Hardware"):
        plan.on("a100")


def test_a_plan_is_a_value(plan):
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_the_work_does_not_grow_with_the_ranks():
    few, many = (llama_plan(blocks(strategy="no_shard"), layers=1, dp=ranks) for ranks in (8, 4096))
    assert len(few.tasks) == len(many.tasks)
    assert [c.kind for c in few.collectives] == [c.kind for c in many.collectives]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_escapes_names(tmp_path):
    name, axis = "<script>&</script>", '"><img src=x onerror=y>'
    step = fshard.shard(
        lambda p, x: (x @ p[name]["w"]).sum(), fshard.abstract_mesh(**{axis: 2}), fshard.size_policy(1)
    )
    step.plan({name: {"w": torch.empty(4, 4)}}, torch.empty(4, 4)).save(tmp_path / "plan.html")
    page = Page((tmp_path / "plan.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert f"{name}.w" in page.text
    assert axis in page.text


def pipeline_page(path, ranks, stages, microbatches, axis="pp", name="layers"):
    """Returns the plan of a chain of matrices, of which the last is the largest, and its page."""

    def loss(params, x):
        for layer in params[name]:
            x = (x @ layer["w"]).tanh()
        return x.sum()

    params = {name: [{"w": torch.empty(8, 8 if k < stages - 1 else 512)} for k in range(stages)]}
    policy = fshard.path_policy({f"{name}.{k}": Wrap(stage=fshard.Stage(axis, k)) for k in range(stages)})
    grid = fshard.abstract_mesh(**{axis: ranks, "dp": 2})
    step = fshard.shard(fshard.accumulate(grad_and_value(loss), microbatches), grid, policy)
    plan = step.plan(params, torch.empty(2 * microbatches, 8))
    plan.save(path / "plan.html")
    return plan, (path / "plan.html").read_text()


def section(html, heading):
    return html.partition(f"<h2>{heading}")[2].partition("<h2>")[0]


def test_a_pipeline_s_page_shows_each_turn_and_position(tmp_path):
    plan, html = pipeline_page(tmp_path, 2, 4, 4)
    pipeline, schedule = plan.pipeline, section(html, "The pipeline's schedule")
    turn = next(x for x in pipeline.spans if (x.stage, x.kind, x.microbatch) == (3, "B", 2))
    x, y = re.search(
        r'<rect x="(\S+)" y="(\S+)"[^>]*><title>stage 3, backward of microbatch 2', schedule
    ).groups()
    assert (float(x), float(y)) == (pytest.approx(76 + 964 * turn.start / plan.step_time, abs=0.1), 22)
    assert f"bubble {pipeline.bubble:.1%}" in schedule
    rows = [Page(row).text for row in section(html, "The pipeline's positions").split("<tr>")[2:]]
    for row, holds, peak in zip(rows, ("0, 2layers.0,2", "1, 3layers.1,3"), pipeline.peak_bytes, strict=True):
        assert holds in row and size(peak) in row
    first = f"parameters {size(pipeline.memory[0].parameters)}"
    assert first in section(html, "Memory over the step") and first not in str(plan.memory)
    assert f'fill="{COLOURS["send"]}"' in section(html, "Compute and collectives (at pp=0)")
    assert "f32[8, 8] flat@dp at pp=0-1" in html
    assert "rank 3: 2,048 elements" in section(html, "Parameters")


def test_a_long_pipeline_s_page_is_small_and_escapes_names(tmp_path):
    name, axis = "<script>&</script>", '"><img src=x onerror=y>'
    plan, html = pipeline_page(tmp_path, 4, 8, 320, axis, name)
    page = Page(html)
    assert len(html) < 100_000
    assert not page.tags & {"script", "img"} and not page.attributes & {"src", "onerror"}
    assert f"{axis}=3" in page.text and f"{name}.3,7" in page.text
    last_row = re.findall(r'<path d="M76 75([^"]*)"', section(html, "The pipeline's schedule"))
    drawn = sum(map(int, re.findall(r"h(\d+)", "".join(last_row))))
    busy = sum(turn.stop - turn.start for turn in plan.pipeline.spans if turn.position == 3)
    assert drawn / 964 == pytest.approx(busy / plan.step_time, rel=0.2)


def test_a_step_that_does_nothing_has_a_page(tmp_path):
    plan = fshard.shard(lambda: None, fshard.abstract_mesh(dp=2), lambda node: None).plan()
    plan.save(tmp_path / "plan.html")
    assert (plan.peak_bytes, plan.step_time) == (0, 0)
