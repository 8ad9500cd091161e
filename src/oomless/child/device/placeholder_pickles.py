"""`torch.save` leaves a hole for each placeholder tensor, and `torch.load` makes a placeholder of a hole."""

import errno
import os
from typing import Any

import torch

from oomless.child.device import placeholders, shadows
from oomless.runtime.hooks.patching import around

_LARGE_BYTES = 2 * shadows.SMALL_FLOATS
_BLOCK_BYTES = 1 << 16  # a hole starts and ends on a block of the file system


class _Archive:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


class _Writer(_Archive):
    def write_record(self, name: str, data: Any, size_bytes: int) -> None:
        if isinstance(data, torch.UntypedStorage) and placeholders.is_placeholder_storage(data):
            self._archive.write_record_metadata(name, size_bytes)
        else:
            self._archive.write_record(name, data, size_bytes)


class _Reader(_Archive):
    def __init__(self, archive: Any, path: str) -> None:
        super().__init__(archive)
        self._path = path

    def get_storage_from_record(self, name: str, size_bytes: int, kind: Any) -> Any:
        if size_bytes > _LARGE_BYTES and _is_hole(self._path, self._archive.get_record_offset(name), size_bytes):
            tensor = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
            placeholders.adopt(tensor)
            return tensor
        return self._archive.get_storage_from_record(name, size_bytes, kind)


def _is_hole(path: str, start: int, size_bytes: int) -> bool:
    with open(path, "rb") as file:
        try:
            return os.lseek(file.fileno(), start + _BLOCK_BYTES, os.SEEK_DATA) >= start + size_bytes - _BLOCK_BYTES
        except OSError as error:
            return error.errno == errno.ENXIO


def _placeholder_on_host() -> None:
    """A storage has no type, so its copy from the card is one of bytes, which would be filled in."""

    @around(torch.UntypedStorage, "cpu")
    def cpu(original: Any, storage: Any) -> Any:
        if storage.device.type != "cuda" or storage._cdata in shadows.known:
            return original(storage)
        copy = torch.UntypedStorage(storage.nbytes(), device="cpu")
        if storage.nbytes() <= _LARGE_BYTES:
            return copy.fill_(0)
        placeholders.adopt_storage(copy)
        return copy


def install() -> None:
    _placeholder_on_host()

    @around(torch.serialization._open_zipfile_writer_file, "__enter__")
    def open_writer(original: Any, opener: Any) -> Any:
        return _Writer(original(opener))

    @around(torch.serialization._open_zipfile_reader, "__init__")
    def open_reader(original: Any, opener: Any, source: Any) -> None:
        original(opener, source)
        path = getattr(source, "name", None)
        if isinstance(path, (str, os.PathLike)):
            opener.file_like = _Reader(opener.file_like, os.fspath(path))
