"""The choice of device, threads, precision and kernels for a run."""

from dataclasses import dataclass
from typing import Self

import torch

from slotrec.config import Job, PhaseConfig, RunnerConfig
from slotrec.core.cpu_count import usable_cores


@dataclass(frozen=True)
class ComputeConfig:
    """How steps are computed. This affects the last bits of every result, so a resumed run reuses its checkpoint's."""

    device: str = "cpu"
    threads: int = 1
    precision: str = "fp32"
    library: str = "default"  # a key of stored manifests, which has no effect
    kernels: bool = False  # layers may run on slotrec's own CPU kernels
    resident: bool = False  # the embedding tables are on the GPU too

    @property
    def reading_threads(self) -> int:
        """The threads for work that cannot change a result. A resumed run's `threads` may be a larger machine's."""
        return min(self.threads, usable_cores())

    @classmethod
    def choose(cls, runner: RunnerConfig, phase: PhaseConfig) -> Self:
        """Choose by the processor's make and flags, never by timing, so that every run on a machine chooses alike."""
        cores = usable_cores()
        threads = min(phase.thread_num or cores, cores)
        if runner.device == "gpu":
            precision = "bf16" if runner.precision == "bf16" else "fp32"
            return cls(f"cuda:{runner.gpus[0]}", threads, precision, resident=runner.table_device == "gpu")
        cpu = torch.cpu.get_capabilities()
        precision = runner.precision if runner.trains else "fp32"
        if precision == "auto":
            # ARM's flag "bf16" does not count: nothing has shown that it is faster there.
            precision = "bf16" if cpu.get("avx512_bf16") or cpu.get("amx_bf16") else "fp32"
        # The kernels' products are written for AVX2 and AVX-512; in bf16 they are slower than a library that uses AMX.
        kernels = bool(cpu.get("avx2")) and (precision == "fp32" or not cpu.get("amx_bf16"))
        return cls("cpu", threads, precision, kernels=kernels)


def check_device(job: Job, runner: RunnerConfig) -> None:
    """Refuse a runner that asks for a GPU that this machine lacks. A joined cluster's GPUs are left to Ray."""
    if runner.device != "gpu" or runner.cluster == "joined":
        return
    if problem := missing_gpu(max(runner.gpus if runner.cluster else runner.gpus[:1])):
        raise job.locations.error(("runner", runner.name, "device"), problem)


def missing_gpu(number: int) -> str | None:
    """Say why this process cannot use the GPU of that number, and what to do. None if it can."""
    found = torch.cuda.device_count()  # which asks the driver, and also counts GPUs that this CUDA cannot use
    if not torch.version.cuda:
        why = "this torch is a CPU-only build"
    elif number >= found:
        why = f"torch {torch.__version__} sees {found} GPUs"
    elif not torch.cuda.is_available():
        why = f"CUDA {torch.version.cuda} does not start, most likely because the driver is too old for it"
    else:
        return None
    advice = "Set device: cpu, or run where there is that GPU, and a CUDA build of torch that fits its driver."
    return f"device is gpu (number {number}), but {why}.\n{advice}"
