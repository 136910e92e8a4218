"""Runs code once a module has been imported, without importing it.

PyTorch's compiler takes seconds to import, and most programs never use it.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[Any], None]] = {}


class _Finder:
    """Lets the other finders find a module, and adds a step to the end of its loading."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        try:
            self._finding.add(name)
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_report(module: ModuleType) -> None:
            execute(module)
            if (then := _waiting.pop(module.__name__, None)) is not None:
                then(module)

        spec.loader.exec_module = execute_and_report  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module: now if it is there, and else before its importer gets it."""
    if name in sys.modules:
        # This waits if another thread is still importing it.
        then(importlib.import_module(name))
        return
    _waiting[name] = then
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
