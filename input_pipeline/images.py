"""What names an image or its fault, and how decoded pixels get a given shape."""

import errno
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from common.choices import Table
from common.errors import UserError
from common.values import Values, as_type

Decoded = Image.Image | np.ndarray  # an 8-bit picture, or [H, W, C] of any type
Shape = tuple[int, int]  # height, width

MAX_PIXELS = 100_000_000
CENTRE = (0.5, 0.5)
MOST_RESIZED = 32  # times the pixels of both an image and its crop, above which only the crop is resized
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


def to_array(pixels: Decoded) -> np.ndarray:
    return np.atleast_3d(np.asarray(pixels))


def shape_of(pixels: Decoded) -> Shape:
    return pixels.size[::-1] if isinstance(pixels, Image.Image) else pixels.shape[:2]


# A fit takes an image, the shape to give it, and where in [0, 1)² a random crop would fall.
Fit = Callable[[Image.Image, Shape, tuple[float, float]], Image.Image]


def fitted(pixels: Decoded, values: Values, fit: Fit, shape: Shape, place: tuple[float, float] = CENTRE) -> Decoded:
    """In the type of `values`. What a fit adds around the image is the low end of the range, or the first id."""
    if isinstance(pixels, Image.Image) and pixels.mode in ("L", "RGB") and values.kind != "ids":
        return fit(pixels, shape, place)
    pixels = to_array(pixels)
    if pixels.shape[:2] == shape:
        return as_type(pixels, values.dtype)
    if values.alpha and values.kind != "ids":
        return _fitted_with_alpha(pixels, values, fit, shape, place)

    def apply(image: Image.Image) -> np.ndarray:
        return np.asarray(fit(image, shape, place))

    planes, (lows, highs) = np.moveaxis(pixels, -1, 0), np.array(values.bounds(pixels.shape[-1]), float).T
    if values.kind == "ids":
        resized = [_picked(*x, apply) for x in zip(planes, values.ids[0] if values.ids else lows, strict=True)]
    else:
        resized = [_blended(plane, low, high, apply) for plane, low, high in zip(planes, lows, highs, strict=True)]
    return as_type(np.stack(resized, -1), values.dtype)


def _fitted_with_alpha(
    pixels: np.ndarray, values: Values, fit: Fit, shape: Shape, place: tuple[float, float]
) -> np.ndarray:
    """Each colour counts by its opacity, or those that cannot be seen would seep into the edges."""
    opacity = pixels[..., -1:].astype(np.float32)
    planes = np.moveaxis(np.concatenate([pixels[..., :-1] * opacity, opacity], -1), -1, 0)
    resized = np.stack([np.asarray(fit(Image.fromarray(plane), shape, place)) for plane in planes], -1)
    resized[..., :-1] /= np.maximum(resized[..., -1:], 0.5)
    return as_type(resized, values.dtype)


def _blended(plane: np.ndarray, low: float, high: float, fit: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    if plane.dtype == np.uint8 and not low:
        return fit(Image.fromarray(plane))
    unit = np.ldexp(1.0, np.frexp(high - low)[1] - 1)  # Pillow's float32 then holds a range of any size
    exact = np.float32 if plane.dtype.itemsize <= 2 else np.float64
    with np.errstate(over="ignore"):  # a marker of no data may be the lowest number of its type
        above = ((plane - exact(low)) / exact(unit)).clip(-1e30, 1e30).astype(np.float32, copy=False)
    inside = above.clip(0, np.float32((high - low) / unit))
    # The filter rings at an edge, into values that were never measured, and a marker's edge would ring far.
    parts = [inside, beyond] if (beyond := above - inside).any() else [inside]
    resized = [(fit(Image.fromarray(part)), part.min(), part.max()) for part in parts]
    with np.errstate(over="ignore"):
        return np.sum([np.where(x == 0, 0, x.clip(least, most)) for x, least, most in resized], 0) * unit + low


def _picked(plane: np.ndarray, ground: float, fit: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """Byte by byte as palette images, of which Pillow takes the nearest pixel whatever filter a fit asks for."""
    mask = as_type(np.array([ground]), plane.dtype.name).view(np.uint8)
    parts = np.moveaxis(np.ascontiguousarray(plane)[..., None].view(np.uint8) ^ mask, -1, 0)
    resized = [fit(Image.frombytes("P", plane.shape[::-1], part.tobytes())) for part in parts]
    return (np.stack(resized, -1) ^ mask).view(plane.dtype)[..., 0]


def random_crop(image: Image.Image, shape: Shape, place: tuple[float, float]) -> Image.Image:
    height, width = shape
    scale = max(height / image.height, width / image.width)
    across, down = round(image.width * scale), round(image.height * scale)
    spare = (down - height, across - width)
    top, left = (max(0, int(np.ceil(share * (room + 1))) - 1) for share, room in zip(place, spare, strict=True))
    if across * down <= MOST_RESIZED * max(image.width * image.height, height * width):
        return image.resize((across, down), BICUBIC).crop((left, top, left + width, top + height))
    x, y = image.width / across, image.height / down
    box = left * x, top * y, min((left + width) * x, image.width), min((top + height) * y, image.height)
    return image.resize((width, height), BICUBIC, box)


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
    # Pillow resizes the rows first, and a tall strip has very many.
    if image.height * shape[1] > MOST_RESIZED * max(image.width * image.height, shape[0] * shape[1]):
        image = image.resize((image.width, shape[0]), BICUBIC)
    return image.resize(shape[::-1], BICUBIC)


FITS = Table[Image.Image]({"crop": crop, "random_crop": random_crop, "pad": pad, "stretch": stretch, "adm": adm})
PATCHES = "patches"  # the data.fit that resizes nothing, and so is no function of one image: see patches.py
