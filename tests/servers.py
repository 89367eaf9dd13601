"""A real `slotrec serve`, and a client of it."""

import http.client
import json
import subprocess
import tempfile
import time
from contextlib import closing

from support import COMMAND, as_rows


def as_requests(batch):
    """Ids are strings where JSON's readers may round them."""
    sparse = batch.schema.sparse
    return [
        {name: [str(v) if v >= 2**53 else v for v in own] if name in sparse else own for name, own in row.items()}
        for row in as_rows(batch)
    ]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, folder, *flags, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        arguments = [*COMMAND, "serve", str(folder), "--port", "0", "--poll", "0.05", *map(str, flags)]
        self.process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=self._log, text=True, **options)
        url = self.process.stdout.readline()
        assert url.startswith("http://127.0.0.1:"), self.log
        self.port = int(url.rpartition(":")[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=60)
        with self._log:
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=None):
        """The status, the answer and its headers."""
        with self.connection() as connection:
            return ask(connection, path, body, headers)

    def post(self, path, body=None):
        status, answer, _ = self.ask(path, body)
        assert status == 200, answer
        return answer

    get = post

    def predict(self, rows):
        return self.post("/v1/predict", {"rows": rows})["predictions"]

    def wait_for(self, bundle_id):
        eventually(lambda: self.get("/v1/model")["id"] == bundle_id)


def ask(connection, path, body=None, headers=None):
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    text = (response := connection.getresponse()).read().decode()
    return response.status, json.loads(text) if "json" in response.headers["content-type"] else text, response.headers
