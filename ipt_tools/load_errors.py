"""Explains in one line why a backbone cannot be loaded, from the errors that open_clip wraps."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

lazy import open_clip
lazy from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

import ipt

OPEN_CLIP_CONFIG = "open_clip_config.json"
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pth")  # A "local-dir:" model's weights have these.
HUB_LOCK_LOGGER = "huggingface_hub.utils._fixes"  # It logs a wait for a lock at the level INFO.


@contextmanager
def explain_load_errors(name: str, weights: ipt.File) -> Iterator[None]:
    """Report the root cause if the block cannot load `name` with `weights`. Log lock waits."""

    def is_below_error_level(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR  # open_clip logs each error that it also raises.

    lock_logger = logging.getLogger(HUB_LOCK_LOGGER)
    model_logger = logging.getLogger(open_clip.create_model.__module__)
    previous_level = lock_logger.level
    outer_error = sys.exception()  # An error that the caller is handling is not a cause.
    lock_logger.setLevel(logging.INFO)
    model_logger.addFilter(is_below_error_level)
    try:
        yield
    except ValueError as error:
        if error.__cause__ is None or not str(error).startswith("cannot load"):
            raise
        chain = [error.__cause__]  # Each library wraps the errors of the next.
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause is not outer_error:
            chain.append(cause)
        problem = describe_problem(chain, name.removeprefix("local-dir:"), weights)
        heading = str(error).removesuffix(ipt.summarize_error(chain[0]))
        raise ValueError(heading + problem) from chain[0]
    finally:
        lock_logger.setLevel(previous_level)
        model_logger.removeFilter(is_below_error_level)


def describe_problem(chain: Sequence[BaseException], name: str, weights: ipt.File) -> str:
    """Explain `chain`, an error and then each one's cause. `name` may be a model's directory."""
    root_cause = chain[-1]
    for error in chain:
        if isinstance(error, GatedRepoError):
            reason = error.server_message or ipt.summarize_error(error)
            return f"the repository is gated, so request access and log in: {reason}"
        if isinstance(error, RepositoryNotFoundError):
            return "the repository does not exist, or it is private and you are not logged in"
    is_missing_file = re.search("404 Not Found|No such file", str(root_cause))
    if is_missing_file and OPEN_CLIP_CONFIG in str(chain[0]):
        return f"found no {OPEN_CLIP_CONFIG} there. {ipt.OTHER_MODEL_HINT}"
    if os.path.isfile(weights):
        return describe_checkpoint_error(chain, [Path(weights)])
    if Path(name, OPEN_CLIP_CONFIG).is_file():
        files = [
            file for file in sorted(Path(name).iterdir()) if file.suffix in CHECKPOINT_SUFFIXES
        ]
        return describe_checkpoint_error(chain, files)
    return ipt.summarize_error(root_cause)


def describe_checkpoint_error(chain: Sequence[BaseException], files: Sequence[Path]) -> str:
    """Explain why loading one of the checkpoint `files` raised the errors of `chain`."""
    sizes = [f"{file.name} has {file.stat().st_size:,} bytes" for file in files if file.exists()]
    # torch's message lists every key that does not fit, which can fill pages.
    keys = re.findall(r'(Missing|Unexpected) key\(s\) in state_dict: "([^"]*)"', str(chain[0]))
    key_causes = [f"the first {kind.lower()} key is {key!r}" for kind, key in keys]
    cause = ", and ".join(key_causes) or ipt.summarize_error(chain[-1])
    return (
        f"{', '.join(sizes) or 'there is no checkpoint'}. Expected an open_clip state dict, from "
        f"torch.save or as safetensors (OpenAI's own weights are the tag 'openai'). Cause: {cause}"
    )
