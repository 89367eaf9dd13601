"""A model's best items for each user of a log, each line of a text, or each row, in users' own ids."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from slotrec.config import Dataset
from slotrec.core import ConfigError
from slotrec.core.vocabulary import NO_SCORE
from slotrec.core.wording import quote
from slotrec.data import DataFile, Source
from slotrec.data.logs import SequenceRows, TextRows
from slotrec.data.names import spelt
from slotrec.data.sheet import Dialect
from slotrec.data.sheets.splits import in_encoding
from slotrec.serving.scoring import Predicted, Scorer

MOST = 10_000
_ROWS = 512


def recommend(
    scorer: Scorer, files: Sequence[DataFile], dialect: Dialect, top: int
) -> tuple[list[str], Iterator[Predicted]]:
    """The names of the columns before the score, and the rows. A user's come together, the best first."""
    if not scorer.signature.choices:
        problem = f"model {quote(scorer.signature.model)} scores the rows that it is given, and chooses no items."
        raise ConfigError(f"{problem}\nUse predict, on a row for each candidate.")
    if not isinstance(top, int) or not 1 <= top <= MOST:
        raise ConfigError(f"top is a whole number from 1 to {MOST:,}, and not {quote(top)}.")
    queries, users = _queries(scorer, files, dialect)
    names = ["row" if users is None else "user", "rank", "item"]

    def parts() -> Iterator[Predicted]:
        before = 0
        with scorer.choosing(top) as choose, closing(queries):
            for batch in queries:
                if not before:
                    scorer.warn_of_new_ids(batch)
                ids, scores = choose(batch)
                rows, ranks = np.nonzero(scores > NO_SCORE)
                who = pa.array(before + 1 + rows) if users is None else _own(batch.slot("user").firsts()[rows], users)
                columns = who, pa.array(ranks + 1), _own(ids[rows, ranks], scorer.item_names)
                yield Predicted(scores[rows, ranks][:, None], dict(zip(names, columns, strict=True)))
                before += len(batch)

    return names, parts()


def _queries(scorer: Scorer, files: Sequence[DataFile], dialect: Dialect) -> tuple[Any, dict[int, str] | None]:
    """Batches without the item, and the names of their users if they have any."""
    if not (log := scorer.signature.log):
        layout = scorer.signature.layout(dialect, scorer.signature.item_slots)
        rows = Source("to choose for", files, layout, batch_size=_ROWS).read(threads=2)
        return (batch for batch, _ in rows), None
    given = {key: value for key, value in asdict(dialect).items() if value is not None}
    dataset = Dataset.model_validate({"name": "to choose for", "data_path": "-", **log, **given})
    files = files if dataset.interactions else [in_encoding(file, dataset.encoding) for file in files]
    if dataset.text:
        return TextRows(dataset, files).queries(), None
    converter = SequenceRows(dataset, ())
    return converter.queries(files), spelt(converter.spellings(files, "user")) if "user" in converter.outputs else None


def _own(ids: NDArray[np.int64], names: Any) -> Any:
    """Numbers if all ids are, and otherwise text."""
    if not names:
        return pa.array(ids.view(np.uint64))
    return pa.array([names.get(each) or str(each % 2**64) for each in ids.tolist()], pa.string())
