"""netCDF files with a checksum after their end, where it travels with the file and other readers ignore it.

HDF5 can crash or loop for ever on a damaged file, so it sees only bytes that have been checked.
"""

from __future__ import annotations

import io
import subprocess
import sys
import zlib
from pathlib import Path

import xarray as xr

from jbirl.core.errors import InputError

Groups = dict[str, xr.Dataset]
"""By name. The root's is empty."""

MARK = "jbirl checksum: the file ends with the CRC-32 of all that comes before"
"""Also a root attribute, so that a file which has lost its end does not pass for one that never had a checksum."""
CHECKSUM_BYTES = 4

TRIAL_SECONDS, TRIAL_BYTES_A_SECOND = 20, 10**7
TRIAL = """
import io, sys, h5py
def read(_, item):
    dict(item.attrs), isinstance(item, h5py.Dataset) and item[()]
with h5py.File(io.BytesIO(sys.stdin.buffer.read())) as file:
    read("", file), file.visititems(read)
    print(file.attrs["format_version"].item())
"""


def write_groups(file: Path, groups: Groups) -> None:
    tree = xr.DataTree.from_dict({f"/{name}": group for name, group in groups.items()})
    tree.attrs["checksum"] = MARK
    # Built in memory, since HDF5 can crash the process when the disk fills under it.
    with io.BytesIO() as image:
        tree.to_netcdf(image, engine="h5netcdf")
        image.seek(0, io.SEEK_END)
        image.write(MARK.encode())
        image.write(_checksum(image.getbuffer()))
        file.write_bytes(image.getbuffer())
    # A tree is a cycle, which would keep each checkpoint's draws until Python next collects garbage.
    tree.children = {}


def read_groups(file: Path, newest_version: int) -> Groups:
    data = file.read_bytes()
    if _checksum(memoryview(data)[:-CHECKSUM_BYTES]) != data[-CHECKSUM_BYTES:]:
        # Where a later format keeps its checksum is not known.
        _require_readable(file, _version_by_trial(file, data), newest_version)
        if MARK.encode() in data:
            raise InputError(f"{file} is damaged, or was changed since jbirl wrote it: its checksum is wrong")
    with xr.open_datatree(io.BytesIO(data), engine="h5netcdf") as tree:
        _require_readable(file, tree.attrs["format_version"], newest_version)
        return {node.path.lstrip("/"): node.to_dataset().load() for node in tree.subtree}


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES)


def _require_readable(file: Path, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{file} has format version {version}, and this jbirl reads up to {newest}. Upgrade jbirl")


def _version_by_trial(file: Path, data: bytes) -> int:
    """Read all of a file that no checksum vouches for, in a process that can be spared."""
    command = [sys.executable, "-P", "-c", TRIAL]
    seconds = TRIAL_SECONDS + len(data) / TRIAL_BYTES_A_SECOND
    try:
        trial = subprocess.run(command, input=data, capture_output=True, check=True, timeout=seconds)
    except subprocess.SubprocessError:
        raise InputError(f"{file} is damaged or was not written by jbirl") from None
    return int(trial.stdout.split()[-1])
