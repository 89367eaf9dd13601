"""Recall and then ranking on MovieLens 100K (GroupLens; not included), and one user's ten titles.

    python examples/movies/recommend.py FOLDER --user 196

FOLDER has u.data, and either GroupLens's u.item and u.user or items.tsv (id, title, year, genres) and users.tsv
(id, age, gender, occupation). The recall model is saved in model/movies.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

import slotrec

CANDIDATES, SHOWN = 100, 10


def read(folder: Path, pattern: str, names: list[str], delimiter: str = "\t") -> pa.Table | None:
    """Its first columns."""
    if (path := next(folder.glob(pattern), None)) is None:
        return None
    reading = csv.ReadOptions(autogenerate_column_names=True, encoding="latin-1" if delimiter == "|" else "utf8")
    table = csv.read_csv(path, reading, csv.ParseOptions(delimiter=delimiter, quote_char=False))
    return table.select(range(len(names))).rename_columns(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--user", type=int, default=196)
    given, about = parser.parse_args(), ["user", "age", "gender", "occupation"]
    ratings = read(given.folder, "u.data*", ["user", "film", "stars", "time"])
    users = read(given.folder, "users.tsv*", about) or read(given.folder, "u.user", about, "|")
    films = read(given.folder, "items.tsv*", ["film", "title", "year", "genres"])
    films = films or read(given.folder, "u.item", ["film", "title"], "|")
    if not (ratings and users and films):
        parser.error(f"{given.folder} lacks the ratings, the users or the films")
    if not (own := ratings.filter(pc.field("user") == given.user)):
        parser.error(f"user {given.user} has rated nothing")

    def described(rows: pa.Table) -> pa.Table:
        return rows.join(users, "user").join(films, "film").sort_by([("user", "ascending"), ("film", "ascending")])

    passes = slotrec.run(Path(__file__).with_name("recall.yaml"), {"workspace": given.folder.resolve()})
    found = max(result.metrics["hr@100"] for result in passes if not result.training)
    print(f"Recall: a held-out film is among the {CANDIDATES} candidates for {found:.0%} of the users.")
    recalled = slotrec.load("model/movies/recall").recommend(own, top=CANDIDATES)

    ranker = slotrec.fit(described(ratings).drop_columns(["title", "time"]), "stars", threshold=4)
    auc = max(result.metrics["auc"] for result in ranker.passes if not result.training)
    print(f"Ranking: AUC {auc:.3f} for 4 stars or more, on held-out ratings.")
    candidates = described(pa.table({"user": recalled["user"].cast("int64"), "film": recalled["item"].cast("int64")}))
    chances = ranker.predict(candidates)

    print(f"For user {given.user}, who has rated {len(own)} films:")
    for rank, row in enumerate(np.argsort(-chances)[:SHOWN].tolist(), 1):
        print(f"{rank:3}. {chances[row]:.0%}  {candidates['title'][row]}")


if __name__ == "__main__":
    main()
