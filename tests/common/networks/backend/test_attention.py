"""Every form of attention against the formula in float32. On an NVIDIA GPU, `local` is cuDNN's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

from common.networks.backend import attention as module
from common.networks.backend import compiler, selection
from common.networks.backend.attention import attention
from tests.reference import error


def formula(q, k, v, lengths):
    scores = jnp.einsum("bnhd,bmhd->bhnm", q, k, precision="highest") / np.sqrt(q.shape[-1])
    visible = None if lengths is None else (jnp.arange(k.shape[1]) < lengths[:, None])[:, None, None]
    return jnp.einsum("bhnm,bmhd->bnhd", jax.nn.softmax(scores, where=visible), v, precision="highest")


def operands(queries, keys, width, seed=0):
    random = np.random.default_rng(seed)
    return tuple(random.standard_normal((2, count, 2, width), np.float32) for count in (queries, keys, keys))


def derivatives(attend, *sizes):
    """The output, its tangent and the three gradients, as TiM's step takes them: from one pass."""
    tangents, weights = operands(*sizes, seed=1), operands(*sizes, seed=2)[0]

    def loss(*inputs):
        out, tangent = jax.jvp(attend, inputs, tangents)
        return (out * weights).sum(), (out, tangent)

    gradients, outputs = compiler.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*operands(*sizes))
    return *outputs, *gradients


def assert_is_attention(sizes, dtype, lengths, tolerance):
    ours = derivatives(lambda *inputs: attention(*inputs, dtype, lengths), *sizes)
    for result, exact in zip(ours, derivatives(lambda *inputs: formula(*inputs, lengths), *sizes), strict=True):
        assert error(result, exact) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-6), (jnp.bfloat16, 0.015)])
@pytest.mark.parametrize(
    ("sizes", "lengths"), [((16, 16, 64), None), ((257, 257, 72), None), ((64, 40, 72), (40, 3)), ((5, 1, 12), None)]
)
def test_the_output_and_both_derivatives(sizes, lengths, dtype, tolerance, backend):
    if sizes[1] == 1:  # whose gradients for q and k are zero
        q, k, v = operands(*sizes)
        assert error(attention(q, k, v, dtype), v.repeat(sizes[0], 1)) < tolerance
    else:
        assert_is_attention(sizes, dtype, lengths and jnp.array(lengths), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-6), (jnp.bfloat16, 0.015)])
def test_in_chunks(dtype, tolerance, backend, monkeypatch):
    monkeypatch.setattr(module, "SCORES_PER_HEAD", 28)
    assert_is_attention((11, 7, 4), dtype, jnp.array([7, 2]), tolerance)


@pytest.mark.parametrize(("sizes", "lengths"), [((9, 9, 8), None), ((9, 7, 8), (7, 2)), ((8, 7, 8), None)])
def test_odd_sizes_are_padded_for_cudnn(sizes, lengths, monkeypatch):
    def even_only(q, k, v, key_value_seq_lengths, implementation):
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        return formula(q, k, v, key_value_seq_lengths).astype(q.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", even_only)
    with selection.using("cudnn"):
        assert_is_attention(sizes, jnp.bfloat16, lengths and jnp.array(lengths), 0.015)


def test_fine_attention_keeps_three_more_bits(accelerator):
    inputs = operands(64, 64, 64)
    with selection.finely():
        fine = attention(*inputs, jnp.bfloat16)
    assert error(fine, formula(*inputs, None)) < error(attention(*inputs, jnp.bfloat16), formula(*inputs, None)) / 6


def test_a_users_loss_may_batch_and_differentiate_the_tangent(accelerator):
    q, k, v = operands(8, 8, 16)

    def results(attend):
        def tangent(q, dq):
            return jax.jvp(lambda q: attend(q, k, v), (q,), (dq,))[1]

        return jax.vmap(tangent, (None, 0))(q, jnp.stack([k, v])), jax.grad(lambda q: (tangent(q, v) ** 2).sum())(q)

    ours = compiler.jit(lambda: results(lambda *inputs: attention(*inputs, jnp.bfloat16)))()
    for result, exact in zip(ours, jax.jit(lambda: results(lambda *inputs: formula(*inputs, None)))(), strict=True):
        assert error(result, exact) < 0.03


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_at_4096_px_it_never_holds_the_whole_matrix(dtype, backend):
    def loss(x):
        out, tangent = jax.jvp(lambda x: attention(x, x, x, dtype), (x,), (x,))
        return (out * jax.lax.stop_gradient(tangent)).sum()

    tokens = (4096 // 32) ** 2
    program = compiler.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((1, tokens, 1, 8), jnp.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * tokens**2 / 8


@pytest.mark.skipif(selection.backend() != "cudnn", reason="It needs an A100 or later.")
def test_this_gpu_runs_the_fused_kernel():
    assert "fmha" in compiler.jit(lambda x: attention(x, x, x, jnp.bfloat16)).lower(operands(16, 16, 64)[0]).as_text()


@pytest.mark.skipif(not selection.on_cpu(), reason="The interpreter is for CPUs.")
@pytest.mark.parametrize("lengths", [None, (128, 5)])
def test_the_tpus_kernel_lowers_and_is_right_when_interpreted(lengths):
    sizes, lengths = (512, 128, 64), lengths and jnp.array(lengths)
    with selection.using("tpu"):
        gradient = jax.jit(jax.grad(lambda *inputs: attention(*inputs, jnp.bfloat16, lengths).sum(), (0, 1, 2)))
        assert "tpu_custom_call" in jax.export.export(gradient, platforms=["tpu"])(*operands(*sizes)).mlir_module()
        with pallas_tpu.force_tpu_interpret_mode(True):
            assert_is_attention(sizes, jnp.bfloat16, lengths, 0.015)
