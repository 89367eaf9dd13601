"""Starting the server: one listening socket, and one or more uvicorn workers on it."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits
from uvicorn.supervisors import Multiprocess

from slotrec.core import ConfigError, SlotrecError
from slotrec.core.cpu_count import usable_cores
from slotrec.core.messages import plural, printable, quote
from slotrec.io.paths import RemotePath, as_path
from slotrec.server.admission import is_loopback
from slotrec.server.app import Application
from slotrec.server.connections import LimitedProtocol
from slotrec.server.mirror import BundleMirror
from slotrec.server.settings import ServerSettings

log = logging.getLogger("slotrec")

_SHUTDOWN_SECONDS, _IDLE_SECONDS, _BACKLOG = 15, 75, 1024
_RETRY_SECONDS = 2.0


class _WorkerSupervisor(Multiprocess):
    """Uvicorn's supervisor, changed to replace a dead worker without waiting for a health check to time out."""

    def keep_subprocess_alive(self) -> None:
        # Uvicorn keeps both ends of a worker's pipe open, and so would not see the pipe close when the worker dies.
        for worker in self.processes:
            with suppress(AttributeError):  # the pipe is not part of uvicorn's API
                worker.child_conn.close()
        super().keep_subprocess_alive()


def serve(
    bundles: str, host: str, port: int, workers: int, token: str | None, no_auth: bool,
    tls: tuple[Path, Path | None] | None, start_logging: Callable[[], None], **limits: Any,
) -> None:  # fmt: skip
    """Serve until SIGINT or SIGTERM, and then finish the requests in progress. `limits` go to `ServerSettings`.

    `tls` has the files of the certificate and of its key.
    """
    if tls:
        _check_certificate(*tls)
    listener = _listen(host, port, allows_public=bool(token or no_auth))
    with listener, tempfile.TemporaryDirectory(prefix="slotrec-serve-") as shared, ExitStack() as stack:
        threads, path = max(usable_cores() // workers, 1), as_path(bundles)
        if isinstance(path, RemotePath):
            path = stack.enter_context(_mirrored(path, Path(shared, "bundles"), limits["poll_seconds"]))
        settings = ServerSettings(
            path=path, threads=threads, token=token, checks_host=not no_auth, metrics_folder=Path(shared), **limits
        )
        gc.freeze()  # the modules' objects live to the end, and would prolong the collection after each swap
        app: Any = Application(settings)  # also with several workers, so that a bad bundle is reported once
        if workers > 1:
            app = partial(_make_worker_app, settings, start_logging)
            gc.collect()  # or this process would keep the first bundle mapped
        config = uvicorn.Config(
            app, factory=workers > 1, workers=workers, log_level="error", access_log=False, http=LimitedProtocol,
            ws="none", server_header=False, proxy_headers=False, backlog=_BACKLOG, timeout_keep_alive=_IDLE_SECONDS,
            timeout_worker_healthcheck=60, timeout_graceful_shutdown=_SHUTDOWN_SECONDS, interface="asgi3",
            ssl_certfile=tls and tls[0], ssl_keyfile=tls and tls[1],
        )  # fmt: skip
        name, port = listener.getsockname()[:2]
        url = f"http{'s' * bool(tls)}://{f'[{name}]' if ':' in name else name}:{port}"
        log.info("Serving %s with %s. %s/docs describes it.", printable(bundles), plural(workers, "worker"), url)
        print(url, flush=True)
        if workers > 1:
            return _WorkerSupervisor(config, sockets=[listener]).run()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises the signal again once it has ended
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _check_certificate(certificate: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = "they are not a certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        files = " and ".join(printable(str(each)) for each in (certificate, key) if each)
        raise ConfigError(f"{files}: {cause}.\nGive --tls-cert and --tls-key PEM files, without a password.") from None


@contextmanager
def _mirrored(remote: RemotePath, local: Path, poll_seconds: float) -> Iterator[Path]:
    local.mkdir()
    mirror, ended = BundleMirror(remote, local), threading.Event()
    threading.Thread(target=mirror.watch, args=(poll_seconds, ended), daemon=True).start()
    try:
        yield local
    finally:
        ended.set()


def _make_worker_app(settings: ServerSettings, start_logging: Callable[[], None]) -> Any:
    """Build a worker's application. A replacement worker that finds no bundle waits for one while the others serve."""
    start_logging()
    gc.freeze()  # as in `serve`
    threadpool_limits(settings.threads, "blas")  # whose idle threads would spin on the other workers' cores
    parent, warned = multiprocessing.parent_process(), False
    # Uvicorn's handlers only set a flag, which this loop cannot see.
    handlers = {each: signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGTERM)}
    while parent and parent.is_alive():
        try:
            app = Application(settings)
            for each, handler in handlers.items():
                signal.signal(each, handler)
            return app
        except SlotrecError as error:
            if not warned:
                log.warning("a worker waits for a bundle. %s", error)
            warned = True
        parent.join(max(settings.poll_seconds, _RETRY_SECONDS))
    raise SystemExit


def _listen(host: str, port: int, allows_public: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {quote(host)} is not a local address. Give one such as 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (allows_public or is_loopback(str(address[0]))):
        advice = "Set SLOTREC_TOKEN, or name a --token-file; or, to let anyone in, add --no-auth."
        raise ConfigError(f"--host {printable(host)} is open to other machines.\n{advice}")
    dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=dual_stack)
    except OSError as error:
        problem = f"{address[0]!s} port {port}: {os.strerror(error.errno or 0)}"
        raise ConfigError(f"{problem}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
