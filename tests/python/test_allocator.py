"""Installing the allocator, as far as that goes without a GPU. `./dev gpu-check` has the rest."""

import ctypes
from unittest import mock

import pytest
import torch
from tidegate import Error, _c
from tidegate._runtime import Runtime
from tidegate.torch import _allocator, install_allocator


@pytest.fixture
def cuda(monkeypatch):
    """A PyTorch that has CUDA and has not used it, with the host's pool for the GPU's."""
    fake = mock.Mock(**{"is_available.return_value": True, "is_initialized.return_value": False})
    monkeypatch.setattr(_allocator, "Runtime", lambda _, **options: Runtime("host", **options))
    monkeypatch.setattr(_allocator, "installed", {})
    monkeypatch.setattr(torch, "cuda", fake)
    return fake


def test_every_hook_is_set_once(cuda):
    pools = install_allocator("8MiB", devices=["cuda:0", 0])
    allocator = cuda.memory.CUDAPluggableAllocator.return_value
    cuda.memory.change_current_allocator.assert_called_once_with(allocator)
    for setter, hook in _allocator.HOOKS.items():
        address = ctypes.cast(_c.library[hook], ctypes.c_void_p).value
        getattr(allocator.allocator(), setter).assert_called_once_with(address)
    assert list(pools) == [0] and pools[0].stats()["reserved_bytes"] == 0
    with pytest.raises(Error, match="already installed"):
        install_allocator()


def test_a_traced_pool_writes_what_it_served(cuda, tmp_path):
    pool = install_allocator(trace=True)[0]
    address = _c.Pointer()
    _c.api.tg_pool_allocate_sync(pool._runtime, 1000, ctypes.byref(address))
    _c.api.tg_pool_free_sync(pool._runtime, address)
    pool.write_trace(tmp_path / "trace.json")
    assert '"live":1000' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(
    ("question", "answer", "words"),
    [("is_available", False, "finds no GPU"), ("is_initialized", True, "too late")],
)
def test_no_gpu_or_too_late_changes_nothing(cuda, question, answer, words):
    getattr(cuda, question).return_value = answer
    with pytest.raises(Error, match=words):
        install_allocator()
    assert not cuda.memory.mock_calls and not _allocator.installed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": "much"}, "budget"),
        ({"budget": 0}, "nothing fits"),
        ({"devices": "cuda:0"}, "must list"),
        ({"devices": ["cpu"]}, "not cpu"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        install_allocator(**options)
