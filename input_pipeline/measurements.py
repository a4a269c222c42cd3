"""Files whose numbers Pillow would alter or drop: .npy, TIFFs that are not plain pictures, and deep PNGs and PPMs."""

import math
import struct
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from common.log import log, log_once
from input_pipeline.images import MAX_PIXELS, Shape

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

MOST_GUESSED_CHANNELS = 16  # a longer axis may as well count slices or images
_PILLOWS_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946, 34925)  # to LZMA, by the TIFF tag
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # photometric interpretations
_INKS = (5, 8)  # CMYK and Lab
_PREMULTIPLIED, _ALPHA = 1, 2  # extra samples


class Header(NamedTuple):
    channels: int  # with the extra ones
    dtype: str = "uint8"
    format: str = "png"
    planar: bool = False
    # What follows the grey or the colours. Scientific writers call any fourth band alpha, so theirs is doubtful.
    extra: Literal["", "alpha", "doubtful", "bands"] = ""
    palette: bool = False

    @property
    def colours(self) -> int:
        return self.channels if not self.extra else 1 if self.channels == 2 else 3


class Opened(NamedTuple):
    header: Header
    shape: Callable[[], Shape]  # upright
    load: Callable[[], Image.Image | np.ndarray]  # upright; an array is [H, W, C]


class Unclear(ValueError):
    """A whole file that does not say which image it holds. Its text has the fix."""


def open_npy(stream: IO[bytes], channels: int) -> Opened:
    """`channels` is how many are expected, or 0."""
    version = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)

    def load() -> np.ndarray:
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)

    return _opened_array(shape, _axes_by_size(shape, channels), dtype, "npy", load)


def open_deep_png(stream: IO[bytes], start: bytes) -> Opened | None:
    """None unless it has 16 bits in several channels. `start` is the file's first 26 bytes."""
    width, height, bits, colour = struct.unpack(">IIBB", start[16:26])
    if bits != 16 or not (count := {2: 3, 4: 2, 6: 4}.get(colour)):
        return None

    def load() -> np.ndarray:
        import imagecodecs

        stream.seek(0)
        return imagecodecs.png_decode(stream.read())[..., :count]

    exif = Image.Exif()
    exif.load(Image.open(stream).info.get("exif", b""))
    turn = exif.get(ExifTags.Base.Orientation, 1)
    opened = _opened_array((height, width, count), "YXC", np.dtype(np.uint16), "png", load, turn)
    return opened._replace(header=opened.header._replace(extra="" if count == 3 else "doubtful"))


def open_deep_ppm(stream: IO[bytes]) -> Opened | None:
    """None unless it has two bytes a value. Pillow would stretch grey to 65535, and cut colour to 8 bits."""
    image = Image.open(stream)
    codec, _, start, arguments = image.tile[0]
    if codec != "ppm" or not isinstance(arguments, tuple) or arguments[-1] < 256:
        return None
    shape = image.height, image.width, len(image.getbands())

    def load() -> np.ndarray:
        stream.seek(start)
        return np.frombuffer(stream.read(), ">u2", math.prod(shape)).reshape(shape)

    return _opened_array(shape, "YXC", np.dtype(np.uint16), "png", load)


def open_tiff(stream: IO[bytes], channels: int) -> Opened | None:
    """None for a picture: Pillow knows its palettes, inks, inversions and subsampling."""
    import tifffile

    tiff = tifffile.TiffFile(stream, name="image.tif", _multifile=False)  # OME's XML may name other files
    page = tiff.pages.first
    extra = _extra(tiff, page)
    if len(tiff.pages) == 1 and not tiff.is_imagej and _is_picture(page, extra, 1):  # finding the series is slow
        return None
    first = tiff.series[0]
    parts = [part for part in tiff.series if (part.shape, part.dtype) == (first.shape, first.dtype)]
    shape, axes = (len(parts), *first.shape), f"I{first.axes}"
    pages = math.prod(shape) // page.size
    if _is_picture(page, extra, pages) and not (pages > 1 and set(axes) & set("ZTC")):
        if pages > 1:
            log_once(log.warning, "Of TIFFs with several pages in colour or black and white, the first is read.")
        return None

    def load() -> np.ndarray:
        ends = (np.add(x.dataoffsets, x.databytecounts).max() for part in parts for x in part.pages if x is not None)
        if max(ends) > tiff.filehandle.size:
            raise EOFError("it is cut short")
        return np.stack([part.asarray(maxworkers=1) for part in parts])

    # tifffile itself stores an array [H, W, 5] as H pages, with no name for their axis.
    unnamed = first.axes == "QYX" and len(parts) == 1
    axes = f"I{_axes_by_size(first.shape, channels)}" if unnamed else _tiff_axes(shape, axes, channels)
    opened = _opened_array(shape, axes, first.dtype, "tif", load, page.tags.valueof("Orientation", 1))
    return opened._replace(header=opened.header._replace(extra=extra if pages == 1 else ""))


def _extra(tiff: "TiffFile", page: "TiffPage") -> Literal["", "alpha", "doubtful", "bands"]:
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _PALETTE) else 3
    if page.samplesperpixel <= colours or page.dtype is None:
        return ""
    marked = page.extrasamples[:1] in ((_PREMULTIPLIED,), (_ALPHA,)) or colours == 3 and not page.extrasamples
    if not (marked and page.samplesperpixel == colours + 1 and page.dtype.kind == "u"):
        return "bands" if colours == 3 else ""
    named = tiff.is_shaped or tiff.is_geotiff or tiff.is_imagej or tiff.is_ome or page.software.startswith("tifffile")
    scientific = named or page.bitspersample != 8
    return "doubtful" if page.extrasamples != (_PREMULTIPLIED,) and (scientific or not page.extrasamples) else "alpha"


def _is_picture(page: "TiffPage", extra: str, pages: int) -> bool:
    if page.photometric in _INKS:
        return True
    plain = page.photometric in (_BLACK_IS_ZERO, _RGB, _YCBCR) and page.bitspersample == 8
    if page.dtype not in (np.uint8, bool) or plain and page.compression not in _PILLOWS_COMPRESSIONS:
        return False
    if page.photometric in (_RGB, _YCBCR, _PALETTE):
        return extra in ("", "alpha") or page.photometric == _PALETTE
    return extra == "alpha" or page.samplesperpixel == 1 and (pages == 1 or page.bitspersample == 1)


def _tiff_axes(shape: tuple[int, ...], axes: str, channels: int) -> str:
    """With C for every axis that is taken as channels."""
    others = {axis: size for axis, size in zip(axes, shape, strict=True) if axis not in "YX" and size > 1}
    count = math.prod(size for axis, size in zip(axes, shape, strict=True) if axis not in "YX")
    plain_pages = len(others) == 1 and others.keys() <= set("IQ") and count <= MOST_GUESSED_CHANNELS
    if not (others.keys() <= set("CSE") or plain_pages or count == channels):
        found = ", ".join(f"{axis} = {size}" for axis, size in others.items())
        fix = f"Save each slice as a file, or set --config.data.channels={count} to take them as channels."
        raise Unclear(f"is a stack of slices, times or pages ({found}), not one image. {fix}")
    return "".join(axis if axis in "YX" else "C" for axis in axes)


def _axes_by_size(shape: tuple[int, ...], channels: int) -> str:
    """For an array that does not name its axes."""
    if len(shape) > 3 and shape[0] == 1:
        return "C" + _axes_by_size(shape[1:], channels)
    if len(shape) == 2:
        return "YX"
    if len(shape) != 3:
        raise Unclear(f"holds an array of shape {shape}, not one image. Save each image as a file of its own.")
    first, middle, last = shape
    if (first == channels) != (last == channels):
        return "YXC" if last == channels else "CYX"
    if last == channels or _are_channels(last, first, middle):
        return "YXC"
    if _are_channels(first, middle, last):
        return "CYX"
    fix = "If it is one image, set --config.data.channels to their number. If it is a stack, save each image as a file."
    raise Unclear(f"has the shape {shape}, which does not say which axis has the channels. {fix}")


def _are_channels(count: int, height: int, width: int) -> bool:
    return count <= MOST_GUESSED_CHANNELS and (count < min(height, width) or count != height == width)


def _opened_array(
    shape: tuple[int, ...], axes: str, dtype: np.dtype, format: str, load: Callable[[], np.ndarray], turn: int = 1
) -> Opened:
    """`turn` is an EXIF orientation."""
    if dtype.kind not in "buif" or dtype.itemsize > 8 or not math.prod(shape):
        raise Unclear(f"holds {dtype} of shape {shape}, not an image of real numbers. Convert or remove it.")
    rows, columns = axes.index("Y"), axes.index("X")
    height, width = shape[rows], shape[columns]
    count = math.prod(shape) // (height * width)
    if height * width * max(count, 4) > 4 * MAX_PIXELS:
        raise Image.DecompressionBombError

    def upright() -> np.ndarray:
        pixels = np.moveaxis(load(), (rows, columns), (0, 1)).reshape(height, width, count)
        pixels = pixels[:: -1 if turn in (3, 4, 6, 7) else 1, :: -1 if turn in (2, 3, 7, 8) else 1]
        return native(pixels.swapaxes(0, 1) if turn in (5, 6, 7, 8) else pixels)

    header = Header(count, "uint8" if dtype.kind == "b" else dtype.name, format, planar=math.prod(shape[:rows]) > 1)
    return Opened(header, lambda: (width, height) if turn in (5, 6, 7, 8) else (height, width), upright)


def native(pixels: np.ndarray) -> np.ndarray:
    """In this machine's byte order, and with true as 255, as in a picture."""
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(pixels.dtype.name, copy=False)
