"""A text file as blocks of complete lines in UTF-8."""

import codecs
import os
from collections.abc import Generator, Iterable, Iterator
from typing import BinaryIO

from errfold.errors import InputError
from errfold.runtime.buffers import reuse_freed_memory
from errfold.runtime.libraries import import_optional

BLOCK_BYTES = 4 << 20
MAX_ROW_BYTES = 8 << 20
_MAX_QUOTE_SEARCH_BYTES = 1 << 14

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_BINARY_SUFFIXES = (".zip", ".xz", ".7z", ".npy", ".npz", ".feather", ".arrow")


class LongRowError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            f"is longer than {MAX_ROW_BYTES >> 20} MB, or has a quote that is not closed"
        )


def read_blocks(path: str, encoding: str) -> Generator[bytes]:
    """Yield blocks that end with a line break."""
    arrow = import_optional("pyarrow", "tables")
    suffix = os.path.splitext(path.lower())[1]
    if suffix in _BINARY_SUFFIXES:
        raise InputError(
            "a table must be Parquet, CSV or a workbook, got a {suffix} file", suffix=suffix
        )
    try:
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    except LookupError:
        raise InputError("unknown {encoding} {name!r}", name=encoding) from None
    reuse_freed_memory()
    with open(path, "rb") as file:
        stream: BinaryIO = file
        if suffix in _CODECS:
            stream = arrow.CompressedInputStream(stream, _CODECS[suffix])
        if not is_utf8:
            stream = arrow.transcoding_input_stream(arrow.input_stream(stream), encoding, "utf-8")
        is_seekable = stream is file and file.seekable()
        remainder = b""
        line_break = b"\n"
        while data := _read_bytes(stream, _choose_read_size(file) if is_seekable else BLOCK_BYTES):
            # A carriage return at the very end may be the first half of a line break.
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
            first_line_bytes = data.find(data[end - 1]) if end else len(data)
            if len(remainder) + first_line_bytes > MAX_ROW_BYTES:
                raise LongRowError
            if end:
                line_break = data[end - 1 : end]
                yield remainder + data[:end]
                remainder = data[end:]
            else:
                remainder += data
        if remainder:
            yield remainder.removesuffix(b"\r") + line_break


def _choose_read_size(file: BinaryIO) -> int:
    """Return a read size that ends on a line break, so that no partial line is copied."""
    start = file.tell()
    # Blocks shrink towards the end of the file, which balances the worker threads.
    remaining_bytes = os.fstat(file.fileno()).st_size - start
    target_bytes = min(max(remaining_bytes // 3, BLOCK_BYTES // 4, 1), BLOCK_BYTES)
    size = file.seek(start + target_bytes) + len(file.readline(1 << 12)) - start
    file.seek(start)
    return size


def _read_bytes(stream: BinaryIO, size: int) -> bytes:
    try:
        return bytes(stream.read(size))
    except OSError as error:
        if error.errno:  # an operating system error, not a decompression error
            raise
        raise InputError("the file is truncated or corrupt ({error})", error=error) from None


def split_text(text: bytes, start: int) -> Generator[bytes]:
    """Yield the lines from the offset `start`, in blocks of about `BLOCK_BYTES`."""
    while start < len(text):
        end = text.find(text[-1:], start + BLOCK_BYTES) + 1 or len(text)
        yield text[start:end]
        start = end


def align_to_quotes(text: Iterable[bytes]) -> Iterator[bytes]:
    """Move each block's end back to a nearby line break that follows an even count of quotes.

    This heuristic affects only speed: parsing still detects a block that ends inside quotes.
    """
    remainder = b""
    for block in text:
        block = remainder + block
        end = len(block)
        quote_count = block.count(b'"')
        while quote_count % 2 and end > max(len(block) - _MAX_QUOTE_SEARCH_BYTES, 0):
            start = block.rfind(block[-1:], 0, end - 1) + 1
            quote_count -= block.count(b'"', start, end)
            end = start
        if quote_count % 2 or not end:
            end = len(block)
        remainder = block[end:]
        yield block[:end]
    if remainder:
        yield remainder
