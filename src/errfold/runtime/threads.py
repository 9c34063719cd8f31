"""Threads for kernels that release the GIL.

Numba's own `parallel=True` aborts the process on concurrent calls or after a fork.
"""

import collections
import contextlib
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from errfold.runtime.arguments import validate_integer
from errfold.runtime.cpu_quota import get_cpu_quota

# A long task polls this. It turns false on Ctrl-C, or when an earlier task has failed.
ShouldContinue = Callable[[], bool]

_MAX_THREADS = 256


class Task[T]:
    """A call that runs at most once, on the first thread that claims it.

    `concurrent.futures` would import `logging`, which takes a twentieth of a short process.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        # A task may stay queued long after it has run, so each of these is popped when it is used.
        self._unclaimed = [function]
        self._results: list[T] = []
        self._done = threading.Event()
        self._error: Exception | None = None
        self.keep_alive: object = None  # memory that the call reads through raw addresses

    def run(self) -> None:
        """Call the function, unless the task is already claimed."""
        try:
            function = self._unclaimed.pop()  # atomic
        except IndexError:
            return
        try:
            self._results.append(function())
        except Exception as error:
            self._error = error
        finally:
            self._done.set()

    def cancel(self) -> None:
        """Prevent the call, unless it has started."""
        self._unclaimed.clear()

    def is_done(self) -> bool:
        return self._done.is_set()

    def get_result(self) -> T:
        """Run the task, or wait for its thread. Call this once, and never after `cancel`."""
        self.run()
        self._done.wait()
        if self._error is not None:
            raise self._error
        return self._results.pop()


class _WorkerPool:
    """Daemon threads: those of `ThreadPoolExecutor` would delay exit until they finish.

    A task wakes only one of the first `worker_count` workers. Each worker keeps its own buffers, so
    memory then follows a call's `threads`, however many an earlier call started.
    """

    def __init__(self) -> None:
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()
        self._wakeups: list[queue.SimpleQueue[None]] = []
        self._idle_workers: set[int] = set()
        self._lock = threading.Lock()

    def submit[T](self, function: Callable[[], T], worker_count: int) -> Task[T]:
        task = Task(function)
        with self._lock:
            # Once the interpreter is exiting, no thread can start, and the caller runs every task.
            with contextlib.suppress(RuntimeError):
                while len(self._wakeups) < worker_count:
                    self._start_worker()
            self._tasks.append(task.run)
            index = min(self._idle_workers, default=worker_count)
            if index < worker_count:
                self._wakeups[index].put(None)
                self._idle_workers.remove(index)
        return task

    def _start_worker(self) -> None:
        index = len(self._wakeups)
        self._wakeups.append(queue.SimpleQueue())
        threading.Thread(target=self._run_tasks, args=[index], name="errfold", daemon=True).start()

    def _run_tasks(self, index: int) -> None:
        while True:
            with self._lock:
                if self._tasks:
                    action = self._tasks.popleft()
                else:
                    action = self._wakeups[index].get
                    self._idle_workers.add(index)
            action()


_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def submit_task[T](function: Callable[[], T], worker_count: int) -> Task[T]:
    """Queue `function` for one of `worker_count` threads. All may be busy, so it may never run."""
    return _pool.submit(function, worker_count)


def resolve_thread_count(threads: int | None) -> int:
    if threads is not None:
        return min(validate_integer("threads", threads, minimum=1), _MAX_THREADS)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    configured = os.environ.get("NUMBA_NUM_THREADS", "")
    limit = int(configured) if configured.isdecimal() else _MAX_THREADS
    return max(min(allowed or 1, limit, get_cpu_quota(), _MAX_THREADS), 1)


def parallel_map[T](task: Callable[[int, ShouldContinue], T], count: int, threads: int) -> list[T]:
    """Return `task(index, should_continue)` for each index, with the caller as one of the threads.

    The error raised is that of the earliest task, as it would be on one thread.
    """
    if threads == 1 or count < 2:
        return [task(index, lambda: True) for index in range(count)]
    results: dict[int, T] = {}
    failures: dict[int, BaseException] = {}
    indices, lock, stop = itertools.count(), threading.Lock(), count
    caller = threading.current_thread()

    def run_tasks() -> None:
        nonlocal stop
        while (index := next(indices)) < stop:
            try:
                results[index] = task(index, lambda: index < stop)  # noqa: B023
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt | SystemExit)
                if is_interrupt and threading.current_thread() is caller:
                    raise
                with lock:
                    failures[index], stop = error, min(stop, index)

    try:
        worker_count = min(threads, count) - 1
        workers = [_pool.submit(run_tasks, worker_count) for _ in range(worker_count)]
        run_tasks()
        for worker in workers:
            worker.get_result()  # one that has not started finds no index left
    finally:
        stop = 0
    if failures:
        raise failures[min(failures)]
    # A worker may hold `run_tasks` a little longer, and must not keep the results alive.
    return [results.pop(index) for index in range(count)]


def prefetch_results[Item, T](
    function: Callable[[Item], T], items: Iterable[Item], threads: int
) -> Iterator[T]:
    """Yield `function(item)` for each item in order, while workers compute the next few."""
    if threads == 1:
        yield from map(function, items)
        return
    queued: collections.deque[Task[T]] = collections.deque()

    def pop_result() -> T:
        # Rather than wait, the caller runs the tasks that no worker has started.
        for task in queued:
            if not queued[0].is_done():
                task.run()
        return queued.popleft().get_result()

    try:
        for item in items:
            queued.append(_pool.submit(functools.partial(function, item), threads - 1))
            if len(queued) > threads + 1:
                yield pop_result()
        while queued:
            yield pop_result()
    finally:
        for task in queued:
            task.cancel()
