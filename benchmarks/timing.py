"""Times contenders in interleaved turns, so that load on the machine affects all of them."""

import contextlib
import threading
import time
import timeit
from pathlib import Path

import numpy as np

MIN_TURN_SECONDS = 0.02  # The later calls of a turn find their input in the CPU cache.
MIN_SAMPLE_SECONDS = 0.0001

# glibc maps new pages for every large block until one such block is freed. Without this, the cost
# of a peer's temporaries would depend on the cases that ran before it.
np.empty(30 << 20, np.uint8)


def has_other_running_threads():
    current_thread = str(threading.get_native_id())
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has exited.
            state = (task / "stat").read_text().rpartition(") ")[2][0]
            if state == "R" and task.name != current_thread:
                return True
    return False


def wait_until_idle(timeout=0.5):
    """Wait for worker threads, such as those of OpenMP and OpenBLAS, to stop spinning."""
    deadline = time.perf_counter() + timeout
    while has_other_running_threads() and time.perf_counter() < deadline:
        pass


class Timer:
    """A call, with `samples` of its duration in seconds."""

    def __init__(self, call):
        self.call = call
        self.samples = []

    def run_first_turn(self):
        """Return the result of the first call, which may compile and so serves as a warm-up."""
        start = time.perf_counter()
        result = self.call()
        self.samples.append(time.perf_counter() - start)
        self.run_turn(min_sample_count=1)
        return result

    def run_turn(self, min_sample_count=2):
        """The default is two samples, because the first may include page faults."""
        timer = timeit.Timer(self.call, "import gc; gc.enable()")
        deadline = time.perf_counter() + MIN_TURN_SECONDS
        target_count = len(self.samples) + min_sample_count
        while len(self.samples) < target_count or time.perf_counter() < deadline:
            call_count = int(MIN_SAMPLE_SECONDS / min(self.samples)) + 1
            self.samples.append(timer.timeit(call_count) / call_count)
        wait_until_idle()


def run_interleaved(timers, turn_count=5, budget_seconds=1):
    """Run the turns after the first. A timer stops when its samples exceed `budget_seconds`."""
    timers = list(timers)
    for _ in range(1, turn_count):
        timers.reverse()  # No contender always follows the same one.
        for timer in timers:
            if min(timer.samples) * len(timer.samples) <= budget_seconds:
                timer.run_turn()


def format_duration(seconds):
    for unit, factor in (("µs", 1e6), ("ms", 1e3)):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:.3g} s"


def find_fastest(seconds, names):
    return min((name for name in seconds if name in names), key=seconds.get, default=None)
