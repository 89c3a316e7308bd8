"""Make what was written survive a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's contents, or the names in a directory, are on the disk."""
    if os.name != "posix":  # Windows opens no directory, and syncs no file that is opened for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(partial: Path, path: Path) -> None:
    """Give a finished file or directory its name. Its contents reach the disk first, and then the name."""
    for part in (*partial.rglob("*"), partial):
        sync(part)
    partial.replace(path)
    sync(path.parent)
