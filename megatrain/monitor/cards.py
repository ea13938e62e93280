"""The peak rates of known GPUs, from their makers' data sheets, for model FLOPs utilisation."""

import re

# Dense TFLOP/s in bf16 or fp16 with fp32 sums, in TF32, and in fp32. The first name that matches counts.
_PEAKS = {
    r"H100 PCIe": (756, 378, 51),
    r"H[12]00 NVL": (835, 418, 60),
    r"G?H[12]00|H800": (989, 495, 67),
    r"B200": (2250, 1100, 75),
    r"A[18]00": (312, 156, 19.5),
    r"L40S": (362, 183, 91.6),
    r"L4": (121, 60, 30.3),
    r"A10": (125, 62.5, 31.2),
    r"V100": (125, 15.7, 15.7),
    r"T4": (65, 8.1, 8.1),
    r"RTX 4090$": (165, 82.6, 82.6),
    r"RTX 3090$": (71, 35.6, 35.6),
    r"MI300X": (1307, 654, 163),
}


def peak_tflops(card: str, precision: str, tf32: bool) -> float | None:
    """None for a card that is not known, and for a slice of one."""
    for pattern, (half, rounded, single) in _PEAKS.items():
        if re.search(rf"\b({pattern})\b", card) and "MIG" not in card:
            return half if precision != "fp32" else rounded if tf32 else single
    return None
