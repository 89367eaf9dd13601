"""The release checks, for a few seconds each."""

import subprocess
import sys
from pathlib import Path

from release.fuzz import TARGETS


def check(script, *arguments):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(script), *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_fuzzing_finds_no_fault():
    lines = check("fuzz.py", "--cases", "300").splitlines()
    assert [line.partition(" in ")[0] for line in lines] == [f"{name}: 300 cases" for name in TARGETS]


def test_killed_runs_end_with_the_same_weights():
    assert " 2 kills, " in check("kills.py", "--kills", "2")
