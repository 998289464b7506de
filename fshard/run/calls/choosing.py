"""`auto` on a mesh: the first rank searches, and all of them take its answer."""

from collections.abc import Callable, Hashable

import torch
from torch.distributed.device_mesh import DeviceMesh

from fshard.errors import warn
from fshard.plan import AbstractMesh, Hardware
from fshard.policy import Assignment
from fshard.run.ranks.calibrate import calibrate, calibrated
from fshard.run.ranks.comm import communicator
from fshard.run.ranks.host import Host
from fshard.run.ranks.together import all_or_none
from fshard.search import Auto, Chosen, choose
from fshard.staging import Options, Staged, Traced

_WHAT = "the search of auto()"


class Chooser:
    def __init__(
        self, request: Auto, options: Options, mesh: DeviceMesh | AbstractMesh, device: torch.device
    ) -> None:
        self._request, self._options, self._mesh, self._device = request, options, mesh, device
        self._earlier: dict[Hashable, Chosen] = {}

    def __call__(
        self, trace: Callable[[], Traced], stagings: dict[Assignment, Staged]
    ) -> tuple[Traced, Chosen]:
        """Every rank calls it for each new trace. If tracing or the search fails on one, it fails on all."""
        host, hardware, found = self._host(), self._hardware(), None
        with all_or_none(host, _WHAT):
            traced = trace()
            leaves = traced.signature.leaves
            key = tuple((leaf.path, leaf.shape) for leaf in leaves if leaf.arg in self._options.params)
            if host.index == 0:
                earlier = self._earlier.get(key)
                found = choose(
                    self._request, self._options, traced, self._device, hardware, earlier, stagings
                )
        chosen = host.share(found, _WHAT)[0]
        assert chosen is not None
        if chosen.search.timed_out and chosen != self._earlier.get(key):
            warn(
                f"auto() reached its time limit of {self._request.time_limit:g} s, and took the best "
                "plan that it had found. A larger time_limit may find a faster one."
            )
        self._earlier[key] = chosen
        return traced, chosen

    def on_any_rank(self, fact: bool) -> bool:
        return bool(self._host().agree(_WHAT, (), flag=fact)[0])

    def _host(self) -> Host:
        return Host(None) if isinstance(self._mesh, AbstractMesh) else communicator(self._mesh).host

    def _hardware(self) -> Hardware:
        if isinstance(self._mesh, AbstractMesh):
            return self._request.hardware or Hardware.nominal(self._device)
        return self._request.hardware or calibrated(self._mesh) or calibrate(self._mesh)
