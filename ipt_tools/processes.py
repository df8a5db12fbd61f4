"""A pool of worker processes, in which a worker's death fails only the call that it was running.

The workers of `ProcessPoolExecutor` share one result pipe, so one death fails every pending call.
There and in Pebble's pool, a death in the middle of a message blocks the reader forever.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, override

import torch
from tqdm import tqdm

from ipt_tools.image_directories import configure_pillow

THREAD_VARIABLES = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]


class ProcessPool(ThreadPoolExecutor):
    """An executor whose threads each forward calls to their own process, through their own pipe.

    Use it in a `with` block; an exception that leaves the block kills the workers. A worker starts
    when it is first needed and imports the main module, which therefore needs a main guard. The
    future of a call whose worker dies raises `BrokenExecutor`, and a new worker replaces it.
    """

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self.workers: dict[int, tuple[multiprocessing.Process, Connection]] = {}  # by thread id
        self.is_killed = False
        self.workers_lock = threading.Lock()
        self.send_lock = threading.Lock()  # Keeps one pickled call in memory, not one per worker.

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(self._call_in_worker, (function, args, kwargs))

    @override
    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            with self.workers_lock:
                self.is_killed = True
                for process, _ in self.workers.values():
                    process.kill()
        self.shutdown(cancel_futures=True)
        for _, connection in self.workers.values():
            with connection, suppress(OSError):  # The worker may be dead.
                connection.send(None)
        for process, _ in self.workers.values():
            process.join()

    def _call_in_worker(self, call: tuple[Any, ...]) -> Any:
        """Run `call`, a function with its args and kwargs, in the current thread's worker."""
        connection = self._connect_to_worker()
        with self.send_lock:
            message = pickle.dumps(call)  # A pickling error must not be suppressed as a pipe error.
            with suppress(OSError):  # If the worker is dead, receiving fails too.
                connection.send_bytes(message)
            del message
        try:
            result, error = connection.recv()
        except (EOFError, OSError) as pipe_error:
            with self.workers_lock:
                process, _ = self.workers[threading.get_ident()]
                process.join()
            raise BrokenExecutor(f"a worker exited with code {process.exitcode}") from pipe_error
        if error is not None:
            raise error
        return result

    def _connect_to_worker(self) -> Connection:
        """Get the pipe to the current thread's worker, starting a worker if none is alive."""
        thread_id = threading.get_ident()
        with self.workers_lock:
            if self.is_killed:
                raise BrokenExecutor("the workers were killed")
            if thread_id not in self.workers or not self.workers[thread_id][0].is_alive():
                self.workers[thread_id] = start_worker()
            return self.workers[thread_id][1]


def start_worker() -> tuple[multiprocessing.Process, Connection]:
    """Start a worker process, and return it with the parent's end of its pipe."""
    if hasattr(signal, "pthread_sigmask"):
        # The worker inherits this thread's mask, so Ctrl-C cannot interrupt its imports.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    parent_end, child_end = multiprocessing.Pipe()
    process = multiprocessing.Process(target=run_worker, args=(child_end,))
    with child_end:  # Once it is closed here, the worker's death closes the pipe.
        process.start()
    return process, parent_end


def run_worker(connection: Connection) -> None:
    """Serve calls from `connection` on one thread, until the parent sends None or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent kills the workers.
    tqdm.set_lock(threading.RLock())  # Its default semaphore would leak from a killed worker.
    torch.set_num_threads(1)
    os.environ |= dict.fromkeys(THREAD_VARIABLES, "1")  # This limits libraries that load later.
    configure_pillow()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(OSError):  # The parent has died.
        while reply := execute_next_call(connection):
            connection.send(reply)


def execute_next_call(connection: Connection) -> tuple[Any, Exception | None] | None:
    """Run the next call on `connection`. Return (result, error), or None if told to stop."""
    try:
        call = connection.recv()
        if call is None:
            return None
        function, args, kwargs = call
        return function(*args, **kwargs), None
    except Exception as error:
        # Pickling drops the traceback, so a note carries it.
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return None, error


def exit_with_parent() -> None:
    """End this process when its parent does, since a killed parent cannot stop its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
