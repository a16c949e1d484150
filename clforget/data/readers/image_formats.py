"""Which files are pictures, and which of those are read."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path

from PIL import Image, UnidentifiedImageError
from pillow_heif import HeifImageFile, is_supported

Image.init()
#: Not all that Pillow opens: it hands PostScript to an interpreter.
PICTURE_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "WEBP") if name in Image.OPEN
]
SAVE_IT = "Save it as PNG or JPEG, or remove it."
#: Pillow also registers endings for documents, films and arrays.
NOT_PICTURES = ("PDF", "MPEG", "HDF5", "BUFR", "GRIB", "ICO")
PICTURE_SUFFIXES = {
    *(suffix for suffix, name in Image.registered_extensions().items() if name not in NOT_PICTURES),
    *(".heic", ".heics", ".heif", ".heifs", ".hif"),
    *(".svg", ".jxl", ".exr", ".dcm", ".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}


def open_picture(file: Path | BytesIO) -> Image.Image:
    """HEIC is opened apart, since registering it with Pillow would change the caller's whole process."""
    try:
        return Image.open(file, formats=PICTURE_FORMATS)
    except UnidentifiedImageError:
        if isinstance(file, BytesIO):
            file.seek(0)
        with suppress(SyntaxError):  # Pillow's word for a file of another format
            if is_supported(file):
                return HeifImageFile(file)
        raise


def is_picture(file: Path) -> bool:
    """By its ending, whether or not that format is read. Under another ending or none, by its first bytes."""
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return True
    try:
        open_picture(file).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
