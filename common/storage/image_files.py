"""An image in its data's type and units → the bytes of a file."""

import io

import numpy as np

from common.reporting.pictures import png_bytes
from common.values import Values


def encoded(pixels: np.ndarray, values: Values) -> bytes:
    """[H, W, C] → a file of `values.format`, with its channels where the data had them."""
    channels = pixels.shape[-1]
    if values.format == "png" and pixels.dtype == np.uint8:
        return png_bytes(pixels)
    if values.format == "png":
        import imagecodecs

        return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), 3))
    planar = values.planar and channels > 1
    stored = pixels[..., 0] if channels == 1 else np.moveaxis(pixels, -1, 0) if planar else pixels
    file = io.BytesIO()
    if values.format == "npy":
        np.save(file, np.ascontiguousarray(stored), allow_pickle=False)
        return file.getvalue()
    import tifffile

    in_pages = planar and not values.alpha
    tifffile.imwrite(
        file,
        stored,
        photometric="rgb" if channels - values.alpha == 3 and not in_pages else "minisblack",
        planarconfig=None if channels == 1 or in_pages else "separate" if planar else "contig",
        extrasamples=["unassalpha"] if values.alpha else None,
        metadata={"axes": "CYX"} if in_pages else {},
    )
    return file.getvalue()
