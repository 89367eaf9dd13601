"""Three trainers share two passes through a task master. One is killed, and no record is lost.

python examples/cloud_reader.py        # needs: pip install 'slotrec[cluster]'
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from slotrec import reader, recordio

RECORDS, PASSES = 600, 2


def train(files: str) -> None:
    """All that a trainer needs. The master's address and token come from the environment."""
    samples = reader.cloud_reader(files)
    for epoch in range(PASSES):
        for number, _features in samples():
            time.sleep(0.01)  # a training step
            print(epoch, number, flush=True)


def main(folder: Path) -> None:
    recordio.convert(folder, lambda: ((number, [0.5] * 8) for number in range(RECORDS)), 30, "part")
    options = ["--state", str(folder / "master"), "--port", "0", "--chunks-per-task", "1"]
    master = subprocess.Popen([sys.executable, "-m", "slotrec", "master", *options], stdout=subprocess.PIPE, text=True)
    trainers, logs = [], [folder / f"trainer.{number}" for number in range(3)]
    try:
        _, *variables = shlex.split(master.stdout.readline()) or sys.exit(1)
        environment = os.environ | dict(variable.split("=", 1) for variable in variables)
        for log in logs:
            with log.open("w") as file:
                command = [sys.executable, __file__, str(folder / "part-*")]
                trainers.append(subprocess.Popen(command, env=environment, stdout=file))
        while logs[0].read_text().count("\n") < 10 and trainers[0].poll() is None:
            time.sleep(0.01)
        trainers[0].kill()
        print("Killed trainer 0 in the middle of a task.")
        if any(trainer.wait() for trainer in trainers[1:]):
            sys.exit(1)
    finally:
        for process in (*trainers, master):
            process.terminate()
            process.wait()
    lines = [log.read_text().splitlines() for log in logs]
    print("Records taken by each trainer:", *map(len, lines))
    for epoch in range(PASSES):
        seen = Counter(line for own in lines for line in own if line.startswith(f"{epoch} "))
        print(f"Pass {epoch}: {len(seen)} of {RECORDS} records, {seen.total() - len(seen)} seen twice.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
