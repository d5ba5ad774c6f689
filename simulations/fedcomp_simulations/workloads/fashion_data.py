"""Finds, downloads and reads Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; Zalando SE, MIT)."""

import gzip
import hashlib
import math
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcomp._output import replacing

from .cache import cache_folder
from .workload import DataError

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
MIRROR = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

# Of the unzipped files: Debian zips the same content differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


@dataclass(frozen=True)
class FashionMnist:
    """28x28 grey images and their classes."""

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]


def load(folder: Path | None = None, *, download: bool = False) -> FashionMnist:
    """Read the IDX files, zipped or not, from ``folder`` or else from the usual places."""
    places = [folder] if folder else [DEBIAN_FOLDER, cache_folder() / "fashion-mnist"]
    for place in places:
        if all(_find(place, name) for name in SHA256):
            return _read_all(place)
    if download:
        for name in SHA256:
            if not _find(places[-1], name):
                _download(name, places[-1])
        return _read_all(places[-1])
    missing = next(name for name in SHA256 if not _find(places[-1], name))
    raise DataError(
        f"Fashion-MNIST was not found: no {missing}[.gz] in {' or '.join(map(str, places))}. "
        "Run `apt install dataset-fashion-mnist`, name a folder of IDX files with --data, "
        "or pass --download to fetch them (30 MB)."
    )


def _find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def _download(name: str, folder: Path) -> None:
    url = f"{MIRROR}/{name}.gz"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            zipped = response.read()
    except OSError as error:
        raise DataError(f"could not download {url}: {error}") from error
    if hashlib.sha256(_unzip(zipped, url)).hexdigest() != SHA256[name]:
        raise DataError(f"{url} does not match its SHA-256 checksum, so it was not kept")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{name}.gz") as partial:
        partial.write_bytes(zipped)


def _unzip(data: bytes, source: object) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{source} is a damaged gzip file: {error}") from error


def _read_all(folder: Path) -> FashionMnist:
    return FashionMnist(*_read_split(folder, "train"), *_read_split(folder, "t10k"))


def _read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    images = _read_idx(folder, f"{split}-images-idx3-ubyte", rank=3)
    labels = _read_idx(folder, f"{split}-labels-idx1-ubyte", rank=1)
    if images.shape != (len(labels), 28, 28) or not len(labels) or labels.max() > 9:
        raise DataError(
            f"the {split} files in {folder} should hold one 28x28 image for each label from 0 "
            f"to 9, but hold images of shape {images.shape} and {len(labels)} labels"
        )
    return images, labels.astype(np.int64)


def _read_idx(folder: Path, name: str, rank: int) -> NDArray[np.uint8]:
    path = _find(folder, name) or folder / name
    data = _unzip(path.read_bytes(), path)
    start = 4 + 4 * rank
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) < start:
        raise DataError(f"{path} is not an IDX file of bytes with {rank} dimensions")
    shape = np.frombuffer(data, ">u4", rank, 4).tolist()
    if len(data) - start != math.prod(shape):
        raise DataError(f"{path} should hold {math.prod(shape)} values, not {len(data) - start}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
