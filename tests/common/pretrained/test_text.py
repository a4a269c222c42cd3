import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from common.choices import choose
from common.errors import UserError
from common.pretrained import hub, text
from common.pretrained.text import TEXT_ENCODERS, text_encoder

CAPTIONS = ["a red cat", "", "a cat " * 20]


def test_t5_matches_its_encoder_padding_included():
    name = "google-t5/t5-small"
    encoder = choose(TEXT_ENCODERS, f"transformers('{name}', length=8)", "text_encoder")
    features, mask = encoder.encode(CAPTIONS * 12)  # more than one batch
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(CAPTIONS, padding="max_length", max_length=8, truncation=True, return_tensors="pt")
    expected = transformers.T5Model.from_pretrained(name).encoder(**tokens).last_hidden_state.detach()
    assert (encoder.width, features.dtype, mask.dtype) == (512, np.float32, bool)
    np.testing.assert_allclose(features, np.tile(expected, (12, 1, 1)), atol=1e-4)
    np.testing.assert_array_equal(mask, np.tile(tokens.attention_mask, (12, 1)))
    assert mask[1].sum() == 1


@pytest.fixture
def gemma(tmp_path):
    """Its tokenizer pads on the left, as Gemma's does, and has no token for the empty caption."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1, "red": 2, "cat": 3}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", padding_side="left")
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma3TextConfig(
        vocab_size=4, hidden_size=16, intermediate_size=32, num_hidden_layers=2, **heads
    )
    model = transformers.Gemma3ForCausalLM(config).eval().requires_grad_(False)
    model.get_input_embeddings().weight[0].normal_()  # the padding's starts as zeros
    model.save_pretrained(tmp_path)
    return str(tmp_path), model.get_decoder()


def test_gemma_gives_what_flash_attention_would(gemma):
    folder, decoder = gemma
    features, mask = text_encoder(folder, length=6).encode(CAPTIONS)
    np.testing.assert_array_equal(mask, np.arange(6) < np.array([[3], [1], [6]]))
    for row, ids in [(0, [1, 2, 3]), (2, [1, 3] * 3)]:
        np.testing.assert_allclose(features[row, : len(ids)], decoder(torch.tensor([ids]))[0][0], atol=1e-5)
    # FlashAttention drops the padding and puts zeros in its place, so only the feed-forward layers act there.
    x = decoder.embed_tokens(torch.tensor(0))
    for layer in decoder.layers:
        x = x + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(x)))
    np.testing.assert_allclose(features[~mask], np.tile(decoder.norm(x), (8, 1)), atol=1e-5)


def test_the_released_models_encoder_is_described_without_a_download_or_transformers(monkeypatch):
    monkeypatch.delattr(hub, "fetch")
    monkeypatch.setitem(sys.modules, "transformers", None)
    encoder = text_encoder("google/gemma-3-1b-it")
    assert (encoder.length, encoder.width) == (256, 1152)
    with pytest.raises(UserError, match="`text` extra"):
        encoder.encode(["a cat"])


@pytest.mark.parametrize(
    "asked",
    [
        {"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}},
        {"model_type": "trocr", "auto_map": {"AutoModel": "code.Model"}},  # whose config transformers knows
        {"model_type": "bert", "_attn_implementation_internal": "someone/kernel"},
    ],
)
def test_a_models_own_code_is_neither_run_nor_offered(asked, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(asked | {"hidden_size": 8}))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    with pytest.raises(UserError, match="asks to run"):
        text.text_encoder(str(tmp_path)).encode(["a"])
    assert not (tmp_path / "ran").exists()


def test_each_task_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr("jax.local_devices", lambda: [SimpleNamespace(platform="gpu", local_hardware_id=5)])
    assert text._device() == "cuda:5"
