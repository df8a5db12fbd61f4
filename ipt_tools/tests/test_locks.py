"""`hold_lock` on shared file systems: mutual exclusion, and errors that name their cause."""

import errno
import os
import stat

import pytest
from filelock import FileLock, Timeout

import ipt
from ipt_tools import locks
from ipt_tools.locks import hold_lock
from test_ipt import train_model

fcntl = pytest.importorskip("fcntl")


@pytest.fixture
def lock_path(tmp_path):
    return tmp_path / "model.lock"


def make_flock_fail(monkeypatch, error_code):
    def raise_error(descriptor, operation):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_error)


def assert_locked(path):
    with pytest.raises(Timeout), hold_lock(path, "testing", wait=False):
        pass


@pytest.mark.parametrize("error_code", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_hold_lock_excludes_others_until_it_is_released(lock_path, monkeypatch, error_code):
    if error_code:
        make_flock_fail(monkeypatch, error_code)
    for _ in range(2):
        with hold_lock(lock_path, "testing", wait=False):
            assert_locked(lock_path)
            assert lock_path.exists()


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_hold_lock_names_a_stale_lock_and_waits_until_it_is_deleted(
    lock_path, monkeypatch, error_code
):
    stale_path = lock_path.with_suffix(".lock.soft")
    messages = []

    def record_and_delete(message):
        messages.append(message)
        stale_path.unlink()

    make_flock_fail(monkeypatch, error_code)
    monkeypatch.setattr(locks, "SILENT_WAIT_SECONDS", 0)
    monkeypatch.setattr(locks, "print_to_stderr", record_and_delete)
    stale_path.write_text("12345\nanother-machine\n")
    with hold_lock(lock_path, "encoding"):
        (message,) = messages
    assert "that is encoding" in message
    assert message.endswith(f"delete {stale_path}")


def test_hold_lock_creates_a_file_that_any_user_can_lock(lock_path):
    with hold_lock(lock_path, "testing"):
        assert lock_path.stat().st_mode & stat.S_IWOTH


def test_hold_lock_reports_a_private_lock_file_of_another_user(lock_path, monkeypatch):
    original_open = os.open

    def open_as_another_user(file, flags, *mode):
        if os.fspath(file) == str(lock_path) and flags & os.O_RDWR:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_open(file, flags, *mode)

    lock_path.touch()
    monkeypatch.setattr(os, "open", open_as_another_user)
    message = r"model\.lock.*another user's"
    with pytest.raises(OSError, match=message), hold_lock(lock_path, "testing"):
        pass


def test_hold_lock_acquires_a_file_of_another_user_in_a_sticky_directory(lock_path, monkeypatch):
    with hold_lock(lock_path, "testing"):
        pass
    # Only root can create a file of another user, so filelock's ownership check is patched.
    monkeypatch.setattr("filelock._native._unix.foreign_owner", lambda *_, **__: 12345)
    with pytest.raises(PermissionError):
        FileLock(lock_path).acquire()
    for _ in range(2):
        with hold_lock(lock_path, "testing"):
            assert_locked(lock_path)


@pytest.mark.parametrize("error_code", [errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS])
def test_lock_and_repeated_save_work_on_a_mount_without_chmod(lock_path, monkeypatch, error_code):
    def raise_error(*arguments, **options):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(os, "chmod", raise_error)
    monkeypatch.setattr(os, "fchmod", raise_error)
    model_path = lock_path.with_suffix(".ipt")
    for classes in [0, 1], [2, 3]:
        with hold_lock(lock_path, "testing"):
            assert_locked(lock_path)
            train_model(phases=[classes]).save(model_path)
        assert ipt.IPT.load(model_path).classes == classes


def test_hold_lock_reports_any_other_error_of_flock(lock_path, monkeypatch):
    make_flock_fail(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=r"model\.lock \(Input"), hold_lock(lock_path, "testing"):
        pass


def test_hold_lock_propagates_an_error_of_its_block_unchanged(lock_path):
    with pytest.raises(OSError, match=r"^full$"), hold_lock(lock_path, "testing"):
        raise OSError("full")
