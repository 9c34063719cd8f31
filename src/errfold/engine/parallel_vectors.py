"""Aggregating a long vector on worker threads that stay awake between the calls of a loop.

Waking a thread takes as long as aggregating 200,000 pairs. So a worker spins briefly in compiled
code after its last partition, and takes those of the next call from a queue, without the GIL.
"""

import functools
import os
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.pairs import get_row_count
from errfold.kernels.parallel_runs import (
    FINITE,
    PUBLISH,
    RESUME,
    UNFINISHED,
    WORK,
    get_parallel_kernel,
)
from errfold.kernels.spec import Spec
from errfold.kernels.work_queue import QUEUE_WORDS
from errfold.runtime.options import OPTIONS
from errfold.runtime.threads import Task, resolve_thread_count, submit_task

_LOOP_INTERVAL = 50e-6  # seconds; calls that follow each other this closely wake the workers


class ParallelRunner:
    """Has the signature of the runs kernel, for a single group."""

    def __init__(self, spec: Spec, threads: int | None) -> None:
        self._spec, self._kernel, self._threads = spec, get_parallel_kernel(spec), threads
        self._last_call_end = 0.0
        self._reset_for_process()

    def __call__(self, *arguments: Any) -> bool:
        if self._process_id != os.getpid():
            self._reset_for_process()
        if not self._lock.acquire(blocking=False):  # another thread has the queue and the workers
            return self._aggregate(arguments, np.zeros(QUEUE_WORDS, np.int64), False)
        try:
            is_in_loop = time.perf_counter() - self._last_call_end < _LOOP_INTERVAL
            is_long = get_row_count(self._spec, arguments) > OPTIONS.min_pairs_to_wake_workers
            return self._aggregate(arguments, self._queue, is_in_loop or is_long)
        finally:
            self._last_call_end = time.perf_counter()
            self._lock.release()

    def _reset_for_process(self) -> None:
        self._process_id, self._lock = os.getpid(), threading.Lock()
        self._worker_count = resolve_thread_count(self._threads) - 1
        self._replace_queue()

    def _replace_queue(self) -> None:
        self._queue = np.zeros(QUEUE_WORDS, np.int64)
        self._workers: list[Task[int]] = []

    def _aggregate(
        self, arguments: tuple[Any, ...], queue: NDArray[np.int64], wakes_workers: bool
    ) -> bool:
        *operands, _, totals, indices = arguments
        size = get_row_count(self._spec, operands)
        job_count = -(-size // OPTIONS.max_vector_job)
        partition_count = min(size // OPTIONS.min_vector_partition, OPTIONS.max_partitions)
        kind_count, capacity = indices.shape
        capacity = min(capacity, size // (job_count * partition_count) + 4)
        partition_indices = np.empty((partition_count, kind_count, capacity), np.int64)
        for index in range(job_count):
            start, stop = size * index // job_count, size * (index + 1) // job_count
            partition_sums = np.empty((partition_count, totals.shape[1]))
            job = (
                *operands,
                totals,
                indices,
                start,
                stop,
                partition_sums,
                partition_indices,
                queue,
            )
            if wakes_workers:
                self._wake_workers(job, min(partition_count - 1, self._worker_count))
            if self._run_job(job, has_workers=queue is self._queue) != FINITE:
                return False
        return True

    def _wake_workers(self, job: tuple[object, ...], count: int) -> None:
        self._workers = [worker for worker in self._workers if not worker.is_done()]
        if len(self._workers) < count:
            template = (*map(_create_empty_like, job[:-1]), self._queue)
            task = functools.partial(self._run_kernel, template, WORK)
            self._workers += [submit_task(task, count) for _ in range(count - len(self._workers))]

    def _run_job(self, job: tuple[object, ...], has_workers: bool) -> int:
        try:
            outcome = self._run_kernel(job, PUBLISH)
            while outcome == UNFINISHED:  # a worker waits for the disk, or for a processor
                time.sleep(_LOOP_INTERVAL)
                outcome = self._run_kernel(job, RESUME)
        except BaseException:
            if has_workers:  # after Ctrl-C they may continue, so they keep the arrays and the queue
                for worker in self._workers:
                    worker.keep_alive = job
                self._replace_queue()
            raise
        return outcome

    def _run_kernel(self, job: tuple[object, ...], role: int) -> int:
        try:
            return int(self._kernel(*job, role, False))
        except Exception:  # a custom term may raise anything; the pipeline finds the pair
            return int(self._kernel(*job, WORK if role == WORK else RESUME, True))


get_parallel_runner = functools.cache(ParallelRunner)


def _create_empty_like(value: object) -> object:
    """Return a value of the same Numba type, which keeps no input alive."""
    if isinstance(value, tuple):
        return tuple(map(_create_empty_like, value))
    return np.empty((0,) * value.ndim, value.dtype) if isinstance(value, np.ndarray) else value
