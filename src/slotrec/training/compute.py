"""What a task computes with: device, threads, precision and matrix library."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch

from slotrec.config import Job, Phase, Runner
from slotrec.core.cores import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Compute:
    """These decide the last bits of every result, so a checkpoint records them and a resumed run reuses them."""

    device: str = "cpu"
    threads: int = 1
    precision: str = "fp32"
    library: str = "default"
    kernels: bool = False
    resident: bool = False  # the tables are on the device too

    @classmethod
    def choose(cls, runner: Runner, phase: Phase) -> Self:
        """By the machine's make and never by timing, so that every run chooses alike."""
        cores = usable_cores()
        threads = min(phase.thread_num or cores, cores)
        if runner.device == "gpu":
            precision = "bf16" if runner.precision == "bf16" else "fp32"
            return cls(f"cuda:{runner.gpus[0]}", threads, precision, resident=runner.table_device == "gpu")
        cpu = torch.cpu.get_capabilities()
        precision = runner.precision if runner.trains else "fp32"
        if precision == "auto":
            precision = "bf16" if any(cpu.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"
        # Torch's default float32 library, MKL, leaves AVX-512 unused on AMD's processors, at half of oneDNN's speed.
        onednn = "AMD" in str(cpu.get("cpu_name")) and cpu.get("avx512_f") and torch.backends.mkldnn.is_available()
        # The MLP kernels are cut to the registers of AVX2 and AVX-512, and cannot match AMX's tiles.
        kernels = bool(cpu.get("avx2")) and (precision == "fp32" or not cpu.get("amx_bf16"))
        return cls("cpu", threads, precision, "onednn" if onednn else "default", kernels)


def check_device(job: Job, runner: Runner) -> None:
    if runner.device != "gpu" or runner.cluster == "joined":
        return
    if (last := max(runner.gpus if runner.cluster else runner.gpus[:1])) >= (found := torch.cuda.device_count()):
        cause = (
            f"torch {torch.__version__} sees {found} GPUs" if torch.version.cuda else "this torch is a CPU-only build"
        )
        raise job.places.error(
            ("runner", runner.name, "device"),
            f"device is gpu (number {last}), but {cause}.\n"
            "Set device: cpu, or run on a machine with that GPU and a CUDA build of torch.",
        )


class Lanes:
    """Threads that each take a fixed part of a step. Lane 0 is the calling thread."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def run(self, work: Callable[[int], T], lanes: int) -> list[T]:
        others = [self._pool.submit(work, lane) for lane in range(1, lanes)]
        try:
            return [work(0), *(future.result() for future in others)]
        except BaseException:
            wait(others)
            raise


def share(size: int, lane: int, lanes: int, multiple: int = 1) -> slice:
    """A lane's part of `size` items."""
    start, stop = (min(-(-size * edge // (lanes * multiple)) * multiple, size) for edge in (lane, lane + 1))
    return slice(start, stop)


@contextmanager
def open_lanes(lanes: int, operator_threads: int) -> Iterator[Lanes]:
    """Set up the threads for a pass, and leave torch as it was found."""

    def prepare_thread(threads: int = 1) -> None:
        torch.get_num_threads()  # torch sets a new thread's count on first use, which would undo the next line
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # Adam's averages of a dead unit would otherwise slow every step down

    threads, flushing = torch.get_num_threads(), bool(np.float32(1e-30) * np.float32(1e-10) == 0)
    try:
        prepare_thread(operator_threads)
        with ThreadPoolExecutor(max(lanes - 1, 1), "slotrec-lane", prepare_thread) as pool:
            yield Lanes(pool)
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushing)
