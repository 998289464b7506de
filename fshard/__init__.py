"""JAX-style functional sharding for PyTorch."""

# ruff: noqa: E402
import torch as _torch

from fshard.compat.version import check_version as _check_version

_check_version(_torch.__version__)

from torch.distributed.tensor import Partial, Replicate, Shard

from fshard import debug, optim
from fshard.errors import (
    ArgumentError,
    CheckpointError,
    FshardError,
    FshardWarning,
    MeshError,
    PolicyError,
    RankMismatchError,
    RuleError,
    TraceError,
)
from fshard.hf.policies import hf_ep_policy, hf_tp_policy
from fshard.io import has_checkpoint, load, save, save_safetensors
from fshard.io.distribute import distribute
from fshard.ir import Place
from fshard.kernels.routed import routed_linear
from fshard.manual import (
    all_gather,
    all_to_all,
    axis_index,
    constrain,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
)
from fshard.optim.accumulation import accumulate
from fshard.planner import AbstractMesh, Hardware, Link, Plan, abstract_mesh
from fshard.planner.search import Auto, auto
from fshard.policy import (
    ModuleWrapPolicy,
    Node,
    Policy,
    Stage,
    Wrap,
    and_policy,
    or_policy,
    path_policy,
    pipeline_policy,
    size_policy,
)
from fshard.rules import Factor, OpInfo, Rule, Strategy, check_rule, einsum_rule, unwrap
from fshard.runtime.calls.shard_map import shard_map
from fshard.runtime.calls.sharded import Sharded, shard
from fshard.runtime.generation import hf_generate
from fshard.runtime.ranks.calibrate import calibrate
from fshard.runtime.ranks.launch import launch
from fshard.runtime.ranks.mesh import make_mesh
from fshard.runtime.tensors.flat_shard import FlatShard
from fshard.runtime.tensors.from_local import from_local
from fshard.runtime.tensors.values import as_dtensors, gather, to_local
from fshard.trees import combine, partition

__all__ = [
    "AbstractMesh",
    "ArgumentError",
    "Auto",
    "CheckpointError",
    "Factor",
    "FlatShard",
    "FshardError",
    "FshardWarning",
    "Hardware",
    "Link",
    "MeshError",
    "ModuleWrapPolicy",
    "Node",
    "OpInfo",
    "Partial",
    "Place",
    "Plan",
    "Policy",
    "PolicyError",
    "RankMismatchError",
    "Replicate",
    "Rule",
    "RuleError",
    "Shard",
    "Sharded",
    "Stage",
    "Strategy",
    "TraceError",
    "Wrap",
    "abstract_mesh",
    "accumulate",
    "all_gather",
    "all_to_all",
    "and_policy",
    "as_dtensors",
    "auto",
    "axis_index",
    "calibrate",
    "check_rule",
    "combine",
    "constrain",
    "debug",
    "distribute",
    "einsum_rule",
    "from_local",
    "gather",
    "has_checkpoint",
    "hf_ep_policy",
    "hf_generate",
    "hf_tp_policy",
    "launch",
    "load",
    "make_mesh",
    "optim",
    "or_policy",
    "partition",
    "path_policy",
    "pipeline_policy",
    "pmax",
    "pmean",
    "ppermute",
    "psum",
    "psum_scatter",
    "routed_linear",
    "save",
    "save_safetensors",
    "shard",
    "shard_map",
    "size_policy",
    "to_local",
    "unwrap",
]
