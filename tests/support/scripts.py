"""Runs a script as `python` would, but it and the ranks that it launches fork from the pools' server."""

import os
import runpy
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from support.pool import CONTEXT, start_server

ROOT = Path(__file__).parents[2]


def python(*args, timeout=900):
    """The output of `python SCRIPT ...` or `python -m MODULE ...` in the repository, which must succeed."""
    start_server()
    server = {k: v for k, v in vars(forkserver._forkserver).items() if k.endswith(("address", "authkey"))}
    with tempfile.TemporaryDirectory() as folder:
        script = _process(folder, _main, (folder, server, [*map(str, args)]))
        script.start()
        try:
            script.join(timeout)
        finally:
            script.kill()
            script.join()
        assert script.exitcode == 0, Path(folder, "2").read_text()
        return Path(folder, "1").read_text()


def _process(folder, target, args):
    return CONTEXT.Process(target=_as_spawned, args=(folder, dict(os.environ), target, args))


def _as_spawned(folder, environment, target, args):
    """Gives this process its parent's environment and output, in place of the server's."""
    os.environ.clear()
    os.environ.update(environment)
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    for descriptor in (1, 2):
        with open(Path(folder, str(descriptor)), "a") as file:
            os.dup2(file.fileno(), descriptor)
    target(*args)


def _main(folder, server, args):
    # As under spawn, each rank imports the script afresh, and sees nothing that its `main` has done.
    context = SimpleNamespace(Pipe=CONTEXT.Pipe, Process=lambda target, args: _process(folder, target, args))
    vars(forkserver._forkserver).update(server, ensure_running=lambda: None)
    os.chdir(ROOT)
    with mock.patch("multiprocessing.get_context", lambda method: context):
        if args[0] == "-m":
            sys.argv = args[1:]
            runpy.run_module(args[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = args
            sys.path.insert(0, str((ROOT / args[0]).parent))
            runpy.run_path(args[0], run_name="__main__")
