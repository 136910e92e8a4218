"""The exceptions of the package, beside Python's own ValueError, TypeError and OSError."""


class Error(RuntimeError):
    """The library could not do what was asked."""


class BudgetError(Error, MemoryError):
    """It does not fit a budget or the device."""

    #: In bytes, where it is known.
    smallest_budget: int | None = None
