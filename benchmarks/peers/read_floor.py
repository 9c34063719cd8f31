"""The read floor: a compiled loop that only reads the input, a lower bound for any contender."""

import numba
import numpy as np

from peers.threads import THREAD_COUNT, map_on_threads

MIN_BYTES_FOR_THREADS = 4_000_000
CHUNK_WORD_COUNT = 1 << 20


@numba.njit(nogil=True)
def _read_words(first, second):
    checksum = np.uint64(0)
    for index in range(first.size):
        checksum ^= first[index] ^ second[index]
    return checksum


def prepare_read_floor(*arrays):
    """Return a call that reads the memory of `arrays`, in two streams for each thread."""
    buffers = []
    for array in arrays:
        buffers.append(array.ravel("K").view(np.uint8)[: array.nbytes // 8 * 8].view(np.uint64))
    if len(buffers) == 2 and buffers[0].size == buffers[1].size:
        stream_pairs = [buffers]
    else:
        stream_pairs = [(words[: words.size // 2], words[words.size // 2 :]) for words in buffers]

    byte_count = sum(words.nbytes for words in buffers)
    thread_count = THREAD_COUNT if byte_count > MIN_BYTES_FOR_THREADS else 1
    chunk_count = max(thread_count, stream_pairs[0][0].size // CHUNK_WORD_COUNT)
    chunks = []
    for first, second in stream_pairs:
        chunks += zip(
            np.array_split(first, chunk_count), np.array_split(second, chunk_count), strict=True
        )

    def read_chunks(queue):
        for first, second in queue:
            _read_words(first, second)

    # The threads share one iterator, which balances the load if one core is slower.
    return lambda: map_on_threads(read_chunks, [(iter(chunks),)] * thread_count)
