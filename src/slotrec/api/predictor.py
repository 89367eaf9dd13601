"""`slotrec.load` and `slotrec.fit`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec import api
from slotrec.api.frames import to_arrow
from slotrec.api.models import stored_model
from slotrec.checkpoint import BEST, Checkpoint
from slotrec.config import Overrides
from slotrec.core import CheckpointError, ConfigError, DataError, Pass, SlotrecError
from slotrec.core.remote import as_path
from slotrec.core.wording import printable
from slotrec.data import DataFile, list_files
from slotrec.data.sheet import BLOCK_ROWS, Dialect, Sheet
from slotrec.recordio.files import PathLike
from slotrec.training.prediction import Predicted, Scorer
from slotrec.training.task import open_checkpoints


def chosen_checkpoint(path: PathLike) -> Checkpoint:
    """Of a folder of them, the best or else the last."""
    found = open_checkpoints(as_path(os.fspath(path)))
    return next((each for each in found if each.path.name == BEST), found[-1])


class Predictor:
    """A trained model. `columns` names its predictions, and `passes` are those of the `fit` that made it."""

    def __init__(self, path: PathLike, model: PathLike | None = None) -> None:
        checkpoint = chosen_checkpoint(path)
        self._scorer = Scorer(checkpoint, stored_model(checkpoint, model))
        self.columns: list[str] = self._scorer.names
        self.passes: list[Pass] = []

    def predict(self, data: Any) -> NDArray[np.float32]:
        """One prediction for each row of a table or a file, in order: [rows], or [rows, tasks] if there are several."""
        parts = self._of_files(data) if isinstance(data, str | os.PathLike) else self._of_table(data)
        values = np.concatenate([np.empty((0, len(self.columns)), np.float32), *(part.values for part in parts)])
        return values if self.columns[1:] else values[:, 0]

    def recommend(self, data: Any, top: int = 10) -> Any:
        """An Arrow table of the best items for each user or row of a file, a table, or a list of lines."""
        import pyarrow as pa
        import pyarrow.parquet

        from slotrec.training.recommendation import recommend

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
        """Copy its checkpoint to a new folder, which `slotrec.load` and `slotrec predict` take."""
        source, target = self._scorer.checkpoint.path, Path(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
                (staging := Path(folder, "copy")).mkdir()
                for file in source.iterdir():
                    (staging / file.name).write_bytes(file.read_bytes())
                staging.rename(target)
        except OSError as error:
            raise CheckpointError(
                f"{printable(str(target))}: cannot be written: {error.strerror}. Name a new folder."
            ) from None

    def _of_files(self, path: PathLike) -> Iterator[Predicted]:
        return self._scorer.predict_files(list_files([os.fspath(path)], "predict"), Dialect(header=None))

    def _of_table(self, data: Any) -> Iterator[Predicted]:
        from slotrec.data.sheets.blocks import columns_of, numbered
        from slotrec.data.sheets.chunk import Chunk, flat_columns
        from slotrec.data.sheets.splits import places_of

        table, layout = to_arrow(data), self._scorer.layout(Dialect(header=None), self._scorer.network.model.optional)
        if not layout.table:
            raise ConfigError(
                "this model was trained on slots, and not on a table. Give predict the path of a file like those."
            )
        names = tuple(name for name, _ in flat_columns(table.slice(0, 0)))
        file = numbered(DataFile(Path("the table"), 0, None, Sheet(format="parquet", names=names)), layout.table)
        places = places_of(file, columns_of(layout))

        def load(start: int) -> Chunk:
            columns = flat_columns(rows := table.slice(start, BLOCK_ROWS))
            found = {name: columns[place][1] for name, place in places.items()}
            return Chunk(found, rows.num_rows, lambda row: f"the table, row {start + row + 1}")

        return self._scorer.predict_chunks(
            ((file, partial(load, at)) for at in range(0, table.num_rows, BLOCK_ROWS)), layout
        )


@contextmanager
def _without_folder(folder: PathLike) -> Iterator[None]:
    """Errors name a temporary file as if it lay nowhere."""
    try:
        yield
    except SlotrecError as error:
        error.args = (str(error).replace(f"{os.fspath(folder)}{os.sep}", ""),)
        raise


def load(path: PathLike, *, model: PathLike | None = None) -> Predictor:
    """The model in a checkpoint, or the best or else last one of a folder of them.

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
