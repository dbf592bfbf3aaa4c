"""Shipping folders of code to hosts that share no file system with the owner."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from meshcore._base.errors import InvalidValue

MAX_BYTES, MAX_FILES = 256 << 20, 50_000


def pack_code(folders: Sequence[Path]) -> bytes:
    """It blocks. Each folder goes under its position and its name."""
    files, size = [], 0
    try:
        for position, folder in enumerate(folders):
            for path in _files_in(folder):
                files.append((path, Path(str(position), folder.name, path.relative_to(folder))))
                if (size := size + path.stat().st_size) > MAX_BYTES or len(files) > MAX_FILES:
                    raise InvalidValue(
                        f"code= is past the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files, "
                        f"at {str(path)!r}; name narrower folders"
                    )
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
            for path, name in files:
                archive.write(path, name)
    except (OSError, UnicodeError) as error:
        raise InvalidValue(f"code= cannot be read: {error}") from error
    return data.getvalue() if files else b""


def unpack_code(data: bytes, into: str) -> list[str]:
    """The entries for `sys.path`: each folder, or for a package the one around it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            os.chmod(archive.extract(member, into), member.external_attr >> 16 & 0o777)
    folders = sorted(Path(into).glob("*/*"), key=lambda folder: int(folder.parent.name))
    return [str(each.parent if (each / "__init__.py").exists() else each) for each in folders]


def _files_in(folder: Path) -> Iterator[Path]:
    def give_up(error: OSError) -> NoReturn:
        raise error

    for parent, folders, names in os.walk(folder, onerror=give_up, followlinks=True):
        folders[:] = sorted(name for name in folders if _is_code(Path(parent, name)))
        shown = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, shown)


def _is_code(folder: Path) -> bool:
    is_a_loop = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
    is_hidden = folder.name.startswith(".") or folder.name == "__pycache__"
    return not (is_hidden or is_a_loop or (folder / "pyvenv.cfg").exists())
