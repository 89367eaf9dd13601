"""The manual's commands, run as they are written there."""

import json
import logging
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyarrow.csv
import pytest
import typer
from support import click_job, click_lines, invoke, write
from support.manual import MANUAL, blocks
from support.servers import Server, ThreadServer, eventually
from support.table_files import as_csv, shop
from typer.testing import CliRunner

import slotrec
from slotrec.cli import app


def commands_of(block):
    """Split a block of shell commands into each command's words."""
    lines = (part for line in block.replace("\\\n", " ").splitlines() for part in line.split(" && "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


class Shell:
    """`serve` gets a process and a free port. The other commands of slotrec's run in this process."""

    def __init__(self, stack):
        self._stack, self.server = stack, None

    def __call__(self, *blocks):
        """What each command prints."""
        return [self._run(*words) for block in blocks for words in commands_of(block)]

    def _run(self, program, *arguments):
        if program == "curl":
            if not shutil.which("curl"):
                pytest.skip("curl is absent")
            own = [word.replace("localhost:8000", f"127.0.0.1:{self.server.port}") for word in arguments]
            done = subprocess.run(["curl", "--noproxy", "*", "--fail", *own], capture_output=True, check=True)
            return json.loads(done.stdout)
        if program == "python":
            return subprocess.run([sys.executable, *arguments], check=True)
        assert program == "slotrec"
        if arguments[0] == "serve":
            self.server = self._stack.enter_context(Server(*(word for word in arguments[1:] if word != "&")))
            return self.server.get("/healthz")
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout


@pytest.fixture
def shell(monkeypatch):
    log = logging.getLogger("slotrec")
    for name in ("handlers", "propagate"):  # which the commands set
        monkeypatch.setattr(log, name, getattr(log, name))
    with ExitStack() as stack:
        yield Shell(stack)


def last_auc(printed):
    return float(re.findall(r" auc=(\S+)", printed)[-1])


def write_tables():
    for name, rows in (("train", 600), ("test", 300), ("new", 5)):
        write(f"{name}.csv", as_csv(shop(rows, rows) | {"id": list(range(rows))}))


@pytest.mark.slow
def test_the_tutorial(shell):
    exec(blocks("tutorial", "python")[0], {})
    _, checked, trained, compared, evaluated, *_, predicted, ranked = shell(*blocks("tutorial", "sh"))
    assert "user: categorical" in Path("job.yaml").read_text() and "can be read" in checked
    assert last_auc(trained) > 0.78 and f"{last_auc(trained):.4f} [" in evaluated and "jazz" in evaluated
    assert re.search(r"linear \(baseline\) +0\.5", compared) and Path("job.tuned.yaml").exists()
    assert Path("scores.csv").read_text().splitlines()[0] == "user,genre,prediction"
    assert "Calibration" in Path("report.html").read_text()
    assert predicted["predictions"][0] > 0.7 and [each["index"] for each in ranked["results"]] == [1]


@pytest.mark.slow
def test_from_daily_logs_to_a_ranking_server(shell):
    exec(blocks("click-logs", "python")[0], {})
    _, trained, checked, *_, ranked, predicted, _ = shell(*blocks("click-logs", "sh"))
    assert max(map(float, re.findall(r"val: auc=(\S+)", trained))) > 0.72
    assert "[55,000 rows" in trained and Path("model/validated").is_dir()
    assert int(re.search(r"([0-9,]+) rows", checked)[1].replace(",", "")) == pytest.approx(30_000 * 14 / 19, rel=0.05)
    assert [each["index"] % 4 for each in ranked["results"]] == [1] * 10
    stored, overruled = predicted["predictions"]
    assert stored > 2 * overruled
    batch = pyarrow.csv.read_csv("scores.csv")[:1000]
    served = shell.server.predict(batch.drop(["prediction"]).to_pylist())
    assert served == pytest.approx(batch["prediction"].to_pylist(), abs=1e-5)
    assert shell.server.ask("/v1/predict", {"rows": [{"item_id": 1}]})[0] == 422
    assert slotrec.run(write("joins.yaml", blocks("joins", "yaml")[0]))[0].rows == 70_000


@pytest.mark.slow
def test_from_a_log_of_events_to_lists(shell):
    exec(blocks("event-logs", "python")[0], {})
    _, trained, _, _, similar, _, _, customer, visitor = shell(*blocks("event-logs", "sh"))
    ndcg = dict(re.findall(r"^(two_stage|popular) \D*([.0-9]+)", trained.split("\n\n")[1], re.MULTILINE))
    assert float(ndcg["two_stage"]) > 2 * float(ndcg["popular"]) and "last_days: 14" in Path("job.yaml").read_text()
    lists, cheap = (pyarrow.csv.read_csv(name).to_pylist() for name in ("lists.csv", "cheap.csv"))
    assert len(lists) == len(cheap) == 5000 and all(2 + row["item"] % 17 < 10 for row in cheap)
    assert similar.count(",tea no. ") == 3
    assert [int(each["item"]) for each in customer["results"]] == [row["item"] for row in lists if row["user"] == 7]
    assert all(each["title"].startswith("jam") for each in visitor["results"])
    assert slotrec.load("model").evaluation["ndcg@10"] == pytest.approx(float(ndcg["two_stage"]), abs=1e-4)


@pytest.mark.slow
def test_a_month_of_daily_training(shell):
    write("days.py", blocks("daily-month", "python")[0])
    printed, served = [], []
    for block in blocks("daily-month", "sh"):
        for line in block.splitlines():
            if line.endswith("# fails"):
                done = invoke(*commands_of(line)[0][1:])
                assert done.returncode == 1
                printed.append(done.stderr)
            else:
                printed += [each for each in shell(line) if isinstance(each, str)]
        served.append(max(Path("bundles").glob("2*")))
        expected = pytest.approx(slotrec.load(served[-1]).predict(rows := [{"user_id": 1, "item_id": 4, "price": 9}]))
        eventually(lambda rows=rows, expected=expected: shell.server.predict(rows) == expected)
    _, _, broken, _, cents, drift, _, _, _, rolled_back, later, mended, last, _ = printed
    assert [path.name[-2:] for path in served] == ["14", "21", "24", "28", "31"]
    assert "has a rate of 0.00%" in broken and '"price' in cents and drift.splitlines()[3].startswith("price")
    assert rolled_back.count("rolled back") == 3 and re.search("20260321 .* served", rolled_back)
    assert "20260324" not in later and "20260324" in mended and len(re.findall(r"\d +trained ", last)) == 31
    assert "Predicted and actual rate" in Path("report.html").read_text()


def test_the_commands_for_conversions(shell):
    rows = shop(200) | {"position": [1, 2] * 100}
    write(
        "train.csv", as_csv(rows | {"conversion": [n % 2 if click else None for n, click in enumerate(rows["click"])]})
    )
    write("new.csv", "user,item\nu1,3\n")
    write("job.yaml", blocks("conversions", "yaml")[0])
    header, line = shell(blocks("conversions", "sh")[0])[-1].split()
    click, both, cvr = map(float, line.split(","))
    assert header == "prediction_click,prediction_conversion,cvr" and both == pytest.approx(click * cvr, abs=1e-5)
    shell("slotrec export model --out bundle")
    with ThreadServer("bundle") as server:
        results = server.post("/v1/rank", json.loads(blocks("conversions", "json")[0]))["results"]
    assert (results[1]["index"], results[1]["score"]) == (0, pytest.approx(click * cvr**0.5 * 0.4, abs=1e-5))


def test_the_readme(shell):
    """Installing is for .ci/run and the tests of a release, and the demo has a test with a terminal."""
    tables, _, slots, serving = (block for block in blocks("README", "sh") if not block.startswith("pip "))
    others = [words for block in blocks("README", "sh") if block.startswith("pip ") for words in commands_of(block)]
    assert {" ".join(words) for words in others if words[0] != "pip"} <= {"slotrec demo", "pytest"}
    write_tables()
    *_, predictions = shell(tables)
    assert len(predictions.splitlines()) == 1 + 5
    assert shell(*re.findall(r"`(slotrec report .*?)`", MANUAL["README"].read_text())) == ["report.html\n"]
    write("job.yaml", blocks("README", "yaml")[0])
    write("train.txt", blocks("README", "text")[0] + click_lines(3000))
    write("test.txt", click_lines(300, 1))
    checked, trained = shell(slots)
    assert "3,001 rows" in checked and "test/test epoch 1" in trained
    shell(serving)
    assert 0 < shell.server.predict([{"user": 77, "item": 1203, "tag": [3, 12], "price": 0.25}])[0] < 1


def test_the_readmes_recommender(shell):
    shoppers = range(60)
    events = (f"{user},{(user + 3 * day) % 40},2026-01-{day:02}\n" for user in shoppers for day in range(1, 13))
    write("events.csv", "user,item,time\n" + "".join(events))
    write("items.csv", "item,title\n" + "".join(f"{item},tea no. {item}\n" for item in range(40)))
    (block,) = (block for block in blocks("README", "sh") if "events.csv" in block)
    _, trained, lists = shell(block)
    assert "popular" in trained and len(lists.splitlines()) == 1 + 10 * len(shoppers)


def test_the_commands_for_a_table_and_its_bundle(shell):
    write_tables()
    shell(blocks("init", "sh")[0])
    _, predictions, health = shell(blocks("bundles", "sh")[0])
    from_checkpoint = [float(line.split(",")[1]) for line in Path("scores.csv").read_text().split()[1:]]
    assert list(map(float, predictions.split()[1:])) == pytest.approx(from_checkpoint, abs=1e-5)
    assert health == {"status": "ok"}


def test_the_commands_for_records(shell):
    click_job()
    _, trained = shell(*blocks("recordio", "sh"))
    assert "[600 rows" in trained and "[300 rows" in trained


@pytest.mark.parametrize("page", [page for page in MANUAL if "\nslotrec " in "\n".join(["", *blocks(page, "sh")])])
def test_every_command_that_a_page_shows_is_understood(page):
    for program, *words in (words for block in blocks(page, "sh") for words in commands_of(block)):
        if program == "slotrec":
            command = typer.main.get_command(app)
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            assert command.make_context("slotrec", [word for word in words if word != "&"]).args == []
