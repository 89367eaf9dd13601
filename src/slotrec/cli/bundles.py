"""The commands `slotrec export`, `serve`, `prune` and `events`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slotrec.cli.options import ModelFileOption
from slotrec.cli.output import start_logging
from slotrec.cli.predictions import check_out
from slotrec.core import ConfigError
from slotrec.core.messages import plural, printable
from slotrec.io.streams import decode

log = logging.getLogger("slotrec")

TOKEN = "SLOTREC_TOKEN"

_Bundles = Annotated[str, Argument(metavar="DIR", help="A bundle, or a folder of them, here or on S3.")]
_Store = Annotated[
    str | None,
    Option(metavar="FILE|URL", envvar="SLOTREC_STORE", help="A recommender's posted events. Default: DIR.store."),
]


def export(
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="A checkpoint, their folder, or the job's config.")],
    out: Annotated[str, Option(metavar="DIR", help="A new folder, or a bundle to replace.")],
    precision: Annotated[str | None, Option(metavar="fp32|fp16|int8", help="The embeddings' number type.")] = None,
    base: Annotated[str | None, Option(metavar="DIR", help="Write a delta on this bundle.")] = None,
    single_file: Annotated[bool, Option("--single-file", help="One ONNX file, lookups included.")] = False,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Labelled rows to test rounding on.")] = None,
    model: ModelFileOption = None,
    join: Annotated[list[str] | None, Option(metavar="FILE", help="Newer rows for a side table.")] = None,
    dense: Annotated[str | None, Option(metavar="fp32|int8", help="The dense layers' number type.")] = None,
    approximate: Annotated[
        bool | None, Option("--approximate/--exact", help="Index the items. Default: from 100,000 items.")
    ] = None,
) -> None:
    """Write a bundle that scores raw rows without torch."""
    if not out:
        raise ConfigError("--out is empty. Name a folder.")
    from slotrec.api.loading import saved_recommender

    if recommender := saved_recommender(checkpoint):
        if precision or base or single_file or data or model or join or dense:
            raise ConfigError("a recommender is exported whole, and takes only --out, --approximate and --exact.")
        from slotrec.api.lists.commands import export_recommender

        return export_recommender(recommender, out, approximate)
    from slotrec.api.exports import export

    for line in export(checkpoint, out, precision, base, single_file, data, model, join or (), dense, approximate):
        print(printable(line))


def serve(
    folder: _Bundles,
    host: Annotated[str, Option(metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8000,
    workers: Annotated[int, Option(min=1, max=256, metavar="N", help="Worker processes.")] = 1,
    token_file: Annotated[Path | None, Option(metavar="FILE", help=f"The bearer token; or set {TOKEN}.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Accept requests from anyone, without a token.")] = False,
    max_body: Annotated[int, Option(min=1, max=1 << 30, metavar="BYTES", help="Largest request body.")] = 4 << 20,
    max_rows: Annotated[int, Option(min=1, metavar="N", help="Most rows in a request.")] = 4096,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Most requests queued in a worker.")] = 64,
    poll: Annotated[float, Option(min=0.05, max=86400, metavar="SECONDS", help="How often to check DIR.")] = 1.0,
    strict: Annotated[bool, Option("--strict", help="Refuse rows that omit a field that training had.")] = False,
    store: _Store = None,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key, unless that file has it.")] = None,
    log_requests: Annotated[Path | None, Option(metavar="DIR", help="Write scored rows there, as Parquet.")] = None,
    sample: Annotated[float, Option(min=0, max=1, metavar="RATE", help="The share of the rows to log.")] = 1.0,
    max_log: Annotated[int, Option(min=1, metavar="MB", help="The most that the log's folder may hold.")] = 1000,
    second: Annotated[Path | None, Option(metavar="DIR", help="Other bundles, to try as a shadow.")] = None,
    share: Annotated[
        float | None, Option(min=0, max=1, metavar="0..1", help="The share of users that the second bundle answers.")
    ] = None,
    split_by: Annotated[str, Option(metavar="FIELD", help="With --share, the field that names the user.")] = "user",
) -> None:
    """Answer HTTP requests with a bundle, and swap in each newer one."""
    token = _read_token(token_file)
    if token and no_auth:
        raise ConfigError(f"--no-auth conflicts with a token. Leave it out, or leave out --token-file and {TOKEN}.")
    if tls_key and not tls_cert:
        raise ConfigError("--tls-key needs --tls-cert. Add it.")
    from slotrec.api.loading import newest_bundle
    from slotrec.inference.extras import require
    from slotrec.io.paths import is_url, require_writable
    from slotrec.live.opening import check_store, default_store

    if not is_url(folder):
        newest_bundle(folder)
    if second:
        newest_bundle(second)
    elif share is not None:
        raise ConfigError("--share is the share of --second. Add that.")
    if log_requests:
        require_writable(log_requests)
        log_requests.mkdir(parents=True, exist_ok=True)
    if store is not None:
        check_store(store)
    require("uvicorn", "prometheus_client")
    from slotrec.server import launch

    poll = max(0.05, poll)  # NaN passes the option's range check
    limits = {"max_body_bytes": max_body, "max_rows": max_rows, "max_queue": max_queue, "poll_seconds": poll}
    tls = (tls_cert, tls_key) if tls_cert else None
    options: dict[str, Any] = {"strict": strict, "store": store or default_store(folder), **limits}
    options |= {"request_log": log_requests, "sample": sample, "max_log_bytes": max_log * 10**6}
    options |= {"second": second, "share": share, "split_by": split_by}
    launch.serve(folder, host, port, workers, token, no_auth, tls, start_logging, **options)


def prune(
    folder: _Bundles,
    keep: Annotated[int, Option(min=1, metavar="N", help="How many of the newest stay, with their bases.")] = 3,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be deleted.")] = False,
) -> None:
    """Delete the old bundles of a folder."""
    from slotrec.core.errors import explain_os_errors
    from slotrec.inference.listing import delete_bundle, old_bundles
    from slotrec.io.paths import as_path

    with explain_os_errors(ConfigError, f"{printable(folder)} cannot be pruned", "Check the path and its permissions."):
        for path in (old := old_bundles(as_path(folder), keep)):
            print(printable(str(path)))
            if not dry_run:
                delete_bundle(path)
    log.info("%s %s.", "Would delete" if dry_run else "Deleted", plural(len(old), "bundle"))


def events(
    folder: Annotated[str, Argument(metavar="DIR", help="The recommender that is served, or a local copy of it.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="CSV, TSV or Parquet. Default: standard output.")] = None,
    store: _Store = None,
    prune: Annotated[bool, Option("--prune", help="Write nothing; delete what the bundle has from the store.")] = False,
) -> None:
    """Write the events that were posted to a server, as a log to train on."""
    check_out(out, None)
    if prune and out:
        raise ConfigError("--prune writes no file. Leave out --out, or run the command once with each.")
    from slotrec.api.lists import posted

    return posted.prune_store(folder, store) if prune else posted.write_events(folder, store, out)


def _read_token(file: Path | None) -> str | None:
    place = printable(str(file)) if file else TOKEN
    try:
        token = decode(file.read_bytes(), "replace") if file else os.environ.get(TOKEN)
    except OSError as error:
        raise ConfigError(f"--token-file {place}: {error.strerror}. Name a file that holds the token.") from None
    if token is not None and not ((token := token.strip()) and all("!" <= letter <= "~" for letter in token)):
        raise ConfigError(f"{place}: a token is one word of ASCII. Make one with: openssl rand -hex 32")
    return token
