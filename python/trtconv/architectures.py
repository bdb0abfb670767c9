"""Which GPUs a library's code runs on. A GPU is its compute capability, as 86 for 8.6."""

import re
from collections.abc import Collection

from trtconv.errors import Error, quoted

OLDEST_WITH_PTX, ORIN = 80, 87
_NAMES = {
    "T4": 75, "A30": 80, "A100": 80, "A2": 86, "A10": 86, "A10G": 86, "A40": 86, "RTX3090": 86, "ORIN": ORIN, "L4": 89,
    "L40": 89, "L40S": 89, "RTX4090": 89, "H100": 90, "H200": 90, "B200": 100, "THOR": 110, "RTX5090": 120,
}  # fmt: skip


def has_machine_code(codes: Collection[str], gpu: int) -> bool:
    """Machine code runs on the later GPUs of its own major architecture, and on no others."""
    return f"sm_{gpu}a" in codes or any(f"sm_{older}" in codes for older in range(gpu // 10 * 10, gpu + 1))


def has_ptx(codes: Collection[str], gpu: int) -> bool:
    return f"compute_{OLDEST_WITH_PTX}" in codes and gpu >= OLDEST_WITH_PTX


def parse_gpu(text: str) -> int:
    word = re.sub(r"\s|^SM_?", "", text.strip().upper())
    if found := re.fullmatch(r"([1-9]\d?)\.?(\d)A?", word, re.ASCII):
        return int(found[1] + found[2])
    if word not in _NAMES:
        raise Error(f"{text!r} is neither a compute capability, such as 8.6, nor one of {quoted(_NAMES)}.")
    return _NAMES[word]


def format_gpu(gpu: int) -> str:
    return f"{gpu // 10}.{gpu % 10}"
