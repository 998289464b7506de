"""Plans a Llama 3 training step for a cluster, with no GPU and no process group.

python examples/plan_llama.py                                  # 8B on 1,024 H100s
python examples/plan_llama.py --model 70B --remat --save plan.html
python examples/plan_llama.py --dp 8 --auto --memory 20        # let fshard choose, within 20 GiB
python examples/plan_llama.py --model 405B --remat --pp 16 --microbatches 32 --schedule zero_bubble
"""

import argparse
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Place, Shard, Wrap, optim
from llama import Block, Config, Llama

Params = dict[str, Tensor]
Batch = tuple[Tensor, Tensor]
Schedule = Literal["1f1b", "zero_bubble"]

SCHEDULES = get_args(Schedule)
MODELS = {  # width, layers, and the width of the MLP
    "tiny": (1024, 2, 3584),
    "8B": (4096, 32, 14336),
    "70B": (8192, 80, 28672),
    "405B": (16384, 126, 53248),
}


def make_model(name: str) -> Llama:
    width, layers, hidden = MODELS[name]
    with torch.device("meta"):
        model = Llama(Config(width, layers, vocab=128_256, head_dim=128, kv_heads=8, rotary=True))
        for block in model.blocks:
            mlp = block.get_submodule("mlp")
            mlp.gate, mlp.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
            mlp.down = nn.Linear(hidden, width, bias=False)
    return model


def by_hand(remat: bool = False) -> fshard.Policy:
    """FSDP over dp, and Megatron's tensor parallelism over tp."""
    by_output = ("embed", "**.q", "**.k", "**.v", "**.gate", "**.up", "head")
    return fshard.path_policy(
        {
            "blocks.*": Wrap(remat=remat),
            **{f"{name}.weight": Place(tp=Shard(0)) for name in by_output},
            **{f"{name}.weight": Place(tp=Shard(1)) for name in ("**.o", "**.down")},
        }
    )


def pipelined(model: Llama, stages: int, remat: bool = False) -> fshard.Policy:
    """Stages over pp, each of them sharded as in `by_hand`."""
    return fshard.or_policy(
        fshard.pipeline_policy(model, Block, stages, wrap=Wrap(remat=remat)), by_hand(remat)
    )


def plan(
    model: Llama,
    mesh: fshard.AbstractMesh,
    policy: fshard.Policy,
    rows: int,
    length: int,
    microbatches: int = 1,
    clip: bool = False,
    **options: Any,
) -> fshard.Plan:
    """Plans a step of AdamW, computed in bfloat16. `options` go to `shard`."""
    adamw = optim.adamw(3e-4)
    optimizer: optim.Transform[Any] = optim.chain(optim.clip_by_global_norm(1.0), adamw) if clip else adamw

    def loss_of(params: Params, batch: Batch) -> Any:
        return functional_call(model, {name: p.bfloat16() for name, p in params.items()}, batch)

    once = grad_and_value(loss_of)
    gradient = once if microbatches == 1 else fshard.accumulate(once, microbatches)

    def train_step(params: Params, state: Any, batch: Batch) -> tuple[Params, Any, Tensor]:
        grads, loss = gradient(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state, loss

    params: Params = dict(model.named_parameters())
    tokens = torch.empty(rows, length, dtype=torch.int64, device="meta")
    step = fshard.shard(train_step, mesh, policy, donate_argnums=(0, 1), **options)
    return step.plan(params, optimizer.init(params), (tokens, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--quick", action="store_const", dest="model", const="tiny", help="a small model")
    parser.add_argument("--dp", type=int, default=128)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--pp", type=int, default=1, help="stages of a pipeline")
    parser.add_argument("--microbatches", type=int, help="by default two for each stage, or one with no --pp")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b", help="for --pp")
    parser.add_argument(
        "--rows", type=int, help="sequences in the global batch; for each dp rank, two or one a microbatch"
    )
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--gpu", choices=("a100", "h100"), default="h100")
    parser.add_argument("--remat", action="store_true", help="recompute each block in the backward pass")
    parser.add_argument("--auto", action="store_true", help="search for the policy")
    parser.add_argument("--memory", type=float, help="GiB a rank, for --auto")
    parser.add_argument("--save", metavar="PLAN.html")
    args = parser.parse_args()

    hardware = fshard.Hardware.a100() if args.gpu == "a100" else fshard.Hardware.h100()
    model = make_model(args.model)
    if args.pp == 1:
        mesh = fshard.abstract_mesh("cuda", dp=args.dp, tp=args.tp)
        policy, microbatches, options = by_hand(args.remat), args.microbatches or 1, {}
    else:
        mesh = fshard.abstract_mesh("cuda", dp=args.dp, pp=args.pp, tp=args.tp)
        policy, options = pipelined(model, args.pp, args.remat), {"schedule": args.schedule}
        microbatches = args.microbatches or 2 * args.pp
    if args.auto:
        policy = fshard.auto(args.memory and args.memory * 2**30, hardware)
    rows = args.rows or max(2, microbatches) * args.dp
    result = plan(model, mesh, policy, rows, args.length, microbatches, **options).on(hardware)
    print(result)
    if args.auto:
        print(result.policy)
    if args.save:
        result.save(args.save)


if __name__ == "__main__":
    main()
