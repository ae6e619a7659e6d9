"""Reads Fashion-MNIST from where Debian's dataset-fashion-mnist puts it, or from $FASHION_MNIST."""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(split, count=None):
    """The first `count` images of "train" or "t10k" as float32[n, 784], and their labels."""
    with gzip.open(FOLDER / f"{split}-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)[:count]
    with gzip.open(FOLDER / f"{split}-images-idx3-ubyte.gz") as file:
        pixels = np.frombuffer(file.read(16 + 784 * len(labels)), np.uint8, offset=16)
    return pixels.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)
