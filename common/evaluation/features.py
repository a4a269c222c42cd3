"""The networks whose features are compared. A new one is a function and an entry in `FEATURES`."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.arrays import Params
from common.choices import Table
from common.data import to_float
from common.devices.parallel import put
from common.errors import require
from common.evaluation import inception as inception_network
from common.evaluation.image_sets import Arrays
from common.pretrained import dinov2 as dinov2_network

MAX_PIXEL_WIDTH = 4096  # the covariance grows with its square, and the Fréchet distance's cost with its cube
TINY_PIXEL_WIDTH = 1024
BATCH_VALUES = 2**25  # on a device, so that large photographs go a few at a time
DETAIL_WEIGHT = 4  # so that blur and noise count about as much as brightness

Apply = Callable[
    [Params, Array], dict[str, Array]
]  # a batch's `image` [B, H, W, C] → `features` [B, D], and perhaps more


@dataclasses.dataclass(frozen=True)
class FeatureNetwork:
    """Nothing is loaded until it is needed."""

    name: str
    resizing: str  # "none" if all images must have one shape
    load: Callable[[], tuple[Apply, Params]]
    device_batch: int = 32
    max_values: float = math.inf  # in one image

    @functools.cached_property
    def _loaded(self) -> tuple[Apply, Params, Mesh]:
        apply, params = self.load()
        mesh = Mesh(np.array(jax.devices()), ("data",))
        everywhere = NamedSharding(mesh, PartitionSpec())
        return jax.jit(apply, out_shardings=everywhere), put(params, everywhere), mesh

    @functools.cached_property
    def weights_digest(self) -> str:
        _, params, _ = self._loaded
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(params):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:16] if params else "none"

    def embed(self, images: Iterable[np.ndarray]) -> Iterator[Arrays]:
        """Single images [H, W, C] → batches of outputs [B, D], in order.

        Short batches are padded, so a shape compiles once. Every host gives the same images and gets all the outputs,
        and each device computes its share.

        >>> next(pixels().embed(np.zeros((5, 2, 2, 3), np.uint8)))["features"].shape
        (5, 12)
        """
        apply, params, mesh = self._loaded
        for shape, alike in itertools.groupby(images, np.shape):
            limit = f"The features {self.name!r} take at most {self.max_values} values an image, not {shape}."
            require(math.prod(shape) <= self.max_values, f"{limit} Use --features=inception, dinov2 or pyramid.")
            size = max(1, min(self.device_batch, BATCH_VALUES // math.prod(shape))) * mesh.size
            for chunk in itertools.batched(alike, size):
                padded = np.zeros((size, *shape), chunk[0].dtype)
                padded[: len(chunk)] = chunk
                with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):  # the same score on any device
                    outputs = apply(params, put(padded, NamedSharding(mesh, PartitionSpec("data"))))
                yield {name: np.asarray(output)[: len(chunk)] for name, output in outputs.items()}


def pixels() -> FeatureNetwork:
    """The image itself, in [−1, 1]: `features` [B, H · W · C]."""

    def apply(_: Params, images: Array) -> dict[str, Array]:
        return {"features": to_float(images).reshape(len(images), -1)}

    return FeatureNetwork("pixels", "none", lambda: (apply, {}), device_batch=256, max_values=MAX_PIXEL_WIDTH)


def pyramid() -> FeatureNetwork:
    """For measurements, of which no network here was taught: `features` [B, 32 · C].

    Each channel gives its means on a 4 × 4 grid, and the root mean square of its detail at four scales in each quarter.
    """

    def averaged(x: Array, height: int, width: int) -> Array:
        return jax.image.resize(x, (len(x), height, width, x.shape[-1]), "linear")

    def apply(_: Params, images: Array) -> dict[str, Array]:
        x = to_float(images)
        parts = [averaged(x, 4, 4)]
        for _level in range(4):
            coarser = averaged(x, -(-x.shape[1] // 2), -(-x.shape[2] // 2))
            detail = x - averaged(coarser, *x.shape[1:3])
            parts.append(DETAIL_WEIGHT * jnp.sqrt(averaged(detail**2, 2, 2)))
            x = coarser
        return {"features": jnp.concatenate([part.reshape(len(x), -1) for part in parts], 1)}

    return FeatureNetwork("pyramid", "each image at its own size", lambda: (apply, {}))


def _for_any_channels(apply: Apply) -> Apply:
    """A network for grey or RGB sees other channels one by one, as grey, and its outputs are averaged."""

    def averaged(params: Params, images: Array) -> dict[str, Array]:
        if images.shape[-1] in (1, 3):
            return apply(params, images)
        each = jax.lax.map(lambda plane: apply(params, plane[..., None]), jnp.moveaxis(images, -1, 0))
        return {name: outputs.mean(0) for name, outputs in each.items()}

    return averaged


def inception(weights: str = "") -> FeatureNetwork:
    """FID's network: `features` [B, 2048]. Without `weights`, the public file is downloaded once."""

    def load() -> tuple[Apply, Params]:
        blueprint, params = inception_network.load(weights)

        def apply(params: Params, images: Array) -> dict[str, Array]:
            return blueprint.bind(params)(images if images.dtype == np.uint8 else (images + 1) * 127.5)

        return _for_any_channels(apply), params

    return FeatureNetwork("inception", "TensorFlow 1 bilinear to 299 px", load)


def dinov2(name: str = "facebook/dinov2-base") -> FeatureNetwork:
    """The class token: `features` [B, 768] for the base model. `name` is a Hugging Face model or a folder."""

    def load() -> tuple[Apply, Params]:
        encoder = dinov2_network.dinov2(name)
        apply = _for_any_channels(lambda params, x: {"features": encoder.image_features(params, to_float(x))})
        return apply, encoder.load()

    return FeatureNetwork(f"dinov2({name!r})", "antialiased bicubic to 224 px", load)


FEATURES = Table[FeatureNetwork]({"pixels": pixels, "pyramid": pyramid, "inception": inception, "dinov2": dinov2})


def default_features(height: int, width: int, channels: int, measured: bool = False) -> str:
    """Pixels for tiny images, Inception for 8-bit pictures, and the pyramid for the rest."""
    if height * width * channels <= TINY_PIXEL_WIDTH:
        return "pixels"
    return "pyramid" if measured or channels not in (1, 3) else "inception"


def features_of_width(width: int, shape: tuple[int, ...]) -> str | None:
    """Which ones stored statistics of images [H, W, C] are of."""
    return {32 * shape[-1]: "pyramid", 768: "dinov2", math.prod(shape): "pixels", 2048: "inception"}.get(width)
