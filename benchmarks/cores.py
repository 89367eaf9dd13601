"""How much of a training step runs on one thread only, and what that allows on more cores than there are here.

All times are the threads' own processor times, so lanes may outnumber cores. On one thread only are: all that the
stepping thread does outside its lanes, metrics included; and within lanes, all but kernels,
since Python holds its lock. Reading runs ahead of the step, and is not part of it.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import HERE, LAYOUTS, arguments, clicks, print_table

import slotrec
from slotrec.core.kernels import Kernel
from slotrec.training import engine
from slotrec.training.compute import Compute, Lanes

MANY = 16


@contextmanager
def clocks(threads: int) -> Iterator[Counter[str]]:
    """Seconds of the "stepping" thread, of it "within" lanes, of all "lanes", and of the "kernels" in those."""
    own, lock, spent = threading.local(), threading.Lock(), Counter[str]()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            counts, started = name != "kernels" or getattr(own, "lanes", False), time.thread_time()
            setattr(own, name, True)
            result = function(*arguments, **keywords)
            setattr(own, name, False)
            with lock:
                spent[name] += (time.thread_time() - started) * counts
            return result

        return run

    run, choose = timed("within", Lanes.run), Compute.choose
    with ExitStack() as stack:
        for owner, name, twin in (
            (engine, "step_through", timed("stepping", engine.step_through)),
            (Lanes, "run", lambda self, work, lanes: run(self, timed("lanes", work), lanes)),
            (Kernel, "__call__", timed("kernels", Kernel.__call__)),
            (Compute, "choose", lambda *given: replace(choose(*given), threads=threads)),
        ):
            stack.enter_context(patch.object(owner, name, twin))
        yield spent


def times(model: str, log: Path, batch: int, threads: int) -> tuple[float, float]:
    """The seconds on one thread only, and those that lanes share."""
    keys = {"workspace": str(log), "mode": "train", "dataset.train.batch_size": batch}
    with clocks(threads) as spent:
        slotrec.run(HERE / f"{model}.yaml", keys | {"runner.train.save_checkpoint_path": None})
    return spent["stepping"] - spent["within"] + spent["lanes"] - spent["kernels"], spent["kernels"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[1024, 8192])
    args, lines = parser.parse_args(), []
    logging.getLogger("slotrec").setLevel(logging.ERROR)
    for model in ("dnn", "deepfm", "fm"):
        for batch in args.batches:
            log = clicks(args.data, LAYOUTS[model], args.rows)
            (alone, shared), many = (times(model, log, batch, threads) for threads in (2, MANY))
            lanes = MANY // 2 if model == "fm" else MANY
            gain = (alone + shared) / (many[0] + many[1] / lanes)
            lines.append([model, f"{batch:,}", f"{alone / (alone + shared):.1%}", f"{gain:.1f}"])
    print_table(["Model", "Batch", "On one thread only", f"Speed-up that {MANY} cores would allow"], lines)


if __name__ == "__main__":
    main()
