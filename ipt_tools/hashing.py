"""Content hashes, in hexadecimal: the keys of caches, records and the `ipt` command's manifest."""

import hashlib
import json
import os
from typing import Any

from numpy.typing import NDArray

HASH_LENGTH = 32  # A hash is this many leading hexadecimal digits of a SHA-256.


def hash_value(value: object) -> str:
    """Hash `value`, which is bytes or JSON-serializable. The order of its keys is ignored."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def hash_array(array: NDArray[Any]) -> str:
    """Hash the dtype, the shape and the values of `array`."""
    return hash_value(f"{array.dtype}{array.shape}".encode() + array.tobytes())


def hash_file(path: str | os.PathLike[str]) -> str:
    """Hash the contents of the file at `path`."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]


def hash_file_stat(path: str | os.PathLike[str]) -> str:
    """Hash the absolute `path`, size and timestamps of a file, to detect a change cheaply."""
    stat = os.stat(path)
    return hash_value([os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
