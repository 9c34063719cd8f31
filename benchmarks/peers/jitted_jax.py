"""JAX under `jit`, with the input transferred before the timing starts."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from peers.partial_sums import compute_factors, finalize_metrics, get_reduced_axes, merge_sums
from peers.threads import THREAD_COUNT, map_on_threads, split_range

MIN_SIZE_FOR_THREADS = 200_000

jax.config.update("jax_enable_x64", True)


def prepare_jitted(formula, *arrays):
    """Return a call of `formula(jax.numpy, *arrays)`."""
    jitted = jax.jit(lambda *arguments: formula(jnp, *arguments))
    device_arrays = jax.device_put(arrays)
    return lambda: jax.block_until_ready(jitted(*device_arrays))


def prepare_fused(metrics, y, p, axis=None, omit_nan=False):
    """Return a call that computes all sums in one `lax.reduce`, on a partition for each thread.

    With separate reductions, XLA writes their shared terms to memory, and above 32 MB the page
    faults then dominate. One variadic reduction needs no temporary, but runs on a single thread.
    """
    reduced_axes = get_reduced_axes(axis, y.ndim)

    @jax.jit
    def sum_partition(y, p, remaining_rows):
        y, p = y.astype(float), p.astype(float)  # A running float32 sum would stop growing.
        factors = compute_factors(
            jnp, metrics, y, p, lambda: remaining_rows - jnp.arange(1.0, len(y) + 1)
        )
        terms = [math.prod(term_factors) for term_factors in factors]
        if omit_nan:
            terms = [jnp.where(y == y, term, 0) for term in (*terms, jnp.ones_like(y))]
        return jax.lax.reduce(
            terms, [0.0] * len(terms), lambda a, b: [*map(jnp.add, a, b)], reduced_axes
        )

    partitions = []
    for start, stop in split_range(len(y), THREAD_COUNT if y.size > MIN_SIZE_FOR_THREADS else 1):
        arguments = y[start:stop], p[start:stop], float(len(y) - start)
        partitions.append([jnp.asarray(argument) for argument in arguments])

    def fetch_sums(*arguments):
        return [np.asarray(total) for total in sum_partition(*arguments)]

    def compute_metrics():
        sums = merge_sums(map_on_threads(fetch_sums, partitions), reduced_axes)
        count = sums.pop() if omit_nan else math.prod(y.shape[index] for index in reduced_axes)
        return finalize_metrics(metrics, sums, count)

    return compute_metrics
