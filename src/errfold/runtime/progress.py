"""The progress bar."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]


def open_progress_bar(
    is_shown: bool, total: int | None = None, unit: str = "pairs"
) -> contextlib.AbstractContextManager[Advance | None]:
    """Show a bar on stderr. It starts again if a percentile needs another pass."""
    return _open_tqdm(total, unit) if is_shown else contextlib.nullcontext()


@contextlib.contextmanager
def _open_tqdm(total: int | None, unit: str) -> Iterator[Advance]:
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(total=total, unit=f" {unit}", unit_scale=True, leave=None) as bar:

        def advance(pair_count: int) -> None:
            with lock:
                if bar.n == total:
                    bar.reset()
                bar.update(pair_count)

        yield advance
