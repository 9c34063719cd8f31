"""`.npy` files."""

from typing import BinaryIO

from numpy.lib import format as npy_format

from errfold.errors import InputError
from errfold.formats.binary import ArrayLayout, open_binary_array
from errfold.messages import Hint
from errfold.runtime.lazy_array import LazyArray


def open_npy_array(name: str, description: str, file: BinaryIO, size: int) -> LazyArray:
    """Return the array in the next `size` bytes of `file`. `description` is for messages."""
    start = file.tell()
    if file.read(2) == b"PK":
        advice = Hint(
            python="pass one of its arrays, np.load(path)[key]",
            command="give it the extension .npz",
        )
        raise InputError("{file} is an .npz archive: {advice}", file=description, advice=advice)
    file.seek(start)
    try:
        if npy_format.read_magic(file) == (1, 0):
            layout = ArrayLayout(*npy_format.read_array_header_1_0(file))
        else:
            layout = ArrayLayout(*npy_format.read_array_header_2_0(file))
    except Exception as error:  # a corrupt header can raise any exception, as in the tokenizer
        raise InputError(
            "{file} is not a .npy file ({error})", file=description, error=error
        ) from None
    if layout.dtype.hasobject:
        raise InputError("{file} holds pickled objects, which are never loaded", file=description)
    expected_size = file.tell() - start + layout.byte_count
    if size < expected_size:
        raise InputError(
            "{file} is truncated: it has {size:,} of {expected:,} bytes",
            file=description,
            size=size,
            expected=expected_size,
        )
    if size > expected_size:
        raise InputError(
            "{file} has {count:,} bytes after its array: was it appended to?",
            file=description,
            count=size - expected_size,
        )
    return open_binary_array(name, file, layout)
