"""`slotrec.load` and `slotrec.fit`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec import api
from slotrec.api.frames import to_arrow
from slotrec.checkpoint import BEST, Checkpoint, find_checkpoints, is_checkpoint, open_checkpoints
from slotrec.config import Overrides
from slotrec.core import CheckpointError, DataError, Pass, SlotrecError
from slotrec.core.remote import as_path
from slotrec.core.wording import printable
from slotrec.data import list_files
from slotrec.data.sheet import BLOCK_ROWS, Dialect
from slotrec.recordio.files import PathLike
from slotrec.serving.format import bundles_in
from slotrec.serving.rows import RowError
from slotrec.serving.scoring import Predicted, Scorer

_FEW_ROWS = 256


def chosen_checkpoint(path: PathLike) -> Checkpoint:
    """Of a folder of them, the best or else the last."""
    found = open_checkpoints(as_path(os.fspath(path)))
    return next((each for each in found if each.path.name == BEST), found[-1])


def newest_bundle(path: PathLike) -> Path:
    if found := bundles_in(Path(path)):
        return found[0]
    place = printable(str(Path(path).absolute()))
    if find_checkpoints(Path(path)):
        raise CheckpointError(f"{place} holds checkpoints, and no bundle.\nMake one: slotrec export {place} --out DIR")
    problem = "holds no bundle" if os.path.lexists(path) else "does not exist"
    raise CheckpointError(f"{place} {problem}.\nName a folder that slotrec export wrote.")


def is_exported(path: PathLike) -> bool:
    """Whether it is a bundle, or holds bundles and no checkpoint."""
    return bool(bundles_in(Path(path))) and not any(map(is_checkpoint, find_checkpoints(Path(path))))


def open_scorer(path: PathLike, model: PathLike | None) -> Scorer:
    """Torch is imported only for a checkpoint."""
    if Path(path).suffix.lower() == ".onnx" and Path(path).is_file():
        raise CheckpointError(f"{printable(str(path))} is for ONNX Runtime alone.\nExport without --single-file.")
    if is_exported(path):
        from slotrec.serving.bundle import Bundle

        return Bundle.open(newest_bundle(path))
    checkpoint = chosen_checkpoint(path)

    from slotrec.api.models import stored_model
    from slotrec.training.prediction import NetworkScorer

    return NetworkScorer.of(checkpoint, stored_model(checkpoint, model))


class Predictor:
    """A trained model. `columns` names its predictions, and `passes` are those of the `fit` that made it."""

    def __init__(self, path: PathLike, model: PathLike | None = None) -> None:
        self._scorer = open_scorer(path, model)
        self.columns: list[str] = list(self._scorer.signature.names)
        self.passes: list[Pass] = []

    def predict(self, data: Any) -> NDArray[np.float32]:
        """One prediction for each row of a table or a file, in order: [rows], or [rows, tasks] if there are several."""
        if (values := self._of_rows(data)) is None:
            parts = self._in_parts(data)
            values = np.concatenate([np.empty((0, len(self.columns)), np.float32), *(part.values for part in parts)])
        return values if self.columns[1:] else values[:, 0]

    def recommend(self, data: Any, top: int = 10) -> Any:
        """An Arrow table of the best items for each user or row of a file, a table, or a list of lines."""
        import pyarrow as pa
        import pyarrow.parquet

        from slotrec.serving.recommendation import recommend

        with tempfile.TemporaryDirectory(prefix="slotrec-recommend-") as folder:
            path = Path(folder, "the data")
            if isinstance(data, str | os.PathLike):
                path = data  # type: ignore[assignment]
            elif isinstance(data, list) and all(isinstance(line, str) for line in data):
                if not all(line.strip() for line in data):
                    raise DataError("a line is blank, and would get no row. Leave it out.")
                path.write_text("".join(" ".join(line.splitlines()) + "\n" for line in data), encoding="utf-8")
            else:
                pyarrow.parquet.write_table(to_arrow(data), path)
            with _without_folder(folder):
                files = list_files([os.fspath(path)], "recommend")
                names, parts = recommend(self._scorer, files, Dialect(header=None), top)
                tables = [pa.table({**part.kept, "score": part.values[:, 0]}) for part in parts]
        return pa.concat_tables(tables) if tables else pa.table({name: [] for name in (*names, "score")})

    def save(self, path: PathLike) -> None:
        """Copy its checkpoint or bundle to a new folder, which `slotrec.load` and `slotrec predict` take."""
        files, target = self._scorer.files(), Path(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
                (staging := Path(folder, "copy")).mkdir()
                for file in files:
                    with file.open("rb") as source, (staging / file.name).open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                staging.rename(target)
        except OSError as error:
            raise CheckpointError(
                f"{printable(str(target))}: cannot be written: {error.strerror}. Name a new folder."
            ) from None

    def _of_rows(self, data: Any) -> NDArray[np.float32] | None:
        """A few plain dicts with every field need no Arrow table. For slots, any table is made dicts."""
        reader = self._scorer.reader
        if not reader.layout.table and not isinstance(data, str | os.PathLike):
            if not (type(data) is list and all(type(row) is dict for row in data)):
                data = to_arrow(data).to_pylist()
            batch = reader.read(data)[0]
        elif _are_few_and_whole(data, reader.fields.keys()):
            try:
                batch = reader.read_named(data)[0]
            except RowError:  # it may be a date, or a number of NumPy's
                return None
        else:
            return None
        if not batch:
            return np.empty((0, len(self.columns)), np.float32)
        with self._scorer.scoring() as score:
            parts = range(0, len(batch), BLOCK_ROWS)
            return (
                np.concatenate([score(batch.take(np.arange(len(batch))[at : at + BLOCK_ROWS])) for at in parts])
                if parts[1:]
                else score(batch)
            )

    def _in_parts(self, data: Any) -> Iterator[Predicted]:
        if isinstance(data, str | os.PathLike):
            return self._scorer.predict_files(list_files([os.fspath(data)], "predict"), Dialect(header=None))
        return self._scorer.predict_table(to_arrow(data))


def _are_few_and_whole(data: Any, fields: Set[str]) -> bool:
    few = type(data) is list and 0 < len(data) <= _FEW_ROWS
    return few and all(type(row) is dict and row.keys() >= fields for row in data)


@contextmanager
def _without_folder(folder: PathLike) -> Iterator[None]:
    """Errors name a temporary file as if it lay nowhere."""
    try:
        yield
    except SlotrecError as error:
        error.args = (str(error).replace(f"{os.fspath(folder)}{os.sep}", ""),)
        raise


def load(path: PathLike, *, model: PathLike | None = None) -> Predictor:
    """The model in a checkpoint or a bundle. Of several, the best or else last checkpoint, or the newest bundle.

    model: the Python file that defines it, if it is not built in.
    """
    return Predictor(path, model)


def fit(
    data: Any, label: str | int | Sequence[str], *, test: Any = None, model: str | None = None,
    positive: object = None, threshold: float | None = None, overrides: Overrides | None = None,
) -> Predictor:  # fmt: skip
    """Train on a table or a file with the config that `slotrec init` would write, in a temporary folder.

    overrides: as for `run`. The datasets, phases and runners are named "train" and "test".
    """
    import pyarrow.parquet

    from slotrec.drafting import Wishes, draft

    if not isinstance(label, str | int) and not (
        isinstance(label, list | tuple) and all(isinstance(n, str) for n in label)
    ):
        raise TypeError("label is a column's name or number, or a list of names. Put the labels into the table.")
    folder = Path(tempfile.mkdtemp(prefix="slotrec-fit-"))

    def stored(table: Any, name: str) -> str:
        if isinstance(table, str | os.PathLike):
            return os.fspath(table)
        pyarrow.parquet.write_table(to_arrow(table), path := folder / name, row_group_size=BLOCK_ROWS)
        return str(path)

    try:
        labels = [str(label)] if isinstance(label, str | int) else list(map(str, label))
        wishes = Wishes(
            data=stored(data, "the table"), test=None if test is None else stored(test, "the test table"),
            labels=labels,
            model=model, positive=None if positive is None else str(positive), threshold=threshold,
        )  # fmt: skip
        with _without_folder(folder):
            (config := folder / "job.yaml").write_text(draft(wishes, folder), encoding="utf-8")
            passes = api.run(config, overrides)
        saved = api.load(config, overrides).config.runner["train"].save_checkpoint_path
        predictor = Predictor(saved or "", model if model and model.endswith(".py") else None)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    for name in ("the table", "the test table"):
        (folder / name).unlink(missing_ok=True)
    predictor.passes = passes
    weakref.finalize(predictor, shutil.rmtree, folder, ignore_errors=True)
    return predictor
