"""One pool for PyTorch, CuPy, Numba and RMM, and the libtorch example. Each has its own process."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from devices import run_python
from tidegate import _c
from tidegate.torch import _headers

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).resolve().parents[2]
RUN_MAIN = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def run(code, *arguments):
    """Returns the output of code that can import the libraries, and that must end quietly."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], os.environ["TIDEGATE_ARRAY_LIBRARIES"]])
    result = run_python(code, *map(str, arguments), PYTHONPATH=path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def test_the_cases():
    cases = Path(__file__).with_name("shared_pool_cases.py")
    run(
        "import pytest; exit(pytest.main())",
        cases,
        "-Werror::pytest.PytestUnraisableExceptionWarning",
    )


def test_importing_nvidias_bindings_leaves_cuda_to_a_forked_child():
    output = run("""
        import os, warnings
        from cuda.bindings import driver, runtime

        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            print(*map(int, runtime.cudaGetDeviceCount()), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output == "0 2\n"


def test_they_need_no_pytorch_leave_other_gpus_alone_and_exit_with_live_arrays():
    output = run("""
        import sys
        sys.modules["torch"] = None
        import cupy, emulated_gpu, rmm, tidegate.cupy, tidegate.numba, tidegate.rmm
        from numba import cuda
        from tidegate import _driver

        pools = tidegate.rmm.install_allocator("4MiB", devices=["cuda:0"])
        tidegate.cupy.install_allocator(devices=[0])
        tidegate.numba.install_allocator(devices=[0])
        assert _driver.started_devices() == []
        with cupy.cuda.Stream():
            arrays = [cupy.zeros(1024, "uint8"), cuda.device_array(1024, "uint8")]
        rmm.mr.get_current_device_resource().allocate(1024)
        assert _driver.started_devices() == [0]
        with cupy.cuda.Device(1):
            arrays += cupy.empty(8 << 20, "uint8"), cuda.device_array(8 << 20, "uint8")
        print(list(pools), pools[0].stats()["live_bytes"], pools[0].budget() >> 20)
    """)
    assert output == "[0] 3072 4\n"


def test_a_traced_pool_is_shared_if_pytorch_comes_first():
    output = run("""
        import cupy, tidegate.cupy, tidegate.torch

        tidegate.cupy.install_allocator(devices=[1])
        try:
            tidegate.torch.install_allocator(devices=[1], trace=True)
        except tidegate.Error as error:
            print(error)
        pool = tidegate.torch.install_allocator("4MiB", devices=[0], trace=True)[0]
        import rmm, tidegate.rmm
        tidegate.rmm.install_allocator(devices=[0])
        rmm.mr.get_per_device_resource(0).allocate(1024)
        print(pool.stats()["live_bytes"], pool.budget() >> 20)
    """)
    refusal, figures = output.splitlines()
    assert "for PyTorch first" in refusal and figures == "1024 4"


def test_the_example_reuses_one_block():
    output = run(RUN_MAIN, ROOT / "examples/embed/shared_pool.py")
    assert output == "The pool has held 768 MiB.\n"


def test_the_gpu_check_passes(tmp_path):
    run(RUN_MAIN, ROOT / "tests/cuda/shared_pool_check.py", "--json", tmp_path / "figures")
    assert json.loads((tmp_path / "figures").read_text())["libraries"] == [
        "PyTorch",
        "CuPy",
        "Numba",
    ]


def test_the_libtorch_example_computes_within_its_budget(tmp_path):
    # The headers as the tarball has them.
    (tmp_path / "tidegate").symlink_to(ROOT / "embed")
    folder, compiler = Path(torch.__file__).parent, os.environ["CXX"]
    includes = [tmp_path, folder / "include", *_headers.cuda_headers(torch.version.cuda)]
    source = ROOT / "examples/embed/libtorch.cc"
    flags = ["-std=c++20", "-Wall", "-Werror", "-fPIC", *(f"-isystem{path}" for path in includes)]
    subprocess.check_call([compiler, *flags, "-c", source], cwd=tmp_path)
    libraries = [f"-l{name}" for name in ("torch_cuda", "torch_cpu", "c10_cuda", "c10")]
    libraries.append(folder.with_name("nvidia") / "cu13/lib/libcudart.so.13")
    link = [compiler, "-shared", "-Wl,-z,defs", "libtorch.o", f"-L{folder / 'lib'}", *libraries]
    subprocess.check_call([*link, _c.PATH, "-o", "main.so"], cwd=tmp_path)

    # The emulated GPU's kernels are installed from Python, so that calls the program's main().
    # The library is loaded first, from where it finds its own dependencies.
    code = "import ctypes, sys, torch; exit([*map(ctypes.CDLL, sys.argv[1:])][-1].main())"
    output = run(code, _c.PATH, tmp_path / "main.so")
    total, memory, refusal = output.splitlines()[:3]
    assert total == f"The sum is {32 << 20}."
    assert memory == "PyTorch asked for 128 MiB, and the pool held 8 MiB."
    assert refusal.startswith("CUDA out of memory.")
