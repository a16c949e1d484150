"""A file's bytes, out of its compression."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath

import pyarrow as pa

from clforget.errors import UserError, first_line


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _unzip(packed: bytes) -> bytes:
    with zipfile.ZipFile(pa.BufferReader(packed)) as archive:
        files = [file for file in archive.infolist() if not (file.is_dir() or is_hidden(PurePath(file.filename)))]
        if len(files) != 1:
            raise UserError(f"the archive holds {len(files)} files. Unpack it, and name a file or the folder.")
        return archive.read(files[0])


def _by_arrow(codec: str) -> Callable[[bytes], bytes]:
    return lambda packed: pa.CompressedInputStream(pa.BufferReader(packed), codec).read()


DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".gzip": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".lzma": lzma.decompress,
    ".zst": _by_arrow("zstd"),
    ".zstd": _by_arrow("zstd"),
    ".lz4": _by_arrow("lz4"),
    ".zip": _unzip,
}


def format_of(path: Path) -> str:
    """The ending that says how a file is read: `.csv` for `rows.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def read_bytes(path: Path) -> bytes:
    content, decompress = path.read_bytes(), DECOMPRESSORS.get(path.suffix.lower())
    try:
        return decompress(content) if decompress else content
    except UserError:
        raise
    except (OSError, EOFError, RuntimeError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"it is damaged, or is not a {path.suffix} file: {first_line(error)}") from None
