"""Reading files with clear refusals, and writing them whole or not at all."""

import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from trtconv.errors import Error
from trtconv.scratch import scratch_folder

PathLike = str | os.PathLike[str]


def read_bytes(path: PathLike, size: int = -1) -> bytes:
    """Reads a file that must hold something: its first `size` bytes, or all."""
    try:
        if _is_stream(Path(path)) and not Path(path).is_dir():  # It may never end, and cannot be read twice.
            raise Error(f"{path} is a pipe or a device. Save its content as a file.")
        with Path(path).open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    if not data:
        raise Error(f"{path} is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return data


def kind_of(start: bytes) -> Literal["onnx", "engine", "checkpoint"] | None:
    """What a file that starts with these 16 bytes looks like."""
    if start[1:4] == b"trt":
        return "engine"
    zip_or_pickle = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
    if start.startswith(zip_or_pickle) or start[4:10] == b'\0\0\0\0{"':  # That is safetensors.
        return "checkpoint"
    return "onnx" if start.startswith(b"\x08") else None


def check_writable(path: PathLike) -> None:
    """Refuses a hopeless destination before any long work is done."""
    target = Path(path)
    try:
        if stat.S_ISDIR(target.stat().st_mode):
            raise Error(f"cannot write {path}: it is a folder. Name a file.")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}.") from None
    if not target.parent.is_dir():
        raise Error(f"cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target if _is_stream(target) else target.resolve().parent, os.W_OK):
        raise Error(f"cannot write {path}: permission denied.")


def same_file(first: PathLike, second: PathLike) -> bool:
    return os.path.exists(first) and os.path.exists(second) and Path(first).samefile(second)  # noqa: PTH110


def check_distinct(source: PathLike, destination: PathLike) -> None:
    """Refuses to replace an input, or a model's external data, by an output of another kind."""
    if same_file(source, destination):
        raise Error(f"the output {destination} would replace the input. Name another file.")
    if Path(destination).is_file() and Path(source).is_file() and kind_of(read_bytes(source, 16)) in ("onnx", None):
        from trtconv.external_data import data_files

        spare_data(source, data_files(Path(source)), destination)


def spare_data(model: PathLike, data_files: Iterable[Path], destination: PathLike) -> None:
    if any(same_file(data, destination) for data in data_files):
        raise Error(f"the output {destination} would replace the weights of {model}. Name another file.")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to. On success that file, and any written beside it, take their places at `path`."""
    check_writable(path)
    try:
        if _is_stream(Path(path)):  # A rename would replace /dev/null or a pipe.
            yield Path(path)
            return
        target = Path(path).resolve()
        with scratch_folder(target.parent) as folder:
            draft = folder / target.name
            yield draft
            written = sorted(folder.iterdir(), key=lambda file: file == draft)
            for file in written:
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
                if (old := target.with_name(file.name)).exists():
                    with suppress(PermissionError):  # Only root may give a file away.
                        os.chown(file, old.stat().st_uid, old.stat().st_gid)
                    shutil.copymode(old, file)
            for file in written:
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}.") from None


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_json(path: PathLike, document: object) -> None:
    write_bytes(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())
