"""A long-sequence step on one device and on several, what a sharded rank holds, and how soon a fault ends a run."""

import argparse
import contextlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.model_management as host
import gguf
import numpy as np
import psutil
import torch
import torch.distributed as dist

from comfy_nibble.benchmarks.targets import at_least, at_most
from comfy_nibble.kernels import meters
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.parallel import devices as device_lists
from comfy_nibble.parallel import group, pool, steps
from comfy_nibble.parallel.model import KEY, parallel
from comfy_nibble.parallel.supervisor import RankError
from comfy_nibble.parallel.worker import WORKER
from comfy_nibble.tests.support import gguf_files, tiny_models

SIZES = {"flux": {"hidden": 1024, "depth": 1, "single": 2}, "wan": {"hidden": 1024, "depth": 3}}


def report_memory(path: Path, devices: str) -> None:
    """At Flux's real width, since a file is mapped in pieces of up to 2 MB. The blocks are random and never run."""
    writer = gguf.GGUFWriter(path, "flux")
    rng = np.random.default_rng(0)
    for name, shape in tiny_models.shapes("flux", hidden=3072, depth=1, single=1).items():
        if len(shape) == 2:
            blocks = rng.integers(256, size=(shape[0], shape[1] // 32 * 18), dtype=np.uint8)
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        else:
            writer.add_tensor(name, np.ones(shape, np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    model = parallel(load_model(path, "exact"), devices, "sharded")
    ranks, shared = steps.share(model, model.get_attachment(KEY))
    assert shared.shards and ranks.supervisor.workers[0].process
    count = len(ranks.devices)
    stored = sum(layer.weight.nbytes for layer in packed_layers(model.model).values())
    held = sum(shard.to_local().untyped_storage().nbytes() for shard in shared.shards.state().values())
    print(f"{stored / 1e6:.0f} MB of weights, sharded over {count} ranks")
    print(f"  a rank's shards, over 1/N of the weights: {at_most(held * count / stored, 1.15, digits=3)}")
    if hasattr(psutil.Process, "memory_maps"):
        mappings = psutil.Process(ranks.supervisor.workers[0].process.pid).memory_maps()
        read = sum(mapping.rss for mapping in mappings if mapping.path == str(path))
        print(f"  a worker has mapped in {read / path.stat().st_size:.0%} of the file, in pieces of up to 2 MB")


def report_speed(family: str, path: Path, devices: str, size: int, rounds: int) -> None:
    model = load_model(path, "exact")
    cond = tiny_models.conditioning(family, tokens=256)
    empty = tiny_models.latent(family, size)
    count = len(device_lists.parse(devices, model.load_device))
    on_cpu = model.load_device.type == "cpu"

    def step(patcher: Any, threads: int) -> Callable[[], Any]:
        def run() -> Any:
            torch.set_num_threads(threads)  # the pool shares them out
            return tiny_models.sample(patcher, cond, empty, steps=1)

        return run

    runs = {name: step(parallel(model, devices, name), count) for name in ("sharded", "replicated")}
    print(f"{family}, Q4_0, {(size // 2) ** 2} image tokens, {count} ranks")
    runs["one"] = step(model, 1)
    runs["sharded"]()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        error = tiny_models.relative_error(runs["replicated"](), runs["one"]())
    sent = sum(sum(call.args[3][1:]) for call in exchanges.call_args_list)
    exchanges.reset_mock()
    print(f"  rank 0 sends {sent / 1e6:.1f} MB a step; relative error against one process {error:.1e}")
    times = meters.seconds(runs, model.load_device, rounds)
    for name in ("replicated", "sharded"):
        ratio = at_least(times["one"] / times[name], 1.7 if on_cpu and count == 2 else None)
        print(f"  {name}: {times[name]:.2f} s against {times['one']:.2f} s, {ratio}")


@contextlib.contextmanager
def other_machine(models: Path) -> Iterator[Callable[[], None]]:
    """Starts `nibble worker` on loopback. Gives a function that stops it, with its sockets left open."""
    with socket.create_server((group.LOOPBACK, 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    comfyui = Path(host.__file__).parents[1]
    command = [*WORKER, f"--connect={address}", f"--models={models}", f"--comfyui={comfyui}"]
    relay = psutil.Popen(command, env=os.environ | {"LOCAL_RANK": "1"})  # rank 0 has the first GPU

    def each(action: Callable[[psutil.Process], None]) -> None:
        for process in (*relay.children(recursive=True), relay):
            action(process)

    try:
        with mock.patch.dict(os.environ, {device_lists.LISTEN: address}):
            yield lambda: each(psutil.Process.suspend)
    finally:
        each(psutil.Process.kill)


def report_faults(path: Path, devices: str) -> None:
    cond = tiny_models.conditioning("flux")
    empty = tiny_models.latent("flux", 32)

    def kill() -> None:
        ranks = pool.running()
        assert ranks
        process = ranks.supervisor.workers[-1].process
        assert process
        process.kill()

    def report(name: str, devices: str, fault: Callable[[], object]) -> None:
        model = parallel(load_model(path, "exact"), devices, "sharded")
        tiny_models.sample(model, cond, empty, steps=1)
        threading.Timer(0.5, fault).start()
        start = time.monotonic() + 0.5
        with contextlib.suppress(host.InterruptProcessingException, RankError):
            tiny_models.sample(model, cond, empty, steps=1000)
        print(f"{name} ends the run after {at_most(time.monotonic() - start, 10, ' s')}")

    with other_machine(path.parent) as stop:
        report("a machine that falls silent", f"{host.get_torch_device()},remote", stop)
    report("an interrupt", devices, host.interrupt_current_processing)
    report("a killed worker", devices, kill)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="all" if torch.cuda.device_count() > 1 else None)
    parser.add_argument("--size", type=int, default=128, help="of the latent; (size / 2)^2 tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    devices = args.devices or "cpu,cpu"
    if devices.startswith("cpu") and host.get_torch_device().type != "cpu":
        raise SystemExit("This needs two GPUs, or none.")
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        try:
            for family, sizes in SIZES.items():
                path = Path(folder, f"{family}.gguf").resolve()
                gguf_files.write(path, tiny_models.state_dict(family, **sizes), "Q4_0")
                report_speed(family, path, devices, args.size, args.rounds)
                host.unload_all_models()
            report_memory(Path(folder, "wide.gguf").resolve(), devices)
            report_faults(Path(folder, "flux.gguf"), devices)
        finally:
            pool.stop()


if __name__ == "__main__":
    main()
