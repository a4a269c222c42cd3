"""An image file → upright pixels in a run's channels and units. `_dispatch` alone chooses the decoder."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
from etils import epath
from PIL import ExifTags, Image, ImageOps

from common.storage.files import is_remote
from common.values import Values
from input_pipeline import measurements
from input_pipeline.images import MAX_PIXELS, BadFile, Decoded, ImageFile, Shape, TooLarge, to_array, unopened
from input_pipeline.measurements import Header, Opened

CONVERT_HEIC = "HEIC is not read. Convert such files to JPEG, as `mogrify -format jpg *.heic` does, and remove them."
BRIGHT = 2**14  # a 16-bit file that reaches this is a picture on its type's whole range, and no 12- or 14-bit scan
OVERSHOOT = 1.5  # of a picture that is given in Python as floats in [−1, 1], as resizing makes it
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC = (b"ftypheic", b"ftypheix", b"ftypmif1")  # phones also give them the name of a JPEG
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def _dispatch(stream: IO[bytes], start: bytes, channels: int, eight_bit: bool) -> Opened:
    """By the file's first bytes, whatever its name. The decoder that is chosen has the last word."""
    opened = None
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        opened = measurements.open_npy(stream, channels)
    elif start.startswith(_TIFF) and not eight_bit:
        opened = measurements.open_tiff(stream, channels)
    elif start.startswith(b"\x89PNG") and not eight_bit:
        opened = measurements.open_deep_png(stream, start)
    elif start.startswith((b"P5", b"P6")) and not eight_bit:
        opened = measurements.open_deep_ppm(stream)
    return opened or _open_picture(stream, eight_bit)


def _open_picture(stream: IO[bytes], eight_bit: bool) -> Opened:
    image = Image.open(stream)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    deep = image.mode.startswith(("I", "F"))
    whole_numbers = "int32" if image.mode == "I" and image.format != "PPM" else "uint16"
    dtype = "uint8" if eight_bit or not deep else "float32" if image.mode == "F" else whole_numbers

    def shape() -> Shape:
        # Pillow itself turns a TIFF's size.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]

    def load() -> Decoded:
        ImageOps.exif_transpose(image, in_place=True)
        if not deep:
            return image
        return _to_eight_bits(image) if eight_bit else np.asarray(image).astype(dtype)[..., None]

    colours = 1 if Image.getmodebase(image.mode) == "L" and image.mode != "PA" else 3
    alpha = image.has_transparency_data and not deep
    format = "png" if dtype in ("uint8", "uint16") and image.format != "TIFF" else "tif"
    palette = image.mode in ("P", "PA") and (image.format != "GIF" or _has_grey_palette(image))
    header = Header(colours + alpha, dtype, format, extra="alpha" if alpha else "", palette=palette)
    return Opened(header, shape, load)


def _has_grey_palette(image: Image.Image) -> bool:
    """Every GIF has a palette, so only a grey one hints at a mask."""
    colours = image.palette.palette if image.palette else b""
    return colours[::3] == colours[1::3] == colours[2::3]


def _stream(file: ImageFile) -> IO[bytes]:
    if file.content is not None:
        return io.BytesIO(file.content)
    return epath.Path(file.path).open("rb") if is_remote(file.path) else open(file.path, "rb")  # epath is slow


@contextlib.contextmanager
def _opened(file: ImageFile, channels: int, eight_bit: bool = False) -> Iterator[Opened]:
    """Only the header has been read on entry."""
    try:
        stream = _stream(file)
    except OSError as error:
        raise unopened(file.path, error) from None
    start = b""
    try:
        with stream:
            start = stream.read(26)
            stream.seek(0)
            yield _dispatch(stream, start, channels, eight_bit)
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS:,} pixels of up to 4 channels"
        raise TooLarge(f"{file.path} is past the limit of {limit}. Shrink or remove it.") from None
    except measurements.Unclear as error:
        raise BadFile(f"{file.path} {error}") from None
    except (BadFile, ConnectionError, TimeoutError, MemoryError):
        raise  # the last three are not the file's fault, and skipping it would make this host's batches differ
    except Exception as error:  # decoders raise many kinds
        unknown = isinstance(error, Image.UnidentifiedImageError)
        if unknown and (start[4:12] in _HEIC or file.path.lower().endswith(".heic")):
            raise BadFile(f"Cannot read {file.path}. {CONVERT_HEIC}") from None
        reason = "it is empty or of an unknown format" if unknown else error
        raise BadFile(f"Cannot read {file.path}: {reason}. Replace or remove it.") from None


def header(image: ImageFile | np.ndarray, channels: int = 0, eight_bit: bool = False) -> Header:
    """`channels` settles which axis is which, where a file does not say."""
    if isinstance(image, np.ndarray):
        return Header(image.shape[-1], image.dtype.name, "npy")
    with _opened(image, channels, eight_bit) as opened:
        return opened.header


def upright_shape(file: ImageFile | np.ndarray, channels: int = 0, eight_bit: bool = False) -> Shape:
    if isinstance(file, np.ndarray):
        return file.shape[:2]
    with _opened(file, channels, eight_bit) as opened:
        height, width = opened.shape()
        return height, width if file.half is None else width // 2


def header_shape(file: ImageFile | np.ndarray, channels: int = 0, eight_bit: bool = False) -> Shape:
    """The same, but a PNG's may be on its side: Pillow decodes all of one to look for its orientation."""
    if isinstance(file, ImageFile):
        with contextlib.suppress(OSError, struct.error), _stream(file) as stream:
            start, width, height = struct.unpack(">4s12xII", stream.read(24))
            if start == b"\x89PNG" and width and height:
                return height, width if file.half is None else width // 2
    return upright_shape(file, channels, eight_bit)


def as_stored(image: ImageFile | np.ndarray, channels: int) -> np.ndarray:
    """[H, W, channels] in the file's own type and units."""
    if isinstance(image, np.ndarray):
        return to_array(_with_channels(image, header(image), channels, "An image"))
    return to_array(_read(image, channels, False))


def decode(image: ImageFile | np.ndarray, channels: int, values: Values) -> Decoded:
    """Pixels that are sure to be on the scale of `values`. A picture stays Pillow's, which resizes it fastest."""
    if isinstance(image, np.ndarray):
        name, pixels = "An image", _with_channels(image, header(image), channels, "An image")
        if values.is_bytes and image.dtype.kind == "f" and np.abs(image).max() <= OVERSHOOT:
            return Values().restore(np.asarray(pixels))
    else:
        name, pixels = image.path, _read(image, channels, values.kind == "eight_bit")
    if isinstance(pixels, Image.Image) and values.is_bytes:
        return pixels
    return on_scale(to_array(pixels), values, name)


def on_scale(pixels: np.ndarray, values: Values, name: str) -> np.ndarray:
    """Refuses an image [H, W, C] of another scale."""
    if values.is_bytes and pixels.dtype != np.uint8:
        if pixels.dtype == np.uint16 and pixels.max() >= BRIGHT:
            return (pixels / np.float32(257)).round().astype(np.uint8)
        if pixels.dtype.kind != "f" and 0 <= pixels.min() <= pixels.max() <= 255:
            return pixels.astype(np.uint8)
        found = f"{pixels.dtype} from {pixels.min():g} to {pixels.max():g}"
        raise BadFile(f"{name} is {found}, another scale than the run's 8 bits. Convert it to uint8, or remove it.")
    if not values.is_bytes and (fault := values.other_scale(pixels)):
        raise BadFile(f"{name} {fault}. Convert it to those units, or remove it.")
    return pixels


def _read(file: ImageFile, channels: int, eight_bit: bool) -> Decoded:
    with _opened(file, channels, eight_bit) as opened:
        pixels = _with_channels(opened.load(), opened.header, channels, file.path)
    if isinstance(pixels, np.ndarray) and pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        fix = "Fill them with a number, as np.nan_to_num does, or remove the file."
        raise BadFile(f"{file.path} has {(~np.isfinite(pixels)).sum():,} values that are NaN or infinite. {fix}")
    if file.half is None:
        return pixels
    width = pixels.width if isinstance(pixels, Image.Image) else pixels.shape[1]
    left = file.half * (width - width // 2)
    if isinstance(pixels, Image.Image):
        return pixels.crop((left, 0, left + width // 2, pixels.height))
    return pixels[:, left : left + width // 2]


def _with_channels(pixels: Decoded, found: Header, channels: int, name: str) -> Decoded:
    """Alpha is kept if there is a channel for it, and otherwise composited on white."""
    if isinstance(pixels, np.ndarray):
        if found.channels == channels:
            return pixels
        if found.extra == "bands":  # after the colours, which may be all that is wanted
            if channels not in (1, 3):
                raise _other_channels(found, channels, name)
            pixels = pixels[..., :3]
        if pixels.dtype != np.uint8 or found.colours not in (1, 3):
            return _deep_with_channels(pixels, found, channels, name)
        pixels = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if channels not in _MODES:
        raise _other_channels(found, channels, name)
    if channels in (1, 3) and pixels.has_transparency_data:
        pixels = Image.alpha_composite(Image.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
    return (pixels if channels in (1, 3) else pixels.convert("RGBA")).convert(_MODES[channels])


def _deep_with_channels(pixels: np.ndarray, found: Header, channels: int, name: str) -> np.ndarray:
    if found.extra in ("alpha", "doubtful"):
        white = np.iinfo(pixels.dtype).max
        opacity = pixels[..., -1:] / white
        pixels = (pixels[..., :-1] * opacity + white * (1 - opacity)).round().astype(pixels.dtype)
    if pixels.shape[-1] != channels and (pixels.shape[-1], channels) != (1, 3):
        raise _other_channels(found, channels, name)
    return pixels.repeat(channels // pixels.shape[-1], -1)


def _other_channels(found: Header, channels: int, name: str) -> BadFile:
    has = f"{found.channels} channel{'s' * (found.channels > 1)}"
    return BadFile(f"{name} has {has}, and the run has {channels}. Convert or remove it, or change data.channels.")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not all from 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
