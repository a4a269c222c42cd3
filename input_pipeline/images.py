"""An image file → upright 8-bit pixels of a given shape."""

import contextlib
import errno
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from etils import epath
from PIL import ExifTags, Image, ImageOps

from common.choices import Table
from common.errors import UserError, require

Shape = tuple[int, int]  # height, width

MAX_PIXELS = 100_000_000
CENTRE = (0.5, 0.5)
CONVERT_HEIC = "HEIC is not read. Convert such files to JPEG, as `mogrify -format jpg *.heic` does, and remove them."
BICUBIC = Image.Resampling.BICUBIC  # antialiased, as all of Pillow's filters are


class BadFile(UserError):
    """A file that cannot be read, now or on any other attempt."""


class TooLarge(BadFile):
    """An image of more than MAX_PIXELS, or a caption past its limit."""


def unopened(path: epath.PathLike, error: OSError) -> Exception:
    """A `BadFile` if the fault is the file's or its link's. A disk's or a network's may pass, and stays as it is."""
    lasting = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError)
    if lasting or error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
        return BadFile(f"Cannot open {path}: {error.strerror or 'there is no such file'}. Replace or remove it.")
    return error


class ImageFile(NamedTuple):
    path: str
    content: bytes | None = None  # if it is a record, not a file
    half: int | None = None  # 0 or 1, for the left or right half alone


def _is_heic(file: ImageFile) -> bool:
    """Phones also give them the name of a JPEG."""
    if file.path.lower().endswith(".heic") or file.content is not None:
        return file.content is None
    with epath.Path(file.path).open("rb") as stream:
        return stream.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1")


@contextlib.contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    """Only the header has been read on entry."""
    try:
        stream = epath.Path(file.path).open("rb") if file.content is None else io.BytesIO(file.content)
    except OSError as error:
        raise unopened(file.path, error) from None
    try:
        with stream, Image.open(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TooLarge(f"{file.path} is past the limit of {MAX_PIXELS:,} pixels. Shrink or remove it.") from None
    except (ConnectionError, TimeoutError, MemoryError):
        raise  # not the file's fault, and skipping it would make this host's batches differ
    except Exception as error:  # Pillow's decoders raise many kinds
        if isinstance(error, Image.UnidentifiedImageError) and _is_heic(file):
            raise BadFile(f"Cannot read {file.path}. {CONVERT_HEIC}") from None
        reason = "it is empty or of an unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadFile(f"Cannot read {file.path}: {reason}. Replace or remove it.") from None


def is_grey(file: ImageFile) -> bool:
    with _opened(file) as image:
        return Image.getmodebase(image.mode) == "L" and image.mode != "PA"


def upright_shape(file: ImageFile) -> Shape:
    with _opened(file) as image:
        # Pillow itself turns a TIFF's size.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width if file.half is None else width // 2


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not all from 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    return image.convert("L" if channels == 1 else "RGB")


def decode(file: ImageFile, channels: int) -> Image.Image:
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _to_eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if file.half is not None:
            left = file.half * (image.width - image.width // 2)
            image = image.crop((left, 0, left + image.width // 2, image.height))
        return with_channels(image, channels)


def to_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


# A fit takes an image, the shape to give it, and where in [0, 1)² a random crop would fall.
Fit = Callable[[Image.Image, Shape, tuple[float, float]], Image.Image]


def fit_array(pixels: np.ndarray, channels: int, fit: Fit, shape: Shape, place: tuple[float, float]) -> np.ndarray:
    """For uint8 or floats in [−1, 1], [H, W, C]. Floats keep their precision."""
    require(pixels.shape[-1] in (1, channels), f"An image has {pixels.shape[-1]} channels, not {channels}. Convert it.")
    if pixels.shape[:2] != shape:
        black = 0 if pixels.dtype == np.uint8 else -1  # which `pad` must see as 0
        planes = [np.asarray(fit(Image.fromarray(plane - black), shape, place)) for plane in np.moveaxis(pixels, -1, 0)]
        pixels = np.stack(planes, -1) + black
    return pixels if pixels.shape[-1] == channels else pixels.repeat(channels, -1)


def random_crop(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    height, width = shape
    scale = max(height / image.height, width / image.width)
    image = image.resize((round(image.width * scale), round(image.height * scale)), BICUBIC)
    spare = (image.height - height, image.width - width)
    top, left = (max(0, int(np.ceil(share * (room + 1))) - 1) for share, room in zip(place, spare, strict=True))
    return image.crop((left, top, left + width, top + height))


def crop(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    return random_crop(image, shape, CENTRE)


def adm(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    """The crop behind ImageNet scores (Dhariwal and Nichol 2021), which first halves with a box filter."""
    while image.height >= 2 * shape[0] and image.width >= 2 * shape[1]:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    return crop(image, shape, place)


def pad(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    height, width = shape
    scale = min(height / image.height, width / image.width)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), BICUBIC)
    canvas = Image.new(image.mode, (width, height))
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


def stretch(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    return image.resize(shape[::-1], BICUBIC)


FITS = Table[Image.Image]({"crop": crop, "random_crop": random_crop, "pad": pad, "stretch": stretch, "adm": adm})
