"""`slotrec serve` as a process: its flags, token, overload and workers."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import PROJECT, click_job, invoke, write
from support.clusters import command_lines, descendants, has_mapped, survivors
from support.servers import Server, eventually, metric_samples, slot_rows, table_job, table_rows

import slotrec

pytestmark = pytest.mark.slow

ROWS = table_rows(30, 1)
TOKEN = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    slotrec.run(table_job(folder), {"runner.train.epochs": 1, "runner.train.save_inference_path": str(folder / "out")})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    token_file = write(folder / "token", "\ufeffs3cret\r\n")
    limits = "--max-queue", 2, "--max-body", 3_000_000, "--max-rows", 3000
    with Server(folder / "out", "--token-file", token_file, *limits) as server:
        yield server


def test_overload_is_refused_while_health_is_still_answered(server):
    with ThreadPoolExecutor(12) as pool:
        body = json.dumps({"rows": ROWS * 100}).encode()
        asked = [pool.submit(server.ask, "/v1/predict", body, TOKEN) for _ in range(24)]
        assert server.get("/healthz")
        answers = [each.result() for each in asked]
        assert {(status, headers["Retry-After"]) for status, _, headers in answers} == {(200, None), (503, "1")}
        assert len(server.ask("/v1/predict", {"rows": ROWS}, TOKEN)[1]["predictions"]) == 30


def test_a_token_guards_all_but_health(server):
    for path in ("/v1/model", "/metrics", "/docs", "/openapi.json"):
        headers = ({"Authorization": each} for each in ("", "Bearer s3crét", "bearer s3cret"))
        assert [server.ask(path, None, each)[0] for each in headers] == [401, 401, 200]
    assert server.ask("/v1/predict", {"rows": []})[0] == 401
    assert server.get("/healthz") and "s3cret" not in server.log


def test_the_flags_set_the_limits(server):
    limits = server.ask("/v1/model", None, TOKEN)[1]["limits"]
    assert (limits["body_bytes"], limits["rows"]) == (3_000_000, 3000)


def test_what_cannot_be_served_is_reported_at_once(folder, server):
    for arguments, phrase in (
        ((folder / "out", "--host", "0.0.0.0"), "--no-auth"),
        ((folder / "out",), "in use"),
        ((folder / "ck",), "slotrec export"),
    ):
        done = invoke("serve", *arguments, "--port", server.port)  # which is taken, so nothing can start to listen
        assert done.returncode == 2 and phrase in done.stderr and "Traceback" not in done.stderr


def test_workers_add_up_their_counts_and_a_killed_one_is_replaced():
    slotrec.run(click_job(model="fm", save_inference_path="out"))
    with Server("out", "--workers", 2) as server:
        for _ in range(40):
            server.predict(slot_rows(2))
        eventually(lambda: metric_samples(server)["slotrec_feature_rows_total", "user"] == 80)

        def workers():
            return [own for own, line in command_lines(descendants(server.process.pid)).items() if "spawn_main" in line]

        eventually(lambda: all(has_mapped(own, "table-0") for own in workers()))
        assert not any(has_mapped(own, "libtorch") for own in workers())
        shutil.move("out", "away")
        (victim := workers()[0]).suspend()
        time.sleep(1)  # so that it dies with a health check unanswered, whose limit is a minute
        victim.kill()
        eventually(lambda: "waits for a bundle" in server.log, seconds=45)
        assert len(server.predict(slot_rows(2))) == 2
        shutil.move("away", "out")
        eventually(lambda: sum(has_mapped(own, "table-0") for own in workers()) == 2)
        orphans = workers()
        server.process.kill()
        assert survivors(orphans) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_no_process_keeps_a_replaced_bundle_mapped(folder, workers):
    shutil.copytree(folder / "out/0", "first")
    shutil.copytree(folder / "out/0", "second")
    Path("current").symlink_to("first")
    with Server("current", "--workers", workers) as server:

        def holders(name):
            return sum(has_mapped(own, f"/{name}/") for own in (main, *main.children()))

        main = psutil.Process(server.process.pid)
        eventually(lambda: holders("first") == workers)
        assert server.ask("/v1/predict", {"rows": "none"})[0] == 422
        Path("next").symlink_to("second")
        Path("next").replace("current")
        eventually(lambda: (holders("first"), holders("second")) == (0, workers), seconds=20)


@pytest.mark.parametrize("lists", [False, True])
def test_under_load_with_swaps_no_request_fails_and_memory_stays_level(monkeypatch, lists):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    from soak import soak

    found = soak(seconds=6, swap_seconds=0.3, rows=5000, lists=lists)
    assert found["failed"] == found["wrong"] == 0 and found["requests"] > 100
    assert found["bundles_seen"] >= 4 and found["refused_bundles"] >= 1
    assert found["last_mib"] < 1.15 * found["first_mib"]


def test_huge_headers_are_refused_before_the_token_is_looked_at(server):
    status, answer, _ = server.ask("/healthz", None, {"X-Filler": "x" * (20 << 20)})
    assert (status, "limit of 65536 bytes" in answer["detail"]) == (431, True)
    assert server.ask("/healthz", None, {"X-Filler": "x" * 60_000})[0] == 200


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_a_plain_client_can_read_why_its_large_body_was_refused(server, headers):
    body = b" " * (40 << 20)
    assert [server.ask("/v1/predict", body, own | headers)[0] for own in (TOKEN, {})] == [413, 401]


def test_a_long_id_is_refused(server):
    status, answer, _ = server.ask("/v1/predict", {"rows": [ROWS[0] | {"user": "a" + "\u0301\u0316" * 50_000}]}, TOKEN)
    assert (status, answer["field"], "64 KiB" in answer["detail"]) == (422, "user", True)


def test_silent_connections_are_closed(server):
    starts = b"", b"GET /healthz HTTP/1.1\r\nHost:", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in starts]
        for client, start in zip(clients, starts, strict=True):
            client.sendall(start)
        answer = b""
        while not answer.endswith(b"}"):
            answer += clients[-1].recv(1000)
        clients[-1].sendall(b"G")
        assert [client.recv(1000) for client in clients] == [b""] * 3
