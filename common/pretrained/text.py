"""Text encoders, run by `transformers` in PyTorch because each caption is encoded only once."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from common.choices import Table
from common.errors import UserError, at_most, require
from common.pretrained import hub
from configs import limits

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_KNOWN_WIDTHS = {"google/gemma-3-1b-it": 1152}  # gated on the Hub, even its config
_CAPTIONS_AT_ONCE = 32
_OWN_CODE = "anystep never does. Name a model that transformers has the code for."
_one_caller = threading.Lock()  # models and tokenizers are shared, and both hold state during a call


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    name: str
    length: int
    width: int

    def encode(self, captions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The last hidden states, float32 [N, length, width], and bool [N, length], false on the padding."""
        at_most(limits.CAPTION_BYTES, "A caption's length", *map(len, captions))
        features = np.empty((len(captions), self.length, self.width), np.float32)
        mask = np.empty((len(captions), self.length), bool)
        with _one_caller:
            for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
                rows = slice(start, start + _CAPTIONS_AT_ONCE)
                features[rows], mask[rows] = self._encode_batch(list(captions[rows]))
        return features, mask

    def _encode_batch(self, captions: list[str]) -> tuple[np.ndarray, np.ndarray]:
        tokenizer, model = _load(self.name)
        tokens = tokenizer(captions, padding="max_length", max_length=self.length, truncation=True, return_tensors="pt")
        ids, mask = tokens.input_ids.to(model.device), tokens.attention_mask.to(model.device)
        mask[:, 0] = 1  # some tokenizers give no token at all for the empty caption
        with _padding_as_in_flash_attention(model, mask):
            states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return states.float().cpu().numpy(), mask.bool().cpu().numpy()


@contextlib.contextmanager
def _padding_as_in_flash_attention(model: "PreTrainedModel", mask: "Tensor") -> Iterator[None]:
    """Makes Gemma's attention give zeros at the padding.

    The official TiM code runs Gemma with FlashAttention, which does so, whereas PyTorch's attention lets the padding
    read the caption. The released model attends to the padding, so the difference would reach its images.
    """
    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if model.config.model_type.startswith("gemma") and name.endswith("self_attn.o_proj"):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask[..., None]))
        yield


@functools.cache
def _load(name: str) -> tuple["PreTrainedTokenizerBase", "PreTrainedModel"]:
    try:
        import torch
        import transformers
    except ImportError:
        raise UserError("Encoding text needs the `text` extra: pip install 'anystep[text]'.") from None
    _refuse_kernels(name, hub.read_config(name))  # which also fails sooner than transformers does, and says why
    source, device = os.path.expanduser(name), _device() if torch.cuda.is_available() else "cpu"
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # This class leaves a decoder's weights unread, but does not know every model.
        encoder_only = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        loader = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        model = loader.from_pretrained(source, dtype=dtype, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="right", trust_remote_code=False)
    except (OSError, ValueError) as error:
        require("trust_remote_code" not in str(error), f"{name} asks to run its own code. {_OWN_CODE}")
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load {name} ({reason}). Name a whole model, with its tokenizer.") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if config.is_encoder_decoder and not encoder_only:
        model = model.get_encoder()
    return tokenizer, model.requires_grad_(False).to(device)


def _device() -> str:
    """This process's own GPU. Under SLURM, JAX picks it by a setting that PyTorch does not see."""
    own = jax.local_devices()[0]
    return f"cuda:{own.local_hardware_id}" if own.platform == "gpu" else "cpu"


def _refuse_kernels(name: str, config: hub.Config) -> None:
    """A config may name a repository as its attention, whose code transformers would fetch and run."""
    for key, value in config.items():
        if "_implementation" in key and "/" in str(value):
            raise UserError(f"{name} asks to run code from {value}. {_OWN_CODE}")
        if isinstance(value, dict):
            _refuse_kernels(name, value)


def _width(name: str) -> int:
    config = hub.read_config(name)
    config = config.get("text_config", config)
    for key in ("hidden_size", "d_model", "n_embd", "dim"):
        if key in config:
            return config[key]
    raise UserError(f"The config.json of {name} has no hidden_size. Name a text model in transformers' format.")


def text_encoder(name: str, length: int = 256) -> TextEncoder:
    """The model of this Hub name or folder, for captions cut or padded to `length` tokens. It loads at its first use.

    >>> text_encoder("google/gemma-3-1b-it", length=64)
    TextEncoder(name='google/gemma-3-1b-it', length=64, width=1152)
    """
    require(length >= 2, f"A text encoder's length must be at least 2 tokens, not {length}.")
    at_most(limits.WIDTH, "A text encoder's length", length)
    return TextEncoder(name, length, _KNOWN_WIDTHS.get(name) or _width(name))


TEXT_ENCODERS = Table[TextEncoder | None]({"none": lambda: None, "transformers": text_encoder})
