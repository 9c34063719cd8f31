"""`.npz` files, which are ZIP archives of `.npy` files."""

import contextlib
import os
import shutil
import struct
import tempfile
import weakref
import zipfile

from errfold.formats.array_file import ArrayFile, FileArray, translate_read_errors
from errfold.formats.npy import open_npy_array

# The fixed part of the header before each member. It ends in the lengths of two further fields.
_LOCAL_HEADER = struct.Struct("<26xHH")
_BUFFER_BYTES = 1 << 20


class NpzFile(ArrayFile):
    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self.path = path
        self._stack = stack
        with translate_read_errors(path), zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self.names = [*self._members]

    def open(self, name: str, role: str) -> FileArray:
        member = self._members[name]
        description = f"{name!r} in {self.path}"
        if member.compress_type != zipfile.ZIP_STORED:
            with open(self._extract_member(member, description), "rb") as file:
                return FileArray(open_npy_array(role, description, file, member.file_size))
        with open(self.path, "rb") as file:
            with translate_read_errors(description):
                self._copy_member(member, os.devnull)
                file.seek(member.header_offset)
                file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            return FileArray(open_npy_array(role, description, file, member.file_size))

    def _extract_member(self, member: zipfile.ZipInfo, description: str) -> str:
        """Decompress a member to a temporary file, which allows random access."""
        directory = tempfile.mkdtemp(prefix="errfold-")
        self._stack.callback(weakref.finalize(self, _remove_directory, directory, os.getpid()))
        path = os.path.join(directory, "member.npy")
        with translate_read_errors(f"{description}, which is extracted to {directory},"):
            self._copy_member(member, path)
        return path

    def _copy_member(self, member: zipfile.ZipInfo, target_path: str) -> None:
        """`zipfile` verifies the CRC when it reaches the member's end."""
        with (
            zipfile.ZipFile(self.path) as archive,
            archive.open(member) as source,
            open(target_path, "wb") as target,
        ):
            shutil.copyfileobj(source, target, _BUFFER_BYTES)


def _remove_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        shutil.rmtree(directory, ignore_errors=True)
