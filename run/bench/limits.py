"""The least time that any kernel needs for a case, from what the device was measured to do."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from kernelgate.dtypes import E4M3, F32, I8
from kernelgate.entry import Entry

from ..protocol import Timing
from ..report.summary import gpu_of

Measure = Callable[..., Timing | None]  # given the work of a TimeDevice, and its bits


@dataclass(frozen=True)
class Limits:
    """What bounds any kernel on a device. None where it could not be measured."""

    copy_gb_per_s: float | None  # counting bytes read and bytes written
    empty_launch_us: float | None
    product_tflop_per_s: Mapping[int, float] = field(default_factory=dict)  # by operand bits

    def line(self, device: str) -> str:
        known = [f"copies at {self.copy_gb_per_s:,.1f} GB/s"] if self.copy_gb_per_s else []
        if rates := sorted(self.product_tflop_per_s.items()):
            listed = ", ".join(f"{rate:,.1f} TFLOP/s in {bits} bits" for bits, rate in rates)
            known.append(f"multiplies at {listed}")
        if self.empty_launch_us:
            known.append(f"an empty launch takes {self.empty_launch_us:.2f} µs")
        return "; ".join([f"device: {device}", *known])

    def least_us(self, entry: Entry, moved: int) -> float | None:
        """The bytes or the operations, whichever take longer, and a launch."""
        if not self.copy_gb_per_s:
            return None
        rate = self._product_rate(operand_bits(entry))
        arithmetic = (entry.flops or 0) / rate / 1e6 if rate else 0
        return max(moved / self.copy_gb_per_s / 1e3, arithmetic) + (self.empty_launch_us or 0)

    def _product_rate(self, bits: int) -> float | None:
        rates = self.product_tflop_per_s
        if bits == 8 and 8 not in rates and 16 in rates:
            return 2 * rates[16]  # as tensor cores are built; only PyTorch offers such a product
        return rates.get(bits)


def operand_bits(entry: Entry) -> int:
    """The width in which a GPU can multiply the case's operands. Packed weights are widened."""
    matrices = [
        (entry.roles[name].kind, one.dtype)
        for name, one in entry.inputs.items()
        if len(one.shape) > 1 and entry.roles[name].kind in ("activation", "weight")
    ]
    has_bytes = any(kind == "activation" and dtype in (E4M3, I8) for kind, dtype in matrices)
    if has_bytes or entry.profiles[0] == "e4m3":
        return 8
    return 32 if all(dtype == F32 for _, dtype in matrices) else 16


def measure_limits(devices: Mapping[str, Measure], entries: Collection[Entry]) -> dict[str, Limits]:
    """Libraries on one GPU share their best product rates, as not each has every type."""
    widths = {operand_bits(entry) for entry in entries if entry.flops}
    widths |= {16} if 8 in widths else set()
    limits, products = {}, dict[str, dict[int, float]]()
    for device, measure in devices.items():
        copy, empty = measure("copy"), measure("empty launch")
        best = products.setdefault(gpu_of(device), {})
        for bits in sorted(widths):
            if product := measure("product", bits):
                best[bits] = max(best.get(bits, 0), product.flops / min(product.seconds) / 1e12)
        limits[device] = Limits(
            copy_gb_per_s=1e-9 * copy.moved / statistics.median(copy.seconds) if copy else None,
            empty_launch_us=1e6 * statistics.median(empty.seconds) if empty else None,
            product_tflop_per_s=best,
        )
    return limits
