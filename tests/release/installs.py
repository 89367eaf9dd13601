"""Build the sdist and the wheel, check what they hold, and run `slotrec demo` from each kind of install.

Each Python gets one virtual environment. That sees the Python's own packages, so dependencies that it already has
are not fetched again. The install from git is of the last commit.
"""

import argparse
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA"))}
LEAST_AUC = 0.75
ABOUT = """
import os, platform, slotrec
from importlib.metadata import version
print(os.path.dirname(slotrec.__file__))
print(os.access(os.path.dirname(slotrec.__file__), os.W_OK), os.access(os.environ["HOME"], os.W_OK))
print(f"Python {platform.python_version()},", ", ".join(f"{n} {version(n)}" for n in ("torch", "numba", "numpy")))
"""


def require(condition, problem):
    if not condition:
        sys.exit(problem)


def run(*command, env=ENVIRONMENT, **options):
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}. Name a Python that every user may run.")
    require(done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def environment(python, folder):
    run(python, "-m", "venv", "--system-site-packages", folder)
    return folder / "bin" / "python"


def build(scratch):
    """The wheel is built from the sdist."""
    python = environment(sys.executable, scratch / "tools")
    run(python, "-m", "pip", "install", "build")
    run(python, "-m", "build", "--outdir", scratch / "dist", PROJECT, cwd=scratch)
    return next(scratch.glob("dist/*.tar.gz")), next(scratch.glob("dist/*.whl"))


def check_contents(sdist, wheel):
    tracked = set(run("git", "ls-files", "-z", cwd=PROJECT).stdout.split("\0")[:-1])
    package = {name for name in tracked if name.startswith("src/")}
    with tarfile.open(sdist) as archive:
        source = {member.name.partition("/")[2] for member in archive if member.isfile()}
    with zipfile.ZipFile(wheel) as archive:
        built = {re.sub(r"^slotrec-[^/]*\.dist-info/", "", name) for name in archive.namelist()}
    wanted = {name.removeprefix("src/") for name in package}
    wanted |= {"METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE"}
    for path, lacking, stray in (
        (sdist, {*package, "LICENSE", "README.md", "pyproject.toml"} - source, source - tracked - {"PKG-INFO"}),
        (wheel, wanted - built, built - wanted),
    ):
        require(not lacking, f"{path.name} lacks {sorted(lacking)}.")
        require(not stray, f"{path.name} holds {sorted(stray)}, which git does not track.")
    print(f"{sdist.name}: {len(source)} files. {wheel.name}: {len(built)} files.", flush=True)


@contextmanager
def read_only(*folders):
    """Permissions do not bind root, which therefore runs the demo as another user."""
    run("chmod", "-R", "a-w,a+rX", *folders)
    try:
        yield NOBODY
    finally:
        run("chmod", "-R", "u+w", *folders)


def demo(python, title, home, work, writable, user):
    work.mkdir()
    work.chmod(0o777)
    options = {"cwd": work, "env": {"PATH": os.defpath, "HOME": str(home), "LANG": "C.UTF-8"}, **user}
    package, access, versions = run(python, "-c", ABOUT, **options).stdout.splitlines()
    require(Path(package).is_relative_to(python.parents[1]), f"{title}: slotrec is imported from {package}.")
    require(access == f"{writable} {writable}", f"{title}: whether the package and HOME are writable is {access}.")
    started = time.monotonic()
    done = run(python.with_name("slotrec"), "demo", **options)
    auc = re.search(r"Test AUC (0\.[0-9]+)", done.stdout)
    require(auc and float(auc[1]) > LEAST_AUC, f"{title}: the demo did not learn:\n{done.stdout}")
    require(not re.search("Traceback|Warning", done.stderr), f"{title}: the demo complained:\n{done.stderr}")
    require(any(Path(package).rglob("*.nbi")) == writable, f"{title}: cached kernels do not fit its permissions.")
    print(f"{versions}; {title}: test AUC {auc[1]} in {time.monotonic() - started:.0f} s.", flush=True)


def check_python(base, sources, scratch):
    python, home = environment(base, scratch / "venv"), scratch / "home"
    home.mkdir()
    for name, source in sources.items():
        run(python, "-m", "pip", "install", source, cwd=scratch)
        with read_only(scratch / "venv", home) as user:  # first, while no kernel is cached
            demo(python, f"{name}, read-only", home, scratch / f"{name}-read-only", False, user)
        demo(python, name, home, scratch / name, True, {})
        run(python, "-m", "pip", "uninstall", "--yes", "slotrec", cwd=scratch)
        run("rm", "-rf", *scratch.glob("venv/lib/*/site-packages/slotrec"))  # pip leaves the kernels' cache


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="the oldest and the newest that are claimed")
    pythons = parser.parse_args().pythons
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="slotrec-installs-") as folder:
        (scratch := Path(folder).resolve()).chmod(0o755)
        sdist, wheel = build(scratch)
        check_contents(sdist, wheel)
        commit = run("git", "rev-parse", "HEAD", cwd=PROJECT).stdout.strip()
        for number, python in enumerate(pythons):
            check_python(python, {"wheel": wheel, "git": f"git+{PROJECT.as_uri()}@{commit}"}, scratch / str(number))


if __name__ == "__main__":
    main()
