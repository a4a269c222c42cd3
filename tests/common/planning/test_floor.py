"""The floor of compiled programs whose cost has a closed form."""

import pytest

from common.planning.floor import cost_of

PROGRAM = """HloModule example

%half (p: f32[1000,1000]) -> bf16[500,1000] {
  %p = f32[1000,1000]{1,0} parameter(0)
  %s = f32[500,1000]{1,0} slice(%p), slice={[0:500], [0:1000]}
  ROOT %c = bf16[500,1000]{1,0} convert(%s)
}

%body (q: f32[1000,1000]) -> bf16[500,1000] {
  %q = f32[1000,1000]{1,0} parameter(0)
  ROOT %f = bf16[500,1000]{1,0} fusion(%q), kind=kLoop, calls=%half
}

ENTRY %main (x: f32[1000,1000]) -> f32[] {
  %x = f32[1000,1000]{1,0} parameter(0)
  %w = bf16[8000,4000]{1,0} parameter(1)
  %image = bf16[8,32,32,64]{3,2,1,0} parameter(2)
  %kernel = bf16[128,3,3,64]{3,2,1,0} parameter(3)
  ROOT %result = INSTRUCTION
}
"""
GEMM = 'custom_call_target="__cublas$gemm", backend_config={"lhs_contracting_dimensions":["1"]'


def cost(instruction):
    return cost_of(PROGRAM.replace("INSTRUCTION", instruction))


def test_a_fusion_moves_only_what_it_slices():
    found = cost("bf16[500,1000]{1,0} fusion(%x), kind=kLoop, calls=%half")
    assert (found.traffic_bytes, found.kernels, found.flops) == (3e6, 1, 0)
    assert found.seconds == pytest.approx(3e6 / 3e12 + 2e-6)


def test_a_large_product_is_bound_by_its_flops():
    found = cost(f"(bf16[8000,8000]{{1,0}}, s8[4194304]{{0}}) custom-call(%w, %w), {GEMM}}}")
    assert (found.flops, found.traffic_bytes) == (2 * 8000**2 * 4000, 4 * 8000**2)
    assert found.seconds == pytest.approx(found.flops / 790e12 + 2e-6)


@pytest.mark.parametrize(("precision", "rate"), [("DEFAULT", 395e12), ("HIGHEST", 60e12)])
def test_float32_products_are_slower(precision, rate):
    found = cost(f'f32[1000,1000]{{1,0}} custom-call(%x, %x), {GEMM},"operand_precision":["{precision}"]}}')
    assert found.seconds == pytest.approx(2e9 / rate + 2e-6)


def test_a_convolution():
    found = cost("bf16[8,32,32,128]{3,2,1,0} custom-call(%image, %kernel), dim_labels=b01f_o01i->b01f")
    assert found.flops == 2 * 8 * 32 * 32 * 9 * 64 * 128


def test_loops_and_branches():
    loop = "f32[] while(%x), condition=%half, body=%body"
    counted, unknown = cost(loop + ', backend_config={"known_trip_count":{"n":"7"}}'), cost(loop)
    assert (counted.kernels, counted.host_waits, unknown.kernels, unknown.host_waits) == (7, 0, 1, 1)
    assert cost("f32[] conditional(%x, %x), branch_computations={%body, %body}").host_waits == 1


def test_collectives_are_counted_apart():
    found = cost("bf16[8000,4000]{1,0} all-reduce-start(%w), replica_groups={}")
    assert (found.collective_bytes, found.seconds) == (64e6, 0)
