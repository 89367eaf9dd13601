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

_PARSER = "slotrec.data.formats.slot_text.kernels:parse_slots"
_LOOKUP_KERNELS = [
    "slotrec.data.shuffle:_count_ids", "slotrec.data.shuffle:_take", "slotrec.embeddings.lookup:_plan",
    "slotrec.embeddings.index:_find", "slotrec.embeddings.index:gather",
]  # fmt: skip
_LAYER_KERNELS = ["slotrec.kernels.linear:linear_forward", "slotrec.kernels.linear:linear_backward"]
_UPDATE_KERNELS = [
    "slotrec.embeddings.index:_rehash", "slotrec.embeddings.index:init_weights",
    "slotrec.embeddings.optimizers:_update_rows", "slotrec.embeddings.optimizers:_update_flat",
]  # fmt: skip
_WITHOUT_LAYERS = {"logistic_regression", "fm", "ffm"}
_COMPILE = "import pkgutil, sys; [pkgutil.resolve_name(name).compiled for name in sys.argv[1:]]"


@contextmanager
def precompiling(job: Job | None = None) -> Iterator[None]:
    """Compile during the block, in the order of first use. Without a job, assume one on slot text."""
    has_slots = job is None or any(dataset.sparse_slots for dataset in job.datasets)
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    has_layers = job is None or any(phase.model not in _WITHOUT_LAYERS for phase in job.config.phase.values())
    groups = [[_PARSER] * has_slots + _LOOKUP_KERNELS, _LAYER_KERNELS * has_layers + _UPDATE_KERNELS]
    with ExitStack() as stack:
        for names in groups if usable_cores() > 1 else ():
            if missing := [
                name for name in names if (cache := pkgutil.resolve_name(name).cache) and not cache.exists()
            ]:
                stack.callback(Child([sys.executable, "-P", "-c", _COMPILE, *missing], **quiet).stop)
        yield
