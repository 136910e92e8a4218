"""Loads the native extension: the wheel's build for this PyTorch, or else one compiled here."""

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Literal, get_args

import torch

from tidegate._errors import Error
from tidegate.torch import _compile, _headers
from tidegate.torch._version import VERSION

#: The CPU's allocator, CUDA's, or the pager, which serves both devices.
Kind = Literal["cpu", "cuda", "pager"]

_PACKAGE = Path(__file__).parents[1]
PREBUILT = _PACKAGE / "lib/torch"
# A wheel has a copy of the sources. In a checkout this package is inside their folder, embed/.
SOURCES = _PACKAGE / "src" if (_PACKAGE / "src").is_dir() else _PACKAGE.parents[1]
# PyTorch's C++ ABI changes from commit to commit. So a prebuilt extension does not fit a nightly
# (2.9.0.dev20250701), a build from source (2.9.0a0+git1234567) or a vendor's (2.9.0+debian).
_RELEASE = re.compile(r"\d+\.\d+\.\d+(\+(cpu|xpu|cu\d+|rocm[\d.]+))?")


def _prebuilt(kind: Kind) -> Path | None:
    library = PREBUILT / "{}.{}/{}.so".format(*VERSION, kind)
    fits = _RELEASE.fullmatch(torch.__version__) and torch.compiled_with_cxx11_abi()
    return library if fits and library.is_file() else None


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(
        os.environ.get("TIDEGATE_CACHE") or Path(caches, "tidegate"), "extensions"
    ).absolute()


def _recipe(kind: Kind) -> _compile.Recipe:
    # A PyTorch that is built again from source keeps its version, and machines may share a cache.
    c10 = _headers.c10_library().stat()
    build = torch.__version__, torch.version.git_version, c10.st_size, int(c10.st_mtime)
    identity = f"{build} {os.confstr('CS_GNU_LIBC_VERSION')}"
    compiler = tuple(shlex.split(os.environ.get("CXX", ""))) or ("c++",)
    return _compile.Recipe(
        kind, SOURCES, VERSION, identity, compiler, torch.compiled_with_cxx11_abi()
    )


def _compiled(kind: Kind) -> Path:
    recipe, cache = _recipe(kind), _cache()
    # One that is cached needs no compiler, no headers and no right to write.
    if os.path.isfile(library := recipe.place_in(cache)):
        return library
    if shutil.which(recipe.compiler[0]) is None:
        raise Error(
            f'there is no compiler "{recipe.compiler[0]}". Install g++ 11 or later (apt install '
            "g++, or conda install -c conda-forge gxx), or name a C++20 compiler in CXX"
        )
    includes = [_headers.torch_headers()]
    if kind == "cuda":
        includes += _headers.cuda_headers(str(torch.version.cuda))
    try:
        return _compile.build(recipe, includes, cache)
    except subprocess.CalledProcessError as error:
        raise Error(
            f"{shlex.join(recipe.compiler)} failed. It must support C++20, as g++ 11 does; CXX "
            f"names another. A newer PyTorch may need a newer Tidegate.\n{error.output}"
        ) from None
    except OSError as error:
        raise Error(f"{error}. Set TIDEGATE_CACHE to a folder that you can write") from None


def locate(kind: Kind) -> Path:
    """The extension's file for this PyTorch. Compiling it, if need be, takes some seconds."""
    if kind not in get_args(Kind):
        raise ValueError(f'kind is {kind!r}, but must be "cpu", "cuda" or "pager"')
    if kind == "cuda" and torch.version.hip is not None:
        raise Error(f"PyTorch {torch.__version__} is for ROCm, and Tidegate serves only CUDA GPUs")
    if kind == "cuda" and torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} was built without CUDA")
    try:
        return _prebuilt(kind) or _compiled(kind)
    except Error as error:
        raise Error(
            f"Tidegate must compile its extension for PyTorch {torch.__version__}, but {error}"
        ) from None


@functools.cache
def load(kind: Kind) -> ctypes.CDLL:
    """The extension, with every symbol resolved. It stays loaded."""
    return ctypes.CDLL(str(locate(kind)))


def is_out_of_memory(message: str) -> bool:
    return message.startswith(("CPU out of memory", "CUDA out of memory"))


def call(kind: Kind, name: str, *arguments: object) -> None:
    """Calls a function of extension.h, and raises the message that it returns if it fails."""
    function = load(kind)[name]
    function.restype = ctypes.c_char_p
    if (message := function(*arguments)) is not None:
        text = message.decode(errors="backslashreplace").removeprefix("Tidegate: ")
        raise (torch.OutOfMemoryError if is_out_of_memory(text) else Error)(text)
