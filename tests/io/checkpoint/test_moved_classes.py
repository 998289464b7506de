"""A checkpoint from a release whose modules had other names: `Place` was in `fshard.layout.place`."""

from pathlib import Path

import torch

import fshard
from fshard import ModuleWrapPolicy, Place, Shard, Wrap
from support import mesh
from support.checkpoints import assert_same, counting, error_of

FIXTURE = Path(__file__).parent / "fixtures" / "moved_classes"  # `state(1, True)`, on two ranks
CLASSES = [Place, Wrap, ModuleWrapPolicy, torch.nn.Linear, frozenset]


def state(version, sharded):
    params = {"w": counting((3, 2), version), "b": counting((3,), 10 * version)}
    if sharded:
        params = fshard.distribute(params, mesh(dp=-1), lambda node: None)
    mu, nu = ({name: x * factor for name, x in params.items()} for factor in (2, 3))
    return {
        "params": params,
        "optimizer": fshard.optim.adamw(1e-3).init(params)._replace(mu=mu, nu=nu),
        "wrap": Wrap("no_shard" if version == 1 else "full_shard"),
        "places": [Place(tp=Shard(version)), Place()],
        "policy": ModuleWrapPolicy({torch.nn.Linear} if version == 1 else {torch.nn.Conv1d}),
    }


def load_whole(sharded):
    with torch.serialization.safe_globals(CLASSES):
        before = set(torch.serialization.get_safe_globals())
        assert_same(fshard.load(FIXTURE, state(2, sharded)), state(1, False))
        assert set(torch.serialization.get_safe_globals()) == before


def test_it_loads_whole(ranks):
    load_whole(False)
    ranks(3).run(load_whole, True)


def test_a_class_that_the_user_has_not_allowed_is_still_refused():
    with torch.serialization.safe_globals([Wrap]):
        assert "needs fshard.layout.place.Place" in error_of(fshard.load, FIXTURE, {"places": []})


def test_a_stage_is_saved_where_there_is_one(tmp_path):
    def wraps(index):
        return [Wrap(stage=fshard.Stage("pp", index)), Wrap()]

    fshard.save(tmp_path / "wraps", wraps(3))
    assert fshard.load(tmp_path / "wraps", wraps(0)) == wraps(3)
