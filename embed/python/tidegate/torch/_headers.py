"""Finds the headers of PyTorch and CUDA that the native extension is compiled against."""

import os
import sys
from pathlib import Path

import torch

from tidegate._errors import Error


def c10_library() -> Path:
    """Where it really is. conda's torch/lib has only links to the environment's lib/."""
    return (Path(torch.__file__).parent / "lib/libc10.so").resolve()


def torch_headers() -> Path:
    folder = c10_library().parents[1] / "include"
    if not (folder / "c10/core/Allocator.h").is_file():
        raise Error(
            f"PyTorch's C++ headers are not in {folder}. Install PyTorch again with pip or conda, "
            "whose packages have them"
        )
    return folder


def _cuda_folders(major: str) -> list[Path]:
    """The first are the most likely to match the CUDA runtime that PyTorch loads."""

    def installed(*packages: str) -> list[Path]:
        return [Path(site, package, "include") for package in packages for site in sys.path]

    return [
        *installed(f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc"),
        Path(sys.prefix, "targets/x86_64-linux/include"),
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"),
        *installed("triton/backends/nvidia"),
    ]


def cuda_headers(version: str) -> list[Path]:
    """For a PyTorch that was built with this version of CUDA, such as "13.0"."""
    major = version.partition(".")[0]
    folders, found = _cuda_folders(major), []
    # pip's CUDA runtime has the first, but not the second, which the first includes.
    for header in "cuda_runtime_api.h", "crt/host_defines.h":
        folder = next((folder for folder in folders if (folder / header).is_file()), None)
        if folder is None:
            packages = (
                "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
                if major == "12"
                else f'"nvidia-cuda-runtime=={major}.*" "nvidia-cuda-crt=={major}.*"'
            )
            raise Error(
                f"CUDA's header {header} was not found. Set CUDA_HOME to a CUDA Toolkit, or run: "
                f"pip install {packages}"
            )
        found.append(folder.absolute())
    return found
