"""Which files are pictures, and which of those are read."""

from pathlib import Path

from PIL import Image
from pillow_heif import register_heif_opener

Image.init()
register_heif_opener()
#: Not all that Pillow opens: it hands PostScript to an interpreter.
PICTURE_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "AVIF", "BMP", "GIF", "HEIF", "JPEG2000", "PPM", "TIFF", "WEBP")
    if name in Image.OPEN
]
SAVE_IT = "Save it as PNG or JPEG, or remove it."
#: Pillow also registers endings for documents, films and arrays.
NOT_PICTURES = ("PDF", "MPEG", "HDF5", "BUFR", "GRIB", "ICO")
PICTURE_SUFFIXES = {
    *(suffix for suffix, name in Image.registered_extensions().items() if name not in NOT_PICTURES),
    *(".svg", ".jxl", ".exr", ".dcm", ".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}


def is_picture(file: Path) -> bool:
    """By its ending, whether or not that format is read. Under another ending or none, by its first bytes."""
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return True
    try:
        Image.open(file, formats=PICTURE_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
