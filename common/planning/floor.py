"""The least time that an H100 needs for a compiled program. It ranks programs, and is no measurement.

A kernel takes the longer of its products and its memory traffic, and a launch. The L2 cache, the host and the time of
collectives are left out, and a loop of unknown length counts once.
"""

import dataclasses
import math
import re

from common.planning.hlo import Instruction, entry_computation

# Rates measured on an H100, for large products and copies.
HALF_RATE, TF32_RATE, FLOAT32_RATE = 790e12, 395e12, 60e12  # FLOP/s
BANDWIDTH, LAUNCH_SECONDS = 3e12, 2e-6

_NO_KERNEL = "after-all bitcast constant get-tuple-element opt-barrier parameter partition-id tuple".split()
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "async-start", "collective-permute", "reduce-scatter")


@dataclasses.dataclass(frozen=True)
class Cost:
    """For one device."""

    seconds: float = 0.0
    flops: float = 0.0
    traffic_bytes: int = 0
    kernels: int = 0
    collectives: int = 0
    collective_bytes: int = 0
    host_waits: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: int) -> "Cost":
        return Cost(*(value * times for value in vars(self).values()))


def cost_of(program: str) -> Cost:
    return _total(entry_computation(program))


def _total(computation: list[Instruction]) -> Cost:
    return sum(map(_cost, computation), Cost())


def _cost(op: Instruction) -> Cost:
    if op.opcode in _NO_KERNEL or op.opcode.endswith("-done"):
        return Cost()
    if op.opcode.startswith(_COLLECTIVES):
        return Cost(collectives=1, collective_bytes=op.nbytes)
    if op.opcode == "while":
        trips = op.integers("known_trip_count")
        return _total(op.called[0]) * trips[0] if trips else _total(op.called[0]) + Cost(host_waits=1)
    if op.opcode in ("conditional", "call"):
        slowest = max(map(_total, op.called), key=lambda cost: cost.seconds)
        return slowest + Cost(host_waits=int(op.opcode == "conditional"))
    products = [inner for inner in (op.called[0] if op.opcode == "fusion" else [op]) if _flops(inner)]
    computing, traffic = sum(_flops(product) / _rate(product) for product in products), _traffic(op)
    return Cost(max(computing, traffic / BANDWIDTH) + LAUNCH_SECONDS, sum(map(_flops, products)), traffic, kernels=1)


def _rate(product: Instruction) -> float:
    if product.operands[0].results[0].dtype != "f32":
        return HALF_RATE
    return FLOAT32_RATE if "highest" in product.attributes.lower() else TF32_RATE


def _flops(op: Instruction) -> float:
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0
    first, second, result = op.operands[0].results[0], op.operands[1].results[0], op.results[0]
    if kernel_axes := re.search(r"dim_labels=\w+_(\w+)->", op.attributes):
        image, kernel = result, second
        if "BackwardFilter" in op.attributes:
            image, kernel = second, result
        elif "BackwardInput" in op.attributes:
            image = first
        return 2 * image.size * kernel.size / kernel.shape[kernel_axes[1].index("o")]
    if "fmha" in op.attributes:  # cuDNN's attention
        scores = math.prod(op.integers(r'intermediate_tensor_shape[^[]*"dimensions'))
        return (5 if "Backward" in op.attributes else 2) * 2 * scores * first.shape[-1]
    summed = op.integers("lhs_contracting_dim(?:ension)?s")
    return 2 * result.size * math.prod(first.shape[axis] for axis in summed) if summed else 0


def _traffic(op: Instruction) -> int:
    if op.opcode != "fusion":
        scratch = sum(buffer.nbytes for buffer in op.results[1:] if buffer.dtype in ("u8", "s8"))  # a library's own
        written = op.nbytes - scratch
        return written + (written if "slice" in op.opcode else sum(operand.nbytes for operand in op.operands))
    (body,) = op.called
    updates = [inner for inner in body if inner.opcode == "dynamic-update-slice"]
    untouched = sum(update.nbytes - update.operands[1].nbytes for update in updates)
    return max(op.nbytes - untouched, 0) + sum(_read(inner) for inner in body if inner.opcode == "parameter")


def _read(array: Instruction) -> int:
    """How much a fusion reads of one of its operands."""

    def by(user: Instruction) -> int:
        match user.opcode:
            case "dynamic-update-slice" if user.operands[0] is array:
                return 0
            case "slice" | "dynamic-slice" | "gather":
                return user.nbytes
            case "bitcast":
                return _read(user)
        return array.nbytes

    return min(sum(map(by, array.users)), array.nbytes) if array.users else array.nbytes
