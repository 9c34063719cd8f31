"""Fast, accurate error metrics for predictions, in one pass over data of any size.

`evaluate` scores arrays, `evaluate_table` scores data frames and Parquet or CSV files, and an
`Accumulator` scores chunks as they arrive. Functions such as `mae` return one metric, and `Metric`
defines a custom one.

>>> import errfold as ef
>>> ef.mae([2, 4, 6, 8], [3, 4, 5, 4])
1.5
"""

import sys as _sys
from typing import TYPE_CHECKING

from errfold.version import __version__ as __version__

if TYPE_CHECKING:
    from errfold.api import MetricFunction
    from errfold.public import *  # noqa: F403

    def __getattr__(name: str) -> MetricFunction: ...

else:
    # Modules are imported on first attribute access, so that `errfold --help` does not import
    # Numba, nor `errfold.mae` the table readers.
    def __getattr__(name: str) -> object:
        from errfold.runtime.libraries import pause_garbage_collection

        with pause_garbage_collection(promotes_objects="errfold.public" not in _sys.modules):
            from errfold.public import get_public_object

            value = globals()[name] = get_public_object(name)
        return value

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
