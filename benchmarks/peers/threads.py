"""The thread pool of the peers that are not multithreaded by themselves."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

THREAD_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_POOL = ThreadPoolExecutor(THREAD_COUNT)


def split_range(size, partition_count):
    """Return the (start, stop) of `partition_count` equal partitions of `range(size)`."""
    bounds = [size * index // partition_count for index in range(partition_count + 1)]
    return list(itertools.pairwise(bounds))


def map_on_threads(function, argument_tuples):
    """Call `function` concurrently with each tuple, the first on the calling thread."""
    futures = [_POOL.submit(function, *arguments) for arguments in argument_tuples[1:]]
    first_result = function(*argument_tuples[0])
    return [first_result, *(future.result() for future in futures)]
