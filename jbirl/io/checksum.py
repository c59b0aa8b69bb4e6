"""A checksum after the end of a netCDF file, where it travels with the file and other readers ignore it.

It is checked before HDF5 sees a byte, since HDF5 can crash or loop for ever on a damaged file.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

MARK = "jbirl checksum: the file ends with the SHA-256 of all that comes before"
"""Also a root attribute, so that a file which has lost its end does not pass for one that never had a checksum."""
DIGEST_BYTES = 32


def write_with_checksum(path: Path, image: bytes | memoryview) -> None:
    digest = hashlib.sha256(image)
    digest.update(MARK.encode())
    with path.open("wb") as file:
        file.writelines((image, MARK.encode(), digest.digest()))


def has_checksum(data: bytes) -> bool:
    return MARK.encode() in data


def is_intact(data: bytes) -> bool:
    return hashlib.sha256(memoryview(data)[:-DIGEST_BYTES]).digest() == data[-DIGEST_BYTES:]
