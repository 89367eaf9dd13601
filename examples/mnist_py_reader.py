"""Digits through `py_reader`: a thread pushes batches, and a plain PyTorch loop reads them until EOF.

    python examples/mnist_py_reader.py [FOLDER] [--epochs N] [--device cuda]

FOLDER holds MNIST's four idx files, gzipped or not. Without it the digits are generated.
"""

import argparse
import gzip
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from slotrec import reader as R

Digits = tuple[np.ndarray, np.ndarray]

# The lit bars of a seven-segment display, and each bar's rows and columns.
GLYPHS = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]
BARS = {
    "a": np.s_[4:7, 8:20], "b": np.s_[4:15, 17:20], "c": np.s_[13:24, 17:20], "d": np.s_[21:24, 8:20],
    "e": np.s_[13:24, 8:11], "f": np.s_[4:15, 8:11], "g": np.s_[13:16, 8:20],
}  # fmt: skip


def generated(count: int, seed: int) -> Digits:
    rng, glyphs = np.random.default_rng(seed), np.zeros((10, 28, 28))
    for glyph, bars in zip(glyphs, GLYPHS, strict=True):
        for bar in bars:
            glyph[BARS[bar]] = 255
    labels = rng.integers(10, size=count)
    moved = np.stack([np.roll(glyphs[label], rng.integers(-2, 3, 2), (0, 1)) for label in labels])
    return (moved + rng.normal(0, 40, moved.shape)).clip(0, 255).reshape(count, 784), labels


def idx_values(folder: Path, name: str, header: int) -> np.ndarray:
    path = next(folder.glob(f"{name}*ubyte*"), None) or sys.exit(f"{folder} has no {name}-idx*-ubyte file of MNIST.")
    content = path.read_bytes()
    return np.frombuffer(gzip.decompress(content) if path.suffix == ".gz" else content, np.uint8, offset=header)


def mnist(folder: Path, part: str) -> Digits:
    return idx_values(folder, f"{part}-images", 16).reshape(-1, 784), idx_values(folder, f"{part}-labels", 8)


def samples_of(digits: Digits) -> Callable[[], Iterator[tuple[np.ndarray, int]]]:
    return lambda: zip(digits[0].astype(np.float32) / 255, digits[1], strict=True)


def open_queue(name: str, batches: R.Reader, device: str) -> Callable[[], R.Reader]:
    """A function that starts a thread on one pass, and returns the reader at the queue's other end."""
    reader, queue = R.py_reader(capacity=10, shapes=[[-1, 784], [-1, 1]], dtypes=["float32", "int64"], name=name)
    reader = R.double_buffer(reader, device)
    feeder = R.DataFeeder([R.data("image", [784], "float32"), R.data("label", [1], "int64")])

    def push() -> None:
        with queue:  # closes it at the end, or hands an error to the reader
            for batch in batches():
                if not queue.push(R.LoDTensorArray(feeder.feed(batch).values())):
                    break

    def start() -> R.Reader:
        threading.Thread(target=push, daemon=True).start()
        return reader

    return start


def run_epoch(network: nn.Module, reader: R.Reader, optimizer: torch.optim.Optimizer | None) -> tuple[int, float]:
    """The number of images, and the share that were told right."""
    network.train(optimizer is not None)
    seen = right = 0
    try:
        while True:
            image, label = R.read_file(reader)
            with torch.set_grad_enabled(network.training):
                logits = network(image)
            if optimizer:
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, label[:, 0]).backward()
                optimizer.step()
            seen, right = seen + len(label), right + int((logits.argmax(1) == label[:, 0]).sum())
    except R.EOFException:
        reader.reset()
    return seen, right / seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    train = mnist(args.folder, "train") if args.folder else generated(6000, 0)
    test = mnist(args.folder, "t10k") if args.folder else generated(1000, 1)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the layers are small, and the feeding thread needs a core
    network = nn.Sequential(
        *(layer for width in (784, 100) for layer in (nn.Linear(width, 100), nn.Tanh(), nn.Dropout(0.2))),
        nn.Linear(100, 10),
    ).to(args.device)
    optimizer = torch.optim.Adam(network.parameters(), 0.002)
    start_train = open_queue("train", R.batch(R.shuffle(samples_of(train), 8192, seed=0), 64), args.device)
    start_test = open_queue("test", R.batch(samples_of(test), 512), args.device)
    for epoch in range(args.epochs):
        images, _ = run_epoch(network, start_train(), optimizer)
        _, accuracy = run_epoch(network, start_test(), None)
        print(f"epoch {epoch}: {images:,} training images, test accuracy {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    main()
