"""Named arrays in groups, to and from netCDF-4. It spares a fit the import of xarray, which opens the same files."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from jbirl.io.checksum import write_with_checksum


@dataclass
class Group:
    variables: dict[str, tuple[str, Any]]
    """Each one's dimension names, joined by spaces, and its values: an array or a tuple of labels."""
    attributes: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.variables[name][1]


def write_groups(path: Path, groups: dict[str, Group]) -> None:
    """The group named "" is the root."""
    # Built in memory, since HDF5 can crash the process when the disk fills under it.
    image = io.BytesIO()
    with h5netcdf.File(image, "w") as file:
        for name, group in groups.items():
            target = file.create_group(name) if name else file
            target.attrs.update(group.attributes)
            for variable, (dimensions, values) in group.variables.items():
                array = np.array(values, h5py.string_dtype()) if isinstance(values, tuple) else np.asarray(values)
                for dimension, size in zip(dimensions.split(), array.shape, strict=True):
                    if dimension not in target.dimensions:
                        target.dimensions[dimension] = size
                target.create_variable(variable, tuple(dimensions.split()), array.dtype, data=array)
    write_with_checksum(path, image.getbuffer())


def read_groups(data: bytes) -> dict[str, Group]:
    def read(source: Any) -> Group:
        variables = {}
        for name, variable in source.variables.items():
            values = np.asarray(variable[...])
            decoded = tuple(label.decode() for label in values) if values.dtype == object else values
            variables[name] = " ".join(variable.dimensions), decoded
        return Group(variables, {name: np.asarray(value).tolist() for name, value in source.attrs.items()})

    with h5netcdf.File(io.BytesIO(data), "r", decode_vlen_strings=False) as file:
        return {"": read(file)} | {name: read(group) for name, group in file.groups.items()}
