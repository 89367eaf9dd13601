"""On a first start, other processes compile the kernels that most jobs need, while this one imports torch."""

import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from slotrec.config import Job
from slotrec.core.cpu_count import usable_cores
from slotrec.core.processes import Child
from slotrec.core.registry import ESTIMATOR_NAMES, MODELS_WITHOUT_LAYERS, built_in_name

_PARSER = "slotrec.data.formats.slot_text.kernels:parse_slots"
_LOOKUP_KERNELS = [
    "slotrec.data.shuffle:_count_ids", "slotrec.data.shuffle:_take", "slotrec.embeddings.lookup:_plan",
    "slotrec.embeddings.index:_find", "slotrec.embeddings.index:gather",
]  # fmt: skip
_LAYER_KERNELS = ["slotrec.kernels.linear:linear_forward", "slotrec.kernels.linear:linear_backward"]
_TABLE_KERNELS = ["slotrec.embeddings.index:_rehash", "slotrec.embeddings.index:init_weights"]
_UPDATE_KERNELS = ["slotrec.embeddings.optimizers:_update_rows", "slotrec.embeddings.optimizers:_update_flat"]
_METRIC_KERNEL = "slotrec.metrics.click:_add_log_losses"
_COMPILE = "import pkgutil, sys; [pkgutil.resolve_name(name).compiled for name in sys.argv[1:]]"


def kernels_to_compile(job: Job | None) -> list[list[str]]:
    """Return the kernels for each of two processes, in the order of first use. No job stands for the demo's."""
    has_slots = job is None or any(dataset.sparse_slots for dataset in job.datasets)
    models = {built_in_name(phase.model) for phase in job.config.phase.values()} if job else {"deepfm"}
    stepped = models - set(ESTIMATOR_NAMES)  # the models that are trained batch by batch
    layers = _LAYER_KERNELS if stepped - set(MODELS_WITHOUT_LAYERS) else []
    updates = _UPDATE_KERNELS if stepped else []
    return [[_PARSER] * has_slots + _LOOKUP_KERNELS + [_METRIC_KERNEL], layers + _TABLE_KERNELS + updates]


@contextmanager
def precompiling(job: Job | None = None) -> Iterator[None]:
    """Compile the job's kernels in child processes for as long as the block lasts."""
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with ExitStack() as stack:
        for names in kernels_to_compile(job) if usable_cores() > 1 else ():
            missing = [name for name in names if (cache := pkgutil.resolve_name(name).cache) and not cache.exists()]
            if missing:
                stack.callback(Child([sys.executable, "-P", "-c", _COMPILE, *missing], **quiet).stop)
        yield
