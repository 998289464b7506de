"""A user's script for the tests of `launch`: `python launched.py SCENARIO`."""

import os
import signal
import sys
import time

import psutil
import torch
import torch.distributed as dist

from fshard import distribute, save, shard
from fshard.runtime.ranks.launch import launch
from fshard.runtime.ranks.mesh import make_mesh


class OddError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


def add(offset):
    total = torch.tensor([dist.get_rank() + offset])
    dist.all_reduce(total, group=make_mesh("cpu", dp=-1).get_group())
    return total, torch.get_num_threads()


def listen(_):
    make_mesh("cpu", dp=-1, tp=1)
    sockets = psutil.Process().net_connections()
    return {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} <= {"127.0.0.1", "::1"}


def fail(_):
    if dist.get_rank() == 1:
        raise OddError("no luck", "rank 1")
    dist.all_reduce(torch.ones(1))


def die(_):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))


def stall(_):
    os.write(1, f"{os.getpid()}\n".encode())
    time.sleep(120)


def save_when_stopped(_):
    """Trains until Ctrl-C or SIGTERM, and then saves, unhurriedly, to the folder $SAVE_TO."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    mesh, policy = make_mesh("cpu", dp=-1), lambda node: None
    step = shard(lambda p: p["w"].sum(), mesh, policy)
    params = distribute({"w": torch.ones(4)}, mesh, policy)
    try:
        step(params)
        os.write(1, b"training\n")
        while True:
            step(params)
    except KeyboardInterrupt:
        time.sleep(0.2)  # a second signal would come now
        save(os.environ["SAVE_TO"], params, block=False)
        raise


def save_nowhere(_):
    save(os.devnull, 1, block=False)


def everything(offset):
    return *add(offset), listen(offset)


if __name__ == "__main__":
    if sys.argv[1] == "alone":
        print(make_mesh("cpu", dp=-1).size(), listen(None))
    else:
        os.write(1, f"{launch(globals()[sys.argv[1]], 2, 1)}\n".encode())
