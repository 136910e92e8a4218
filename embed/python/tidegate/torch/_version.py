"""Refuses, on import, a PyTorch that is missing or too old."""

import re

# The oldest that the native extension is built for.
MINIMUM = (2, 8)
_NEEDS = "tidegate.torch needs PyTorch {}.{} or later".format(*MINIMUM)

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"{_NEEDS}. Run: pip install torch", name="torch") from None

_major, _minor = map(int, re.findall(r"\d+", torch.__version__)[:2])
VERSION = _major, _minor
if VERSION < MINIMUM:
    raise ImportError(f"{_NEEDS}, and this is {torch.__version__}. Run: pip install -U torch")
