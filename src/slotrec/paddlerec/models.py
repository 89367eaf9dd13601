"""A PaddleRec config names a file of Paddle code. If that is stock, its folder tells which built-in model is meant."""

import hashlib
import io
import re
import tokenize
from pathlib import Path

from slotrec.models.catalog import BUILT_IN
from slotrec.paddlerec.fingerprints import STOCK
from slotrec.training import ModelChoice

_PADDLE_IMPORT = re.compile(rb"^(\xef\xbb\xbf)?\s*(import|from)\s+(paddle|paddlerec|fleetrec)\b", re.MULTILINE)
_NEWER = ("dygraph_model.py", "static_model.py")

# Every model folder of 1.8.5, and of 2.x those whose data a user may want to check.
ZOO = frozenset(
    [
        "afm",
        "autoint",
        "bst",
        "dcn",
        "dcn_v2",
        "deep_crossing",
        "deepfm",
        "dien",
        "din",
        "dlrm",
        "dnn",
        "dssm",
        "esmm",
        "fasttext",
        "ffm",
        "fgcnn",
        "fibinet",
        "flen",
        "fm",
        "fnn",
        "gnn",
        "gru4rec",
        "listwise",
        "logistic_regression",
        "look-alike_recall",
        "match-pyramid",
        "mind",
        "mmoe",
        "multiview-simnet",
        "ncf",
        "nfm",
        "ple",
        "pnn",
        "rank",
        "recall",
        "share-bottom",
        "ssr",
        "tagspace",
        "tdm",
        "textcnn",
        "textcnn_pretrain",
        "wide_deep",
        "word2vec",
        "xdeepfm",
        "youtube_dnn",
    ]
)


def is_paddle_code(path: Path) -> bool:
    return _PADDLE_IMPORT.search(path.read_bytes()) is not None


def namesake(path: Path) -> str | None:
    """The PaddleRec model that a path stands for, built in or not."""
    name = path.absolute().resolve().parent.name.lower()
    return name if name in ZOO and path.name in ("model.py", *_NEWER, "fm_model.py") else None


def stock_model(path: Path) -> ModelChoice | None:
    """The originals keep one table for all slots, and in 1.8.5 those on feat_idx sum their loss over the batch."""
    if (name := namesake(path)) not in BUILT_IN or path.name == "fm_model.py":
        return None
    summed = path.name not in _NEWER and name != "dnn"
    return ModelChoice(name, BUILT_IN[name], {"share_ids": True}, "sum" if summed else "mean")


def changed_file(path: Path, name: str) -> Path | None:
    """The first of a model's files that exists and is not one that PaddleRec released. 2.x has its layers in net.py."""
    files = list(map(path.with_name, (*_NEWER, "net.py"))) if path.name in _NEWER else [path]
    return next((file for file in files if file.is_file() and fingerprint(file) not in STOCK.get(name, ())), None)


def fingerprint(path: Path) -> str:
    """A digest of the code that comments, blank lines, line ends and line breaks within brackets do not change."""
    text = b"\n".join(path.read_bytes().splitlines()).decode("utf-8-sig", errors="replace") + "\n"
    layout = {tokenize.COMMENT: "", tokenize.NL: "", tokenize.NEWLINE: ";", tokenize.INDENT: "{", tokenize.DEDENT: "}"}
    try:
        tokens = [
            layout.get(token.type, token.string) for token in tokenize.generate_tokens(io.StringIO(text).readline)
        ]
    except (tokenize.TokenError, SyntaxError):
        return ""
    return hashlib.sha256("".join("".join(tokens).split()).encode()).hexdigest()[:16]
