"""One checkpoint: safetensors files, and a manifest that is written last. docs/checkpoints.md has the format."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from slotrec.core import CheckpointError, TrainingError
from slotrec.core.remote import AnyPath, RemotePath, is_file, size_of
from slotrec.core.version import __version__
from slotrec.core.wording import printable, quote

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Arrays = Mapping[str, NDArray[Any]]
Parts = Iterable[tuple[str, Arrays]]

_FORMAT = "slotrec-checkpoint"
SUFFIX = ".safetensors"
_LARGEST_MANIFEST = 64 << 20


def is_checkpoint(path: AnyPath) -> bool:
    return is_file(path / MANIFEST)


def write_checkpoint(folder: AnyPath, about: Mapping[str, Any], parts: Parts, tag: str | None = None) -> list[str]:
    """Returns its files' names, which have `tag` in them if there is one. Only one of `parts` is ever in memory."""
    files: dict[str, dict[str, Any]] = {}
    for name, arrays in parts:
        for key, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise TrainingError(
                    f"{quote(key)} holds values that are not finite, so no checkpoint was saved.\n"
                    "Lower the learning rate, or scale down the dense values."
                )
        data = safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()})
        entry = files[name + SUFFIX] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        entry |= {"stored_as": f"{name}.{tag}{SUFFIX}"} if tag else {}
        _write(folder / entry.get("stored_as", name + SUFFIX), data)
    manifest = {"format": _FORMAT, "version": FORMAT_VERSION, "written_by": __version__, **about, "files": files}
    manifest = json.loads(json.dumps(manifest))
    data = json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1).encode()
    if isinstance(folder, RemotePath):
        _write(folder / MANIFEST, data)
    else:
        _write(folder / f".{MANIFEST}", data)
        (folder / f".{MANIFEST}").rename(folder / MANIFEST)
        sync_folder(folder)
    return [entry.get("stored_as", name) for name, entry in files.items()]


def sync_folder(folder: AnyPath) -> None:
    if os.name == "posix" and isinstance(folder, Path):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write(path: AnyPath, data: bytes) -> None:
    if isinstance(path, RemotePath):
        return path.write_bytes(data)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest is whole and whose files have their sizes. Checksums are checked on reading."""

    path: AnyPath
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: AnyPath) -> Self:
        try:
            with (path / MANIFEST).open("rb") as file:
                manifest = json.loads(file.read(min(size_of(path / MANIFEST), _LARGEST_MANIFEST)))
        except OSError as error:
            raise _damaged(path, f"{MANIFEST} cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError):
            raise _damaged(path, f"{MANIFEST} is not whole JSON") from None
        if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
            raise _damaged(path, f"{MANIFEST} is not slotrec's")
        if manifest.get("version") != FORMAT_VERSION:
            raise UnknownVersionError(
                f"{printable(str(path))}: the checkpoint has format version {quote(manifest.get('version'))}, and "
                f"slotrec {__version__} reads version {FORMAT_VERSION}.\nUpgrade slotrec."
            )
        if manifest.pop("sha256", None) != _digest(manifest):
            raise _damaged(path, f"{MANIFEST} does not match its checksum")
        for part, about in manifest["files"].items():
            if Path(name := about.get("stored_as", part)).name != name or not is_file(path / name):
                raise _damaged(path, f"{printable(name)} is missing")
            if (size := size_of(path / name)) != about["bytes"]:
                raise _damaged(path, f"{printable(name)} has {size:,} bytes instead of {about['bytes']:,}")
        return cls(path, manifest)

    @property
    def epoch(self) -> int:
        return self.manifest["epoch"]

    @property
    def parts(self) -> list[str]:
        return [name.removesuffix(SUFFIX) for name in self.manifest["files"]]

    def verify(self) -> None:
        for part in self.parts:
            self._bytes(part)

    def read(self, part: str) -> dict[str, NDArray[Any]]:
        return safetensors.numpy.load(self._bytes(part))

    def _bytes(self, part: str) -> bytes:
        about = self.manifest["files"][part + SUFFIX]
        name = about.get("stored_as", part + SUFFIX)
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise _damaged(self.path, f"{printable(name)} cannot be read ({error.strerror})") from None
        if hashlib.sha256(data).hexdigest() != about["sha256"]:
            raise _damaged(self.path, f"{printable(name)} does not match its checksum")
        return data

    def __str__(self) -> str:
        return printable(str(self.path))


class UnknownVersionError(CheckpointError):
    """Not damage: resuming must not fall back past it."""


def _damaged(path: AnyPath, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{printable(str(path))}: not a complete slotrec checkpoint: {problem}.\nCopy it again, or use another one."
    )
