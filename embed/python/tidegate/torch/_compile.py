"""Compiles the native extension, and keeps the result in a cache.

It imports only the standard library, because `./dev package` also runs it as a program, to make
the wheel's builds from nothing but each PyTorch's headers.
"""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_FLAGS = (
    *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-shared", "-pthread"),
    *("-fvisibility=hidden", "-fvisibility-inlines-hidden", "-Wl,--no-as-needed"),
)
_FOLDERS = {"cpu": ("cpu",), "cuda": ("cuda",), "pager": ("pager", "total")}
# By kind. The CUDA runtime is found through libc10_cuda.so, so it may be CUDA 12's or 13's.
_SONAMES = {
    "cpu": ("libtidegate.so.0", "libc10.so"),
    "cuda": ("libtidegate.so.0", "libc10.so", "libc10_cuda.so"),
    "pager": ("libtidegate.so.0", "libc10.so", "libtorch_cpu.so"),
}


@dataclass(frozen=True)
class Recipe:
    """All that decides what one build of the extension is."""

    #: "cpu", "cuda" or "pager".
    kind: str
    #: The folder that is included as "tidegate/". It holds tidegate.h and torch/.
    sources: Path
    #: PyTorch's major and minor version.
    version: tuple[int, int]
    #: Any text that changes whenever PyTorch's headers may have.
    identity: str
    compiler: tuple[str, ...]
    cxx11_abi: bool = True

    def flags(self) -> list[str]:
        major, minor = self.version
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}"
        return [*_FLAGS, abi, f"-DTG_TORCH_VERSION={major * 100 + minor}"]

    def files(self, suffix: str) -> list[Path]:
        """The sources or the headers that all kinds share, and then this kind's own."""
        folders = (self.sources / "torch" / name for name in ("", *_FOLDERS[self.kind]))
        return [file for folder in folders for file in sorted(folder.glob(f"*{suffix}"))]

    def place_in(self, cache: Path) -> Path:
        files = self.sources / "tidegate.h", *self.files(".h"), *self.files(".cc")
        contents = [(file.name, file.read_bytes()) for file in files]
        inputs = self.identity, self.compiler, self.flags(), _SONAMES[self.kind], contents
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        return cache / "{}-{}.{}-{}.so".format(self.kind, *self.version, digest[:20])


def _run(recipe: Recipe, *arguments: str | Path, source: str = "") -> None:
    subprocess.run(
        [*recipe.compiler, *arguments, "-xc++", "-"],
        input=source,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
        check=True,
    )


def _compile(recipe: Recipe, includes: Sequence[Path], scratch: Path) -> Path:
    (scratch / "tidegate").symlink_to(recipe.sources)
    # The real libraries are loaded before the extension is, so the linker needs only their names.
    stubs = [scratch / soname for soname in _SONAMES[recipe.kind]]
    for stub in stubs:
        _run(recipe, "-shared", "-nostdlib", f"-Wl,-soname,{stub.name}", "-o", stub)
    # One translation unit, because parsing PyTorch's headers is most of the work.
    names = (file.relative_to(recipe.sources) for file in recipe.files(".cc"))
    unit = "".join(f'#include "tidegate/{name}"\n' for name in names)
    search = (f"-I{folder}" for folder in (scratch, *includes))
    output = scratch / "extension.so"
    _run(recipe, *recipe.flags(), *search, *stubs, "-o", output, source=unit)
    return output


def build(recipe: Recipe, includes: Sequence[Path], cache: Path) -> Path:
    """The library's place in the cache. Of processes that ask at once, one compiles.

    Raises:
        subprocess.CalledProcessError: The compiler failed. Its `output` has the messages.
    """
    library = recipe.place_in(cache)
    cache.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        # The kernel drops the lock when its holder dies, so none is ever stale.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _compile(recipe, includes, Path(scratch)).replace(library)
    return library


def main(kind: str, version: str, identity: str, sources: str, cache: str, *includes: str) -> None:
    """Builds with $CXX, and prints the library's path."""
    major, minor = map(int, version.split("."))
    compiler = tuple(shlex.split(os.environ["CXX"]))
    recipe = Recipe(kind, Path(sources), (major, minor), identity, compiler)
    try:
        print(build(recipe, [Path(folder) for folder in includes], Path(cache)))
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.output}The {kind} extension does not compile for PyTorch {version}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
