"""Configures the emulated GPU, and replaces PyTorch's CUDA kernels as soon as it is imported."""

import importlib.machinery
import os
import site
import sys

from emulated_gpu import _bindings, _native

_MOST_DEVICES = 8


def _setting(name, default, choices):
    value = os.environ.get(f"TIDEGATE_EMULATED_{name}", str(default))
    if value not in map(str, choices):
        raise ValueError(
            f"TIDEGATE_EMULATED_{name} is {value!r}; it must be from {choices[0]} to {choices[-1]}"
        )
    return int(value)


def _visible(devices):
    """How many devices CUDA_VISIBLE_DEVICES leaves. The list ends at its first bad entry."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return devices
    unlisted = set(map(str, range(devices)))
    for entry in map(str.strip, listed.split(",")):
        if entry not in unlisted:
            break
        unlisted.remove(entry)
    return devices - len(unlisted)


def _install_operators(_torch):
    from emulated_gpu import _operators

    _operators.install()


class _Finder:
    """Finds these modules in the usual way, and changes each once it has been executed."""

    _CHANGES = {"torch": _install_operators, **dict.fromkeys(_bindings.MODULES, _bindings.install)}

    def find_spec(self, name, path, target=None):
        change = self._CHANGES.get(name)
        spec = change and importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                change(module)

            spec.loader.exec_module = execute_and_change
        return spec


def start():
    error = _native.start(
        _visible(_setting("DEVICES", 2, range(_MOST_DEVICES + 1))),
        os.environ.get("TIDEGATE_EMULATED_MEMORY", "16GiB").encode(),
        _setting("PEER_ACCESS", 1, range(2)),
        _setting("LATE_COPIES", 1, range(2)),
    )
    if error is not None:
        raise ValueError(f"TIDEGATE_EMULATED_MEMORY: {error.decode()}")
    sys.meta_path.insert(0, _Finder())
    # Python does not read the .pth files of a folder on PYTHONPATH, and numba-cuda needs its own.
    if (libraries := os.environ.get("TIDEGATE_ARRAY_LIBRARIES")) in sys.path:
        site.addsitedir(libraries)
