"""Partitions as columns, `where` and `sql`."""

import datetime
import logging
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support import names_here, refused, same_weights, write
from support.table_files import FEATURES, dataset_rows, first_ids, one_phase_job, save_table, shop

import slotrec
from slotrec import ConfigError, DataError
from slotrec.data.formats.tabular import parquet


@pytest.fixture(autouse=True)
def _info_logs(caplog):
    caplog.set_level(logging.INFO, "slotrec")


def table(rows=120):
    rng = np.random.default_rng(0)
    return {
        "n": list(range(rows)), "click": [0, 1] * (rows // 2),
        "country": rng.choice(np.array(["DE", "FR", "it's", None], object), rows).tolist(),
        "price": [None if n % 9 == 0 else float(price) for n, price in enumerate(rng.integers(200, size=rows) / 8)],
        "shown at": [datetime.datetime(2026, 3, 1) + datetime.timedelta(hours=5 * n) for n in range(rows)],
        "big": [2**60 + n for n in range(rows)], "zip": [f"0{n % 3}100" for n in range(rows)],
        "new": [n % 3 == 0 for n in range(rows)],
    }  # fmt: skip


def test_partition_folders_are_columns():
    for folder in ("hour=07/city=New%20York", "hour=12/city=__HIVE_DEFAULT_PARTITION__"):
        save_table(f"logs/year=2026/month=3/day=1/{folder}/part.csv", {"click": [1]})
    assert first_ids("hour", data_path="logs") == [7, 12]
    assert first_ids("hour", data_path="logs", where="city = 'New York' and date = '2026-03-01'") == [7]
    assert first_ids("hour", data_path="logs", where="city is null") == [12]
    save_table("own/hour=3/part.parquet", {"click": [1], "Hour": [4]})
    assert first_ids("hour", data_path="own") == [4]


def test_small_files_of_different_partitions_keep_their_values():
    for number in range(120):
        write(f"logs/k={number // 40}/{number:03}.csv", "click\n1\n")
    assert first_ids("k", data_path="logs") == [0] * 40 + [1] * 40 + [2] * 40


CONDITIONS = [
    "n < 17", "n between 30 and 41 or n = 99", "17 >= n", "n in (3, 77)", "n not in (3, 77)", "not n > 5",
    "price > 9.5", "price > 9 or price is null",
    "country = 'DE' and n >= 60", "country <> 'it''s'", "country < 'E'",
    "lower(country) like 'd%'", "\"shown at\" < '2026-03-04'", "\"shown at\" >= date '2026-03-20' - interval 1 day",
    "hour(\"shown at\") = 5", "big = 1152921504606847000", "zip = '01100'", "new", "not new and price * 2 > n",
    "N % 7 = 0 -- a comment", "\"shown at\"::date = '2026-03-02'", "n = '5'", "n < 2.5",
]  # fmt: skip


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_where_keeps_the_rows_that_duckdb_keeps_of_the_typed_table(name):
    save_table(name, table(), **({"row_group_size": 16} if "parquet" in name else {}))
    typed = duckdb.from_arrow(pa.table(table()))
    for condition in CONDITIONS:
        expected = [n for (n,) in typed.filter(f"({condition}\n)").project("n").fetchall()]
        assert first_ids("n", data_path=name, where=condition) == expected, condition


def test_where_does_not_read_other_partitions_and_counts_what_it_leaves_out(caplog):
    for day in (12, 13, 14):
        save_table(f"logs/dt=2026-03-{day}/part.parquet", table(10))
    assert len(first_ids("n", data_path="logs", where="dt < '2026-03-14' and n < 4")) == 8
    assert "where left out 22 rows, 10 of them in 1 file of other partitions" in caplog.text
    write("logs/dt=2026-03-14/part.parquet", b"PAR1 damaged")
    assert len(first_ids("n", data_path="logs", where="dt < '2026-03-14'")) == 20
    with refused(DataError, "where leaves out every partition"):
        first_ids("n", data_path="logs", where="dt > '2027-01-01'")
    with refused(DataError, "where leaves out all 20"):
        first_ids("n", data_path="logs", where="dt < '2026-03-14' and n > 100")


def test_where_does_not_read_row_groups_that_it_rules_out(caplog):
    save_table("rows.parquet", table(), row_group_size=10, compression="none")
    column = parquet.pq.read_metadata("rows.parquet").row_group(5).column(0)
    with Path("rows.parquet").open("r+b") as file:
        file.seek(column.dictionary_page_offset)
        file.write(b"\xff" * column.total_compressed_size)
    assert first_ids("n", data_path="rows.parquet", where="n >= 115 and click = 1") == [115, 117, 119]
    assert "where left out 117 rows" in caplog.text
    with refused(DataError, "rows.parquet"):
        first_ids("n", data_path="rows.parquet")


def test_where_refuses_a_column_whose_type_in_the_footer_is_damaged():
    save_table("rows.parquet", table(), row_group_size=10)
    data = Path("rows.parquet").read_bytes()
    damaged, changed = re.subn(rb"\x1c\x15\x04(?=\x19.{2,5}\x19\x18\x01n)", b"\x1c\x15\x0c", data, flags=re.DOTALL)
    Path("rows.parquet").write_bytes(damaged)  # each row group now calls n's INT64 a BYTE_ARRAY
    assert changed
    with refused(DataError, "rows.parquet", "damaged"):
        first_ids("n", data_path="rows.parquet", where="n >= 115")


def test_a_cell_that_a_condition_cannot_read_is_a_bad_line_unless_the_row_fails_anyway():
    write("rows.csv", "n,price,click\n1,3,0\n2,cheap,1\n3,4,1\n")
    with refused(DataError, "rows.csv:3", '"cheap"'):
        first_ids("n", data_path="rows.csv", where="price > 1")
    assert first_ids("n", data_path="rows.csv", where="price > 1 and n <> 2") == [1, 3]


def test_conditions_read_cells_as_features_do():
    write("rows.csv", "n;price;at;click\n1;1.234,5;25.03.2026;0\n2;NA;26.03.2026;1\n3; 7,25 ;27.03.2026 10:00;1\n")
    assert first_ids("n", data_path="rows.csv", where="price > 7") == [1, 3]
    assert first_ids("n", data_path="rows.csv", where="\"at\" > '2026-03-26'") == [3]


@pytest.mark.parametrize(
    ("condition", "phrases"),
    [
        ("n <", ["syntax error"]),
        ("country = DE", ['no column "DE"', "single quotes"]),
        ("contry = 'DE'", ['"country"']),
        ("no_such(n)", ["no_such"]),
        ("sum(n) > 1", ["where"]),
        ("random() < 0.5", ["could not be resumed", "hash("]),
        ('"shown at" > now()', ["could not be resumed"]),
        ('"shown at" > current_date', ["could not be resumed"]),
        ("n in (select n from 'other.csv')", ["one row's columns"]),
        ("exists (from read_text('other.csv'))", ["one row's columns"]),
        ("true); copy (select 1) to 'written.csv'; select (1", ["one statement"]),
        ("true) union select (1", ["where"]),
    ],
)
def test_a_bad_condition_is_refused(condition, phrases):
    save_table("rows.csv", table())
    write("other.csv", "n\n1\n")
    with refused(slotrec.SlotrecError, "where", *phrases):
        first_ids("n", data_path="rows.csv", where=condition)
    assert names_here() == ["other.csv", "rows.csv"]


def test_datasets_on_the_same_files_are_checked_for_shared_rows(caplog):
    save_table("rows.csv", table())
    job = one_phase_job(
        {"data_path": "rows.csv", "features": {"zip": None}, "where": "n < 100"}, "fm", validation="valid"
    )
    job["dataset"].append({"name": "valid", "where": "n >= 100"})
    assert [each.rows for each in slotrec.run(job)] == [100, 20] and "too good" not in caplog.text
    slotrec.run(job, {"dataset.valid.where": "n >= 90"})
    assert "10 rows in 1 file" in caplog.text


def test_where_selects_the_events_of_a_log():
    write("events.csv", "user,item,kind\n" + "".join(f"{n % 4},{n},{['buy', 'view'][n % 3 > 0]}\n" for n in range(48)))
    dataset = {"data_path": "events.csv", "label": None, "interactions": {"ties": "file"}, "where": "kind = 'buy'"}
    assert slotrec.run(one_phase_job(dataset, "gru4rec"))[0].rows == 16 - 4


def test_a_query_joins_and_aggregates_files_of_any_format():
    save_table("logs/dt=2026-03-01/a.parquet", {"id": [1, 2], "user": [7, 8]})
    save_table("logs/dt=2026-03-02/a.parquet", {"id": [3], "user": [7]})
    write("clicks.csv", "Clicks of March\n\nid;seconds\n3;1,5\n3;2\n")
    query = """
        with clicked as (select id, sum(seconds) as seconds from read_csv('clicks.csv') group by id)
        select id, day(dt) as day, count(*) over (partition by user) as shown, coalesce(seconds, 0) > 3 as click
        from data left join clicked using (id) order by id desc"""
    rows = dataset_rows(data_path="logs", sql=query, features=dict.fromkeys(["id", "day", "shown"]))
    assert [(row["click"], *row["id"], *row["day"], *row["shown"]) for row in rows] == [
        (1, 3, 2, 2), (0, 2, 1, 1), (0, 1, 1, 2),
    ]  # fmt: skip
    assert first_ids("id", sql="select id, 1 as click from 'logs/*/*.parquet'", where="id > 1") == [2, 3]


@pytest.mark.parametrize(
    ("query", "phrases"),
    [
        ("copy (select 1) to 'written.csv'", ["only select"]),
        ("install httpfs", ["only select"]),
        ("select 1; select 2", ["one statement"]),
        ("select * from read_text('rows.csv')", ["disabled"]),
        ("select * from glob('*')", ["disabled"]),
        ("select * from query('from read_csv(''rows.csv'')')", ["disabled"]),
        ("select * from read_csv('rows.csv', header = false)", ["only one path"]),
        ("select * from 'rows.csv' where random() < 0.5", ["could not be resumed"]),
        ("select * from 'rows.csv' using sample 10", ["could not be resumed"]),
        ("select nn from 'rows.csv'", ["nn"]),
        ("select * from 'absent.csv'", ["absent.csv"]),
        ("select * from 'bad.csv'", ["bad.csv:3"]),
    ],
)
def test_a_bad_query_is_refused(query, phrases):
    save_table("rows.csv", table())
    write("bad.csv", "n,click\n1,1\n2,1,1\n3,0\n")
    with refused((ConfigError, DataError), *phrases):
        first_ids("n", sql=query)
    assert names_here() == ["bad.csv", "rows.csv"]


@pytest.mark.parametrize("keys", [{"where": "item % 3 > 0"}, {"sql": "select distinct * from data where item % 3 > 0"}])
def test_resuming_is_exact(keys):
    save_table("rows.csv", shop(2000))
    job = one_phase_job({"data_path": "rows.csv", "features": FEATURES, **keys}, epochs=2, save_step_interval=10)
    slotrec.run(job)
    shutil.move("ck", "whole")
    shutil.copytree("whole/steps/epoch_0_batch_10", "ck/steps/epoch_0_batch_10")
    slotrec.run(job, resume=True)
    assert same_weights("ck/1", "whole/1")


def test_constants_that_would_match_nothing(caplog):
    write("rows.csv", "n,user,country,click\n1,1007.0,DE,1\n2,8.0,NA,0\n")
    assert first_ids("n", data_path="rows.csv", where="user = '1007'") == [1]
    assert first_ids("n", data_path="rows.csv", where="country in ('NA', 'DE')") == [1]
    assert 'a cell that holds "NA" is missing' in caplog.text
    with pytest.raises(ConfigError, match="Write '2026-03-14'"):
        first_ids("n", data_path="rows.csv", where="n < 2026-03-14")


def test_a_query_takes_nan_for_missing():
    save_table("rows.parquet", {"n": [1, 2], "price": [float("nan"), 3.0], "click": [0, 1]})
    assert first_ids("n", sql="from 'rows.parquet' where price > 2") == [2]
