"""Content hashes of image files.

The *pixel hash* identifies an image: renaming the file or editing its metadata does not change it.
The *file hash* covers all bytes. It is a cache key, so that an unchanged file is not decoded again.
"""

import io
import os
import re
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image
from tqdm import tqdm

import ipt
from ipt_tools.hashing import hash_value

# Saved models hold hashes, so these two must not change.
HASH_LENGTH = 12  # In hexadecimal digits.
JPEG_DECODE_SIZE = (256, 256)  # A JPEG is decoded at a reduced scale, but no smaller than this.

THREAD_COUNT = 4
MAX_PENDING_FILES = 64  # An interrupt may have to wait for this many.

# For each EXIF orientation, the transpose that restores the stored pixels.
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
# A HEIF file keeps its rotation and mirroring in boxes of 9 bytes. This matches their type.
HEIF_ORIENTATION_BOX = re.compile(rb"(?<=\x00\x00\x00\x09)(irot|imir)")
HEIF_IGNORED_BOX = b"free"


@dataclass(frozen=True)
class HashedImage:
    path: Path
    file_hash: str
    pixel_hash: str


def hash_images(paths: list[Path], cache: Mapping[str, str]) -> list[HashedImage]:
    """Hash the files at `paths` on threads. `cache` maps known file hashes to pixel hashes.

    A file that cannot be read or decoded gets a placeholder hash. Encoding it reports the error.
    """
    known_hashes = set(cache.values())

    def hash_image(path: Path) -> HashedImage:
        file_hash = hash_bytes(os.fsencode(path))
        try:
            data = path.read_bytes()
            file_hash = hash_bytes(data)
            pixel_hash = cache.get(file_hash) or hash_pixels(data, known_hashes)
        except Exception:  # Each of Pillow's decoders has errors of its own.
            pixel_hash = file_hash
        return HashedImage(path, file_hash, pixel_hash)

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        images = executor.map(hash_image, paths, buffersize=MAX_PENDING_FILES)
        return list(tqdm(images, "hashing", len(paths), leave=False, disable=None))


def hash_pixels(data: bytes, known_hashes: Container[str] = ()) -> str:
    """Hash the pixels in the image file `data`, ignoring all of its metadata.

    Models of version 0.4 hold the hash of a TIFF or a HEIC with its orientation applied. That hash
    is returned instead if only it is among `known_hashes`.
    """
    with ipt.open_image(io.BytesIO(data), JPEG_DECODE_SIZE) as image:
        stored = undo_orientation(image, data)
        stored_hash = hash_decoded_pixels(stored)
        if stored is image or not known_hashes or stored_hash in known_hashes:
            return stored_hash
        oriented_hash = hash_decoded_pixels(image)
        return oriented_hash if oriented_hash in known_hashes else stored_hash


def undo_orientation(image: Image.Image, data: bytes) -> Image.Image:
    """Restore `image`, opened from `data`, to the orientation in which its pixels are stored.

    Only the TIFF and HEIF decoders apply an orientation. If none was applied, the result is
    `image` itself.
    """
    if image.format == "TIFF":
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in INVERSE_TRANSPOSES:
            return image.transpose(INVERSE_TRANSPOSES[orientation])
    elif image.format == "HEIF":
        # Transposing back would be inexact: at odd sizes, libheif upsamples the chroma differently.
        unrotated = HEIF_ORIENTATION_BOX.sub(HEIF_IGNORED_BOX, data)
        if unrotated != data:
            return Image.open(io.BytesIO(unrotated))
    return image


def hash_decoded_pixels(image: Image.Image) -> str:
    pixels = image.tobytes()
    return hash_bytes(repr((image.mode, image.size, image.getpalette())).encode() + pixels)


def hash_bytes(data: bytes) -> str:
    return hash_value(data)[:HASH_LENGTH]
