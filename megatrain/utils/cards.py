"""The GPUs that megatrain knows, for the log's MFU and for `plan`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A GPU by its maker's data sheet, and the cluster around it. A link's rate is that of one direction."""

    pattern: str  # matches the name that the driver gives
    peaks: tuple[float, float, float]  # dense TFLOP/s in bf16 or fp16 with fp32 sums, in TF32, and in fp32
    memory_gib: float
    memory_rate: float  # GB/s
    link_rate: float  # GB/s to the other cards of its host
    network_gbps: float  # gigabits a second to other hosts. It is an assumption, as is the next
    per_host: int = 8
    has_bf16: bool = True
    has_fp8: bool = False

    def tflops(self, precision: str, tf32: bool) -> float:
        half, rounded, single = self.peaks
        return half if precision != "fp32" else rounded if tf32 else single


# The first pattern that matches counts. A card that reserves a sixteenth of its memory for ECC is given without it.
CARDS = {
    "h100-pcie": Card(r"H100 PCIe", (756, 378, 51), 80, 2000, 64, 200, has_fp8=True),
    "h100-nvl": Card(r"H100 NVL", (835, 418, 60), 93, 3900, 64, 200, has_fp8=True),
    "h200-nvl": Card(r"H200 NVL", (835, 418, 60), 140, 4800, 64, 200, has_fp8=True),
    "h100": Card(r"H100|H800", (989, 495, 67), 80, 3350, 450, 400, has_fp8=True),
    "h200": Card(r"G?H200", (989, 495, 67), 140, 4800, 450, 400, has_fp8=True),
    "b200": Card(r"B200", (2250, 1100, 75), 179, 8000, 900, 400, has_fp8=True),
    "a100-40gb": Card(r"A[18]00.*40GB", (312, 156, 19.5), 40, 1555, 300, 200),
    "a100": Card(r"A[18]00", (312, 156, 19.5), 80, 2039, 300, 200),
    "l40s": Card(r"L40S", (362, 183, 91.6), 45, 864, 32, 50, has_fp8=True),
    "l4": Card(r"L4", (121, 60, 30.3), 22.5, 300, 32, 12.5, has_fp8=True),
    "a10": Card(r"A10", (125, 62.5, 31.2), 22.5, 600, 32, 12.5),
    "v100": Card(r"V100", (125, 15.7, 15.7), 32, 900, 150, 50, has_bf16=False),
    "t4": Card(r"T4", (65, 8.1, 8.1), 15, 320, 16, 12.5, has_bf16=False),
    "rtx4090": Card(r"RTX 4090$", (165, 82.6, 82.6), 24, 1008, 16, 10, has_fp8=True),
    "rtx3090": Card(r"RTX 3090$", (71, 35.6, 35.6), 24, 936, 16, 10),
    "mi300x": Card(r"MI300X", (1307, 654, 163), 192, 5300, 448, 400, has_fp8=True),
}
# These stand in where the hardware is unknown. They only put layouts in order, and no time is reported from them.
STAND_INS = {"cuda": CARDS["h100"], "cpu": Card("", (0.2, 0.1, 0.1), 0, 10, 2, 10)}


def card_called(name: str) -> Card | None:
    """Return the card that a driver calls by this name, or None for an unknown GPU or a MIG slice."""
    known = (card for card in CARDS.values() if re.search(rf"\b({card.pattern})\b", name))
    return None if "MIG" in name else next(known, None)
