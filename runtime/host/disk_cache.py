"""Compiled code on disk: a file for each key, in a folder that processes may share and only its owner can write to.

An entry starts with a digest of its key and its content, so one that is cut, damaged or misnamed is never used. Every
key includes our own source, and the libraries that shape the code. No failure here is an error: it is only a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...ir.support.platform import is_private

# A key's first digit picks one of 16 shelves. Each is bounded by itself, so that a write looks at few files.
_SHELF_BYTES = 1 << 26
_SHELF_ENTRIES = 256
# A shelf is trimmed to this share of both limits, so that many small entries fit before the next look at their sizes.
_FILL = 7 / 8
MOST_BYTES = 16 * _SHELF_BYTES
LARGEST_ENTRY = _SHELF_BYTES // 2
_SUFFIX = ".mmcache"
_DIGEST_BYTES = hashlib.sha256().digest_size

_PACKAGE = Path(__file__).parents[2]
_SOURCE_FOLDERS = ("ir", "passes", "runtime", "frontend")
_LIBRARIES = ("llvmlite", "numpy", "scipy", "ml_dtypes")  # the last three compute the folded constants
_IMPORTED_AT = time.time()


def cache_folder() -> Path | None:
    """`MINORMAJOR_CACHE`, or else the user's own place for caches. None if it is "off"."""
    setting = os.environ.get("MINORMAJOR_CACHE")
    if setting:
        return None if setting == "off" else Path(setting).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("minormajor", appauthor=False)


def _source_files(folder: str | Path) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _source_files(entry.path)


@functools.cache
def _code_version() -> bytes | None:
    """By each file's size and time, as Python knows its bytecode. None if the source may not be the one that runs."""
    sources = sorted(path for top in _SOURCE_FOLDERS for path in _source_files(_PACKAGE / top))
    specs = map(importlib.util.find_spec, _LIBRARIES)  # by the file that an upgrade replaces
    files = {path: os.stat(path) for path in (*sources, *(spec.origin for spec in specs if spec and spec.origin))}
    now = time.time()
    if not sources or any(_IMPORTED_AT < files[path].st_mtime <= now for path in sources):
        return None
    return hashlib.sha256(repr([(path, x.st_size, x.st_mtime_ns) for path, x in files.items()]).encode()).digest()


class Entry(NamedTuple):
    """The place of one key, which may be empty."""

    path: Path

    @staticmethod
    def of(key: Iterable[bytes | memoryview]) -> Entry | None:
        """None if the cache is off or cannot be trusted; then `key` is not even read."""
        try:
            folder = cache_folder()
            if folder is None or (version := _code_version()) is None:
                return None
            if not os.path.exists(folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            if not is_private(folder):
                return None
        except (OSError, ValueError, RuntimeError):  # the last, if there is no home folder
            return None
        digest = hashlib.sha256(version)
        for part in key:
            digest.update(len(part).to_bytes(8))
            digest.update(part)
        name = digest.hexdigest()
        return Entry(folder / name[0] / f"{name}{_SUFFIX}")

    def _seal(self, content: bytes) -> bytes:
        digest = hashlib.sha256(self.path.name.encode())
        digest.update(content)
        return digest.digest()

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes() if is_private(self.path.parent) else b""
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != self._seal(content):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # so that it is among the last to be dropped
        return content

    def write(self, content: bytes) -> None:
        """Whole or not at all. It need not reach the disk, since a cut entry is only a miss."""
        if len(content) > LARGEST_ENTRY:
            return
        shelf = self.path.parent
        draft = shelf / f"{secrets.token_hex(8)}{_SUFFIX}"
        try:
            shelf.mkdir(0o700, exist_ok=True)
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(self._seal(content) + content)
            draft.replace(self.path)
            is_small = len(content) + _DIGEST_BYTES <= (1 - _FILL) * _SHELF_BYTES / _SHELF_ENTRIES
            if not is_small or len(os.listdir(shelf)) > _SHELF_ENTRIES:
                _trim(shelf)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()


def _sizes(paths: Iterable[Path]) -> dict[Path, int]:
    """Newest first. Another process may be dropping them meanwhile."""
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime)}


def _trim(shelf: Path) -> None:
    total = 0
    for count, (path, size) in enumerate(_sizes(shelf.glob(f"*{_SUFFIX}")).items(), 1):
        total += size
        if total > _FILL * _SHELF_BYTES or count > _FILL * _SHELF_ENTRIES:
            path.unlink(missing_ok=True)


def stored_sizes(folder: Path) -> dict[Path, int]:
    """Our own files in a folder, which may hold others."""
    return _sizes(folder.glob(f"?/*{_SUFFIX}"))
