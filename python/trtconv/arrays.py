"""Arrays in .npz and .npy files."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtconv.errors import Error, quoted
from trtconv.files import PathLike, read_bytes, replacing

Array = np.ndarray[Any, Any]
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def load_arrays(path: PathLike, names: Sequence[str]) -> dict[str, Array]:
    """Reads arrays by name. One that was saved without a name serves where `names` has only one."""
    if not read_bytes(path, 64).startswith((b"PK", b"\x93NUMPY")):
        raise Error(f"{path} is not an .npz or .npy file. Write one with numpy.savez(path, name=array).")
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray) and sum(item.file_size for item in loaded.zip.filelist) > _MEMORY:
                raise MemoryError
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except MemoryError:
        raise Error(f"{path} holds arrays that do not fit in memory.") from None
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        cause = (
            "it holds Python objects, which are never loaded" if "pickle" in str(error) else f"it is damaged ({error})"
        )
        raise Error(f"cannot read {path}: {cause}.") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise Error(f"{path} is an archive of something other than arrays. Write it with numpy.savez.")
    if list(arrays) == ["arr_0"] and "arr_0" not in names:
        if len(names) != 1:
            raise Error(f"{path} holds one unnamed array, but {quoted(names)} are needed. Name them in an .npz file.")
        return {names[0]: arrays["arr_0"]}
    return arrays


def save_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file, or an .npy file if the path says so."""
    single = str(path).endswith(".npy")
    if single and len(arrays) != 1:
        raise Error(f"an .npy file holds one array, but there are {quoted(arrays)}. Name an .npz file.")
    with replacing(path) as draft, draft.open("wb") as file:
        if single:
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
            return
        # numpy.savez would take arrays named "file" or "allow_pickle" for its own arguments.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
