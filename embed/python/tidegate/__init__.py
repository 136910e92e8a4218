"""Tidegate runs and trains models that are larger than their device. See `tidegate.torch`.

`tidegate.cupy`, `tidegate.numba` and `tidegate.rmm` put those libraries in the same pool of memory.
"""

from tidegate import _c
from tidegate._errors import BudgetError, Error

__all__ = ["BudgetError", "Error", "__version__"]
__version__: str = _c.api.tg_version().decode()
