"""`evaluate_chunks`, which runs an `Accumulator` over an iterable."""

from collections.abc import Iterable, Mapping

from errfold.accumulator import Accumulator, get_pair_count
from errfold.errors import InputError
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Axis, Metrics, NanPolicy
from errfold.metrics.scale import Scale
from errfold.output.result import Result
from errfold.runtime.progress import open_progress_bar


def evaluate_chunks(
    chunks: Iterable[object],
    metrics: Metrics = None,
    *,
    axis: Axis = None,
    scale: Scale | None = None,
    nan_policy: NanPolicy = "raise",
    max_indices: int | None = DEFAULT_MAX_INDICES,
    worst: int | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> Result:
    """Score chunks in order, and return the `Result` of all their pairs.

    Args:
        chunks: An iterable of `(y_true, y_pred)`, or of dicts of `Accumulator.update`'s arguments.
        metrics, axis, scale, nan_policy, max_indices, worst, threads, progress: As in
            `Accumulator`.

    >>> import errfold as ef
    >>> ef.evaluate_chunks([([1, 2], [1, 4]), ([3], [4])], "mae")["mae"]
    1.0
    """
    accumulator = Accumulator(
        metrics,
        axis=axis,
        scale=scale,
        nan_policy=nan_policy,
        max_indices=max_indices,
        worst=worst,
        threads=threads,
    )
    with open_progress_bar(progress) as advance:
        for index, chunk in enumerate(chunks):
            previous_count = get_pair_count(accumulator) if advance else 0
            accumulator.update(**get_chunk_arguments(index, chunk))
            if advance:
                advance(get_pair_count(accumulator) - previous_count)
    if not get_pair_count(accumulator):
        raise InputError("the input is empty: {chunks} has no pairs")
    return accumulator.result()


def get_chunk_arguments(index: int, chunk: object) -> Mapping[str, object]:
    """Return the arguments of `Accumulator.update` for one item of an iterable of chunks."""
    if isinstance(chunk, (tuple, list)) and len(chunk) == 2:
        return {"y_true": chunk[0], "y_pred": chunk[1]}
    if isinstance(chunk, Mapping):
        return chunk
    raise InputError(
        "{chunks} has an invalid item: chunk {index} must be a pair (y_true, y_pred) "
        "or a dict of update's arguments, not {chunk!r:.80}",
        index=index,
        chunk=chunk,
    )
