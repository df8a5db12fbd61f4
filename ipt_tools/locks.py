"""Locks between commands, which may belong to several users and machines of one file system."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout, lock_descriptor

import ipt
from ipt_tools.console import print_to_stderr

LOCK_FILE_MODE = 0o666  # Taking a lock needs write access to its file, which holds no data.
SILENT_WAIT_SECONDS = 1  # A longer wait is reported.
NO_TIMEOUT = -1  # With this timeout, filelock waits indefinitely.
KERNEL_ENOTSUPP = 524  # Linux's internal code, which some cluster file systems return.
NO_FLOCK_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, KERNEL_ENOTSUPP)


@contextmanager
def hold_lock(path: Path, activity: str, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` for `activity`, such as "changing pets.ipt".

    On a file system without flock, the lock is a file's existence, so a command that was killed
    on another machine leaves it held.

    Raises:
        filelock.Timeout: The lock is held and `wait` is false.
        OSError: `path` cannot be opened or locked.
    """
    with ExitStack() as stack:
        try:
            try:
                acquire_lock(path, stack, SILENT_WAIT_SECONDS if wait else 0)
            except Timeout as timeout:
                if not wait:
                    raise
                advice = f"If none is, delete {timeout.lock_file}"
                print_to_stderr(f"Waiting for another command that is {activity}. {advice}")
                acquire_lock(path, stack, NO_TIMEOUT)
        except Timeout:  # It is an OSError too.
            raise
        except OSError as error:
            advice = "use a directory whose files you can write and lock"
            if isinstance(error, PermissionError) and path.exists():
                advice = "it is another user's, who must delete it or make it writable"
            raise OSError(f"cannot lock {path} ({error.strerror}): {advice}") from error
        yield


def acquire_lock(path: Path, stack: ExitStack, timeout: float) -> None:
    """Lock `path` within `timeout` seconds, or raise Timeout. `stack` releases the lock."""
    try:
        stack.enter_context(FileLock(path, on_acquired=share_lock_file).acquire(timeout))
    except OSError as error:
        if error.errno in NO_FLOCK_ERRORS:
            # The failed attempt leaves `path` behind, so another file's existence is the lock.
            stack.enter_context(SoftFileLock(f"{path}.soft").acquire(timeout))
        elif isinstance(error, PermissionError) and path.is_file(follow_symlinks=False):
            # In a sticky directory, FileLock rejects another user's file, which only that user can
            # delete. Commands cooperate, so the same flock on a plain descriptor suffices.
            descriptor = os.open(path, os.O_RDWR)
            stack.callback(os.close, descriptor)
            if not lock_descriptor(descriptor, blocking=timeout == NO_TIMEOUT):
                raise Timeout(str(path)) from error
        else:
            raise


def share_lock_file(descriptor: int) -> None:
    """Let every user lock the file of `descriptor`, if we own it and its mount allows chmod."""
    with suppress(OSError):
        os.fchmod(descriptor, LOCK_FILE_MODE)


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files of killed writes to `path`. The caller must hold its lock."""
    target = path.resolve()
    for temp_path in target.parent.glob(f"{ipt.get_temp_prefix(target)}-*.tmp"):
        with suppress(OSError):
            temp_path.unlink()
