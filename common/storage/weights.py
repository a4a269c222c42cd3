"""Files of weights, and PyTorch's names and layout → Flax's."""

import json
import pickle
import re
import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, read bfloat16)
import numpy as np
import safetensors.numpy
from etils import epath

from common.arrays import Params
from common.errors import UserError, require
from common.storage.files import on_local_disk, open_atomically
from common.storage.torch_files import FLAGS, Checkpoint, unwrapped

Tensors = Mapping[str, np.ndarray]

CHECKSUM = "anystep_crc32"  # in the metadata of what we write
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64", "bool": "BOOL"}
_DTYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def read_tensors(path: epath.PathLike) -> dict[str, np.ndarray]:
    """The tensors of a .safetensors, .pt, .pth or .bin file. Pickled code is never run."""
    path = epath.Path(path)
    require(path.exists() and not path.is_dir(), f"There is no weights file at {path}.")
    if path.suffix == ".safetensors":
        try:
            with on_local_disk(path) as local:
                tensors = safetensors.numpy.load_file(local, backend="pread")
                with safetensors.safe_open(local, "numpy", backend="pread") as file:
                    stored = (file.metadata() or {}).get(CHECKSUM)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
        require(stored is None or stored == _checksum(tensors), f"{path} is not as it was written. Copy it again.")
        return tensors
    try:
        import torch
    except ImportError:
        raise UserError(f"Reading {path.name} needs PyTorch: pip install torch, or use a .safetensors file.") from None
    try:
        with path.open("rb") as file, torch.serialization.safe_globals([*FLAGS]):
            state, args = unwrapped(torch.load(file, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise UserError(f"{path} is damaged or holds pickled code, which is never run. Give plain tensors.") from None
    plain = isinstance(state, Mapping) and all(map(torch.is_tensor, state.values()))
    require(plain, f"{path} is not a dict of tensors. Save the model's state_dict() alone.")
    return Checkpoint({name: tensor.detach().float().numpy() for name, tensor in state.items()}, args)


def write_tensors(path: epath.Path, params: Params) -> None:
    """Safetensors, streamed. The library would copy them all twice, or needs a local disk."""
    header: dict[str, object] = {"__metadata__": {CHECKSUM: _checksum(params)}}
    end = 0
    for name, value in params.items():
        start, end = end, end + value.nbytes
        header[name] = {"dtype": _DTYPES[value.dtype.name], "shape": value.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    with open_atomically(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for value in params.values():
            file.write(np.asarray(value).tobytes())


def _checksum(tensors: Tensors | Params) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name], "<f4").data, total)
    return str(total)


def renamer(*rules: tuple[str, str]) -> Callable[[str], str]:
    """Our parameter's name → PyTorch's: each (pattern, replacement) in turn, then the usual word for the leaf."""

    def rename(name: str) -> str:
        for pattern, replacement in (*rules, (r"\.(kernel|scale|embedding)$", ".weight")):
            name = re.sub(pattern, replacement, name)
        return name

    return rename


def from_torch(
    shapes: Mapping[str, jax.ShapeDtypeStruct], tensors: Tensors, torch_name: Callable[[str], str]
) -> Params:
    """Float32 parameters of the given shapes. A missing, extra or misshapen tensor is an error that names it."""
    sources = {name: torch_name(name) for name in shapes}
    _refuse("lack", sorted(set(sources.values()) - set(tensors)))
    _refuse("have the unexpected", sorted(set(tensors) - set(sources.values())))
    params: dict = {}
    for name, source in sources.items():
        tensor, shape = tensors[source], shapes[name].shape
        if name.endswith("kernel") and tensor.ndim > 1:
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)  # [out, in, *window] → [*window, in, out]
            if len(shape) == 2:  # a convolution that we apply as a matmul
                tensor = tensor.reshape(-1, tensor.shape[-1])
        message = f"Tensor {source} has shape {tensors[source].shape}, which does not fit {name} {shape}."
        require(tensor.shape == shape, message)
        params[name] = np.asarray(tensor, np.float32)
    return params


def shape_of(tensors: Tensors, name: str, rank: int) -> tuple[int, ...]:
    """For reading an architecture from its tensors."""
    _refuse("lack", [] if name in tensors else [name])
    require(tensors[name].ndim == rank, f"Tensor {name} has shape {tensors[name].shape}; it should have {rank} axes.")
    return tensors[name].shape


def _refuse(problem: str, names: Sequence[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise UserError(f"The weights {problem} tensor {names[0]}{others}. Are they for this kind of model?")
