"""Choosing, compiling and caching the native extension. Most tests use a tiny one of their own."""

import ctypes
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tidegate
import torch
from tidegate import Error
from tidegate.torch import _extension, _headers
from tidegate.torch._version import VERSION

COMPILER = os.environ.get("CXX", "c++")
needs_compiler = pytest.mark.skipif(
    not shutil.which(shlex.split(COMPILER)[0]), reason="there is no compiler"
)
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="PyTorch has no CUDA")

SOURCES = {
    "export.h": '#define EXPORT extern "C" __attribute__((visibility("default")))\n',
    "common.cc": """
        #include "tidegate/tidegate.h"
        #include "tidegate/torch/export.h"
        EXPORT int torch_version() { return TG_TORCH_VERSION; }
        EXPORT const char* library_version() { return tg_version(); }
        extern "C" int not_exported() { return 0; }
    """,
    "cpu/own.cc": """
        #include <c10/util/thread_name.h>
        EXPORT int calls_c10() { return c10::getThreadName().size(); }
    """,
    "cuda/own.cc": """
        #include <c10/cuda/CUDAMacros.h>
        #include <cuda_runtime_api.h>
        EXPORT int calls_cudart() { return cudaGetErrorString(cudaSuccess) != nullptr; }
    """,
}


def touch(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The sources of a tiny extension, with an empty cache and nothing prebuilt."""
    sources = tmp_path / "the sources"
    for name, text in SOURCES.items():
        touch(sources / "torch" / name, text)
    shutil.copy(_extension.SOURCES / "tidegate.h", sources)
    monkeypatch.setattr(_extension, "SOURCES", sources)
    monkeypatch.setattr(_extension, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setenv("TIDEGATE_CACHE", str(tmp_path / "the cache"))
    return sources


@pytest.fixture
def compilations(tiny, tmp_path, monkeypatch):
    """Makes $CXX a script that writes empty files, and gives a count of its compilations."""
    log = touch(tmp_path / "log")
    script = f"""
        case "$*" in *TG_TORCH_VERSION*) echo >>{shlex.quote(str(log))} ;; esac
        while [ "$1" != -o ]; do shift; done
        cat >"$2"
    """
    compiler = touch(tmp_path / "compiler", f"#!/bin/sh\n{script}")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", shlex.quote(str(compiler)))
    return lambda: len(log.read_text())


@pytest.fixture
def prebuilt(compilations):
    return touch(_extension.PREBUILT / "{}.{}/cpu.so".format(*VERSION))


@pytest.mark.parametrize("kind", ["cpu", "pager", pytest.param("cuda", marks=needs_cuda_build)])
def test_the_real_extension_loads_once(kind):
    assert _extension.load(kind) is _extension.load(kind)
    with open("/proc/self/maps") as maps:
        assert str(_extension.locate(kind).resolve()) in maps.read()


@needs_compiler
def test_a_compiled_extension_reaches_both_libraries_and_has_only_its_kind(tiny):
    library = ctypes.CDLL(_extension.locate("cpu"))
    library.library_version.restype = ctypes.c_char_p
    assert library.library_version().decode() == tidegate.__version__
    assert library.torch_version() == VERSION[0] * 100 + VERSION[1]
    assert library.calls_c10() > 0
    assert not hasattr(library, "calls_cudart") and not hasattr(library, "not_exported")


@needs_compiler
@needs_cuda_build
def test_the_cuda_runtime_is_found_through_pytorch(tiny):
    path = _extension.locate("cuda")
    assert b"libcudart" not in path.read_bytes()
    assert ctypes.CDLL(path).calls_cudart() == 1


@needs_compiler
def test_a_compilers_error_is_shown_and_not_cached(tiny):
    touch(tiny / "torch/bad.cc", "#error this does not compile\n")
    for _ in range(2):
        with pytest.raises(Error, match=r"(?s)must support C\+\+20.*this does not compile"):
            _extension.locate("cpu")


@pytest.mark.parametrize("version", ["2.9.0", "2.9.1+cpu", "2.9.0+cu128", "2.9.0+rocm6.4"])
def test_a_release_takes_the_prebuilt_extension(prebuilt, compilations, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert _extension.locate("cpu") == prebuilt and compilations() == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("__version__", "2.9.0.dev20250701+cu128"),
        ("__version__", "2.9.0a0+git1234567"),
        ("__version__", "2.9.0a0+50eac811a6.nv25.09"),
        ("__version__", "2.9.0+debian"),
        ("compiled_with_cxx11_abi", lambda: False),
    ],
)
def test_any_other_build_compiles_its_own(prebuilt, compilations, monkeypatch, name, value):
    monkeypatch.setattr(torch, name, value)
    assert _extension.locate("cpu") != prebuilt and compilations() == 1


def test_a_newer_release_compiles_its_own(prebuilt, compilations, monkeypatch):
    monkeypatch.setattr(_extension, "VERSION", (VERSION[0], VERSION[1] + 1))
    assert _extension.locate("cpu") != prebuilt and compilations() == 1


def test_a_cached_extension_needs_no_compiler(compilations, tmp_path):
    first = _extension.locate("cpu")
    (tmp_path / "compiler").unlink()
    assert _extension.locate("cpu") == first and compilations() == 1


def test_whatever_could_change_the_build_compiles_it_again(tiny, compilations, monkeypatch):
    changes = [
        lambda: None,
        lambda: touch(tiny / "tidegate.h"),
        lambda: touch(tiny / "torch/export.h"),
        lambda: touch(tiny / "torch/cpu/own.cc"),
        lambda: touch(tiny / "torch/new.cc"),
        lambda: monkeypatch.setenv("CXX", os.environ["CXX"] + " -g"),
        lambda: monkeypatch.setattr(torch.version, "git_version", "another"),
        lambda: monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: False),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        _extension.locate("cpu")
        assert compilations() == count


def test_of_ranks_that_start_at_once_one_compiles(compilations):
    # The lock belongs to an open file, so threads contend for it just as processes do.
    with ThreadPoolExecutor(8) as ranks:
        contents = set(ranks.map(lambda _: _extension.locate("cpu").read_text(), range(8)))
    assert compilations() == 1
    assert len(contents) == 1 and "common.cc" in contents.pop()


def test_with_no_compiler_the_error_says_what_to_install(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Error, match=r'must compile.*"no-such-compiler".*apt install g\+\+'):
        _extension.locate("cpu")


def test_with_no_pytorch_headers_the_error_says_what_to_install(
    compilations, tmp_path, monkeypatch
):
    library = touch(tmp_path / "torch/lib/libc10.so")
    monkeypatch.setattr(_headers, "c10_library", lambda: library)
    with pytest.raises(Error, match="headers are not in .*Install PyTorch again"):
        _extension.locate("cpu")


def test_a_cache_that_cannot_be_made_is_named(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_CACHE", str(touch(tmp_path / "a file")))
    with pytest.raises(Error, match="a file.*Set TIDEGATE_CACHE"):
        _extension.locate("cpu")


@pytest.mark.parametrize(("hip", "words"), [("6.4", "is for ROCm"), (None, "without CUDA")])
def test_a_pytorch_without_cuda_has_no_cuda_extension(monkeypatch, hip, words):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(Error, match=words):
        _extension.locate("cuda")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder with the only site-packages, conda environment and CUDA_HOME that there are."""
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    return tmp_path


@pytest.mark.parametrize(
    ("version", "runtime", "crt"),
    [
        ("13.0", "site/nvidia/cu13", "site/triton/backends/nvidia"),
        ("12.8", "site/nvidia/cuda_runtime", "site/nvidia/cuda_nvcc"),
        ("12.8", "conda/targets/x86_64-linux", "conda/targets/x86_64-linux"),
        ("13.0", "toolkit", "toolkit"),
    ],
)
def test_cudas_headers_are_found(machine, version, runtime, crt):
    touch(machine / runtime / "include/cuda_runtime_api.h")
    touch(machine / crt / "include/crt/host_defines.h")
    expected = [machine / runtime / "include", machine / crt / "include"]
    assert _headers.cuda_headers(version) == expected


def test_with_no_cuda_headers_the_error_says_what_to_install(machine):
    with pytest.raises(Error, match="cuda_runtime_api.h .*pip install nvidia-cuda-runtime-cu12"):
        _headers.cuda_headers("12.8")
    touch(machine / "site/nvidia/cu13/include/cuda_runtime_api.h")
    with pytest.raises(Error, match=r"crt/host_defines.h .*nvidia-cuda-crt==13\.\*"):
        _headers.cuda_headers("13.0")
