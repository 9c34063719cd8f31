"""Types for the annotations of kernels and intrinsics. Import them only under TYPE_CHECKING."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Context as TypingContext
from numba.core.typing.templates import Signature
from numpy.typing import NDArray

__all__ = ["BaseContext", "CompileResult", "Dispatcher", "Signature", "TypingContext"]

type FloatArray = NDArray[np.float64]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
# An operand of any numeric dtype, which `loading` decodes, or the segment table of one.
type OperandArray = NDArray[np.generic]

# One float for each slot of a state, or for each centred variable.
type Sums = tuple[float, ...]
type Centres = tuple[float, ...]

# The first seven arguments of each aggregation kernel. `spec` names the indices.
type Operands = tuple[
    OperandArray,
    OperandArray,
    OperandArray | None,
    OperandArray | None,
    FloatArray | None,
    tuple[OperandArray, ...],
    tuple[float, ...],
]

# The last argument of each aggregation kernel: the buffer of undefined indices, which for a
# program that ranks pairs is in a tuple with the two arrays of `BlockSummaries`.
type Outputs = Int64Array | tuple[Int64Array, Int64Array, FloatArray]

# The result of `numba.extending.intrinsic`, which only compiled code can call.
type Intrinsic = Callable[..., Any]
type Values = Sequence[ir.Value]
type CodeGenerator = Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]
# The return value of a function that is decorated with `intrinsic`.
type Lowering = tuple[Signature, CodeGenerator]
