"""Vectors stored on disk by key, and the content hashes that serve as keys.

A cache is a directory of shards. Each is written atomically and never changes, so a killed process
loses at most one.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import ipt
from ipt_tools.console import print_to_stderr
from ipt_tools.hashing import hash_array, hash_file, hash_file_stat, hash_value

type Array = NDArray[Any]

# Samples are hashed in chunks of this size, so that encoding can start before all are hashed.
HASH_CHUNK_SIZE = 4096


def read_if_valid[T](path: Path, read: Callable[[Path], T]) -> T | None:
    """Return `read(path)`, or None if the file is missing or damaged.

    `read` reports damage as ValueError. The file is then renamed, so that it is computed again.
    """
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except ValueError as error:
        damaged_path = path.replace(path.with_suffix(".damaged"))
        print_to_stderr(f"{error}. It is now {damaged_path.name}, and will be computed again.")
        return None


class ShardCache:
    """The `vectors` of all shards in `directory` and its subdirectories, by key."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.vectors: dict[str, Array] = {}
        for path in sorted(directory.rglob("*.shard")):
            if contents := read_if_valid(path, ipt.read_model_file):
                shard = contents["state"]
                self.vectors.update(zip(shard["keys"].split(), shard["rows"].numpy(), strict=True))

    def add(
        self, keys: Sequence[str], vectors: torch.Tensor, directory: Path | None = None
    ) -> None:
        """Write `vectors` under `keys` as one shard, by default in the cache's own directory."""
        directory = directory or self.directory
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / f"{len(keys)}-{hash_value(keys)}.shard"
        ipt.write_model(path, "rows", {"keys": " ".join(keys), "rows": vectors})
        self.vectors.update(zip(keys, vectors.numpy(), strict=True))


def count_vectors(directory: Path) -> int:
    """Count the vectors cached under `directory`, from the shards' file names alone."""
    return sum(int(path.name.partition("-")[0]) for path in directory.rglob("*.shard"))


def hash_samples(samples: Sequence[Any], directory: Path) -> Iterator[list[str]]:
    """Yield the content hashes of `samples` in chunks, each computed while the previous is used.

    `samples` are all paths, all PIL images or all embeddings. `directory` caches files' hashes.
    """
    cache = ShardCache(directory)
    with ThreadPoolExecutor() as threads, ThreadPoolExecutor(1) as prefetcher:

        def hash_chunk(chunk: Sequence[Any]) -> list[str]:
            if isinstance(chunk[0], str | Path):
                return hash_files(chunk, cache, threads)
            return [hash_array(np.asarray(sample)) for sample in chunk]

        chunks = batched(samples, HASH_CHUNK_SIZE, strict=False)
        yield from prefetcher.map(hash_chunk, chunks, buffersize=1)


def hash_files(paths: Sequence[ipt.File], cache: ShardCache, executor: Executor) -> list[str]:
    """Hash the contents of `paths`, reading only the files whose stat key is not in `cache`."""
    stat_keys = [hash_file_stat(path) for path in paths]
    pairs = zip(stat_keys, paths, strict=True)
    changed_paths = {key: path for key, path in pairs if key not in cache.vectors}
    if changed_paths:
        hashes = executor.map(hash_file, changed_paths.values())
        hash_bytes = [list(bytes.fromhex(file_hash)) for file_hash in hashes]
        cache.add(list(changed_paths), torch.tensor(hash_bytes, dtype=torch.uint8))
    return [cache.vectors[key].tobytes().hex() for key in stat_keys]
