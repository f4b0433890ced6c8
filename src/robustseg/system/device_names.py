"""The values of `device` and `precision`, validated without importing torch."""

import re

from robustseg.errors import UserError, suggest_choice

DEVICE_NAMES = ("auto", "cpu", "mps", "cuda")
PRECISION_NAMES = ("auto", "float32", "bfloat16", "float16")


def validate_device_name(device: str) -> None:
    """Raise `UserError` if no machine has a device named `device`. This machine may still lack it."""
    if device not in DEVICE_NAMES and not re.fullmatch(r"cuda:\d+", device):
        raise UserError(f"There is no device '{device}'. {suggest_choice(device, [*DEVICE_NAMES, 'cuda:N'])}")


def validate_precision(precision: str) -> None:
    """Raise `UserError` unless `precision` is one of `PRECISION_NAMES`."""
    if precision not in PRECISION_NAMES:
        raise UserError(f"Unknown precision '{precision}'. {suggest_choice(precision, PRECISION_NAMES)}")
