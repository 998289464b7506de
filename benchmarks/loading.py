"""A rank's peak resident memory and CPU time while `distribute` fills a model from the meta device.

Linux only. With `init`, the time is given for each number of ranks: it should follow a rank's share.

python -m benchmarks.loading
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import fshard

MIB = 2**20
POLICY = fshard.path_policy({"*": fshard.Wrap()})


def build(width: int, layers: int) -> nn.Module:
    """Each unit is a perceptron with one hidden layer."""
    with torch.device("meta"):
        units = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.Linear(4 * width, width)) for _ in range(layers)
        )
        return nn.Sequential(*units)


def measure(width: int, layers: int, weights: Path | None) -> tuple[float, float]:
    """Peak MiB above this rank's size before the call, and CPU seconds."""
    mesh = fshard.make_mesh("cpu", dp=-1)
    fshard.distribute(build(4, 1), mesh, POLICY)  # so that torch's lazy imports are not counted
    model = build(width, layers)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _resident("VmRSS"), time.process_time()
    fshard.distribute(model, mesh, POLICY, weights=weights)
    return _resident("VmHWM") - before, time.process_time() - start


def _resident(field: str) -> float:
    (kib,) = re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kib) * 1024 / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--scaling", type=int, nargs="*", default=[1, 2, 4, 8], help="numbers of ranks")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    leaves = build(options.width, options.layers).state_dict()
    total = sum(x.nbytes for x in leaves.values()) / MIB
    share, unit = total / options.ranks, total / options.layers
    limit = share + 2 * unit
    print(f"model {total:.0f} MiB; a rank's share {share:.0f}; that and two units {limit:.0f}")
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        save_file({name: torch.ones_like(x, device="cpu") for name, x in leaves.items()}, file)
        for name, weights in (("weights", file), ("init", None)):
            results = fshard.launch(measure, options.ranks, options.width, options.layers, weights)
            peak, seconds = map(max, zip(*results, strict=True))
            peaks.append(peak)
            print(f"{name}: peak {peak:.0f} MiB in {seconds:.1f} CPU s")
    billions = sum(x.numel() for x in leaves.values()) / 1e9
    for ranks in options.scaling:
        results = fshard.launch(measure, ranks, options.width, options.layers, None)
        seconds = max(seconds for _, seconds in results) / billions
        print(f"init on {ranks}: the slowest rank takes {seconds:.1f} CPU s for each billion parameters")
    if max(peaks) >= limit:
        raise SystemExit("The peak is over a rank's share and two units.")


if __name__ == "__main__":
    main()
