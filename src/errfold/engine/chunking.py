"""How many rows are loaded at a time."""

from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, get_full_region
from errfold.sources.batch import Batch

Regions = list[Region] | RegionGrid

# The buffers of one forecast's summaries take as much memory as this many converted columns.
_SUMMARY_COLUMNS = 32


def get_chunk_rows(column_count: int) -> int:
    """Return how many rows to convert at a time, so that memory does not grow with the columns."""
    rows = OPTIONS.chunk_rows * OPTIONS.max_full_size_columns // column_count
    return min(max(rows, OPTIONS.min_chunk_rows), OPTIONS.chunk_rows)


def split_regions(batch: Batch, max_size: int | None = None) -> Regions:
    """Split a batch into regions that are converted one after another, in C order."""
    size = get_chunk_rows(len(batch.numbers))
    size = min(size, max_size or size)
    if 0 < batch.size <= size:  # as a table's chunks usually are
        return [get_full_region(batch.shape)]
    axes = range(len(batch.shape))
    min_shape = batch.get_min_region_shape() if len(axes) == 1 else (1,) * len(axes)
    return RegionGrid.from_size(get_full_region(batch.shape), size, axes, min_shape)


def limit_for_parallelism(size: int, min_size: int, max_size: int) -> int:
    """Return a chunk size between the limits that gives `size` items enough chunks for threads."""
    return min(max(size // OPTIONS.min_parallel_chunks + 1, min_size), max_size)


def choose_chunk_size(
    batch: Batch, keeps_axes: bool, needs_buffers: bool, has_collectors: bool = False
) -> int:
    """Return the pairs in a chunk. With `needs_buffers`, each pair's group or error is stored."""
    if batch.forecasts:
        return _choose_forecast_chunk_size(batch, is_in_place=not keeps_axes and batch.is_direct())
    if batch.size * batch.model_count <= OPTIONS.chunk_rows:
        return OPTIONS.chunk_rows
    if not (batch.is_direct() or (batch.segmented and not keeps_axes)):
        size = get_chunk_rows(len(batch.numbers))
        # A broadcast operand is expanded once for many chunks, and then takes no more time.
        is_broadcast = any(operand.shape != batch.shape for operand in batch.numbers)
        return 2 * size if is_broadcast and len(batch.shape) > 1 else size
    if needs_buffers:
        return OPTIONS.chunk_rows
    if has_collectors:  # they double the Python time of a chunk, which holds the GIL
        return 2 * limit_for_parallelism(batch.size, OPTIONS.chunk_rows, 2 * OPTIONS.max_chunk_rows)
    return limit_for_parallelism(batch.size, OPTIONS.chunk_rows, OPTIONS.max_chunk_rows)


def _choose_forecast_chunk_size(batch: Batch, is_in_place: bool) -> int:
    """The summaries of quantiles and members go through buffers, even if the columns do not."""
    column_count = sum(forecast.size or 1 for forecast in batch.forecasts or ())
    buffer_count = _SUMMARY_COLUMNS * batch.model_count if is_in_place else 5 + 2 * column_count
    size = get_chunk_rows(buffer_count)
    if len(batch.predictions) > batch.model_count:  # each column costs Python time in each chunk
        return size
    min_size = max(OPTIONS.chunk_rows // column_count, OPTIONS.min_chunk_rows)
    max_size = max(OPTIONS.max_chunk_rows // column_count, min_size)
    return min(size, limit_for_parallelism(batch.size, min_size, max_size))
