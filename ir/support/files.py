"""Files: written whole or not at all, with failures as our own errors."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from .errors import BadType, BadValue

FilePath = str | os.PathLike[str]


class BadFile(BadValue, OSError):
    """A file that cannot be read or written."""


class MissingFile(BadFile, FileNotFoundError):
    pass


@contextlib.contextmanager
def accessing(path: FilePath, verb: str) -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"expected a path, not {type(path).__name__}")
    try:
        yield Path(path)
    except (OSError, ValueError) as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else BadFile
        raise kind(f"cannot {verb} {os.fspath(path)[:200]!r}: {getattr(error, 'strerror', None) or error}") from None


def write_whole(path: FilePath, data: bytes) -> None:
    """Replace a file in one step, so that a failure or a reader never sees part of it."""
    with _drafted(path, data):
        pass


def write_together(files: Mapping[Path, bytes]) -> None:
    """Likewise, and none is replaced until all have been written."""
    with contextlib.ExitStack() as drafts:
        for path, data in files.items():
            drafts.enter_context(_drafted(path, data))


@contextlib.contextmanager
def _drafted(path: FilePath, data: bytes) -> Iterator[None]:
    """The data lies beside the file during the block, and takes its place if the block ends well."""
    with contextlib.ExitStack() as cleanup:
        with accessing(path, "write") as given:
            draft = target = Path(os.path.realpath(given))
            if given.exists() and not given.is_file():  # a pipe or a device must stay what it is
                given.write_bytes(data)
            else:
                draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
                with draft.open("xb") as file:
                    cleanup.callback(draft.unlink, missing_ok=True)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, draft)
        yield
        if draft != target:
            with accessing(path, "write"):
                draft.replace(target)
