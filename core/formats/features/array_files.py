"""Named arrays from .npy, .npz, .safetensors, .pt and HDF5 files. Nothing is unpickled."""

import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

ARRAY_SUFFIXES = frozenset([".npy", ".npz", ".safetensors", ".pt"])
MAX_BYTES = 2 << 30
_TORCH_TYPES = {"Half": "<f2", "Float": "<f4", "Double": "<f8", "BFloat16": "<u2"}
_TORCH_HELPERS = {"torch._utils _rebuild_tensor_v2", "collections OrderedDict"}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """A lone array has the name ''. A damaged file can raise nearly anything."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {"": np.lib.format.open_memmap(path, "r")}
    if suffix == ".safetensors":
        from safetensors.torch import load_file  # NumPy has no bfloat16

        return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        if suffix == ".pt":
            return {"": _saved_tensor(archive)}
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def read_hdf5(group: Any, name: str) -> dict[str, np.ndarray]:
    """The data set `name`, or the data sets in the group of that name."""
    import h5py

    def member(parent: Any, name: str) -> Any:
        item = parent[name] if isinstance(parent.get(name, getlink=True), h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise ValueError("it refers to another file")
        return item

    item = member(group, name)
    items = {own: member(item, own) for own in item} if isinstance(item, h5py.Group) else {"": item}
    _check_size(sum(own.nbytes for own in items.values()))
    return {own: np.asarray(array[()]) for own, array in items.items()}


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds over {MAX_BYTES >> 30} GiB")


def _saved_tensor(archive: zipfile.ZipFile) -> np.ndarray:
    """What `torch.save(tensor)` wrote, as InternVideo2's features are. Its pickle is only
    disassembled, for the type, offset, shape and strides of the raw bytes beside it."""
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    steps = [
        (op.name, value) for op, value, _ in pickletools.genops(archive.read(members["data.pkl"]))
    ]
    named = {value for op, value in steps if op == "GLOBAL"} - _TORCH_HELPERS
    types = [code for name, code in _TORCH_TYPES.items() if named == {f"torch {name}Storage"}]
    storages = [at for at, (op, _) in enumerate(steps) if op == "BINPERSID"]
    if len(types) != 1 or len(storages) != 1:
        raise ValueError("it holds more than one plain tensor, and pickles are never run")
    offset, *sizes = (value for op, value in steps[storages[0] :] if op.startswith("BININT"))
    dtype, axes = np.dtype(types[0]), len(sizes) // 2
    in_bytes: Any = [dtype.itemsize * count for count in (offset, *sizes[axes:])]  # type: ignore[operator]
    shape: Any = sizes[:axes]
    array = np.ndarray(shape, dtype, archive.read(members["data/0"]), in_bytes[0], in_bytes[1:])
    _check_size(array.nbytes)
    return (array.astype("<u4") << 16).view("<f4") if dtype.kind == "u" else array
