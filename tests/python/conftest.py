"""Options and fixtures of the Python tests."""

import functools

import pytest

pytest.register_assert_rewrite("steps", "watch")


def pytest_addoption(parser):
    parser.addoption(
        "--pretrained",
        action="store_true",
        help="also test real models from Hugging Face, which downloads about 1.3 GB",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "pretrained: downloads a model; selected by --pretrained")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--pretrained"):
        config.hook.pytest_deselected(items=[i for i in items if "pretrained" in i.keywords])
        items[:] = [i for i in items if "pretrained" not in i.keywords]


@pytest.fixture
def offload(request, tmp_path):
    """`tidegate.torch.offload` on the CPU, with its spill file under `tmp_path`."""
    import tidegate.torch
    import torch

    threads = torch.get_num_threads()
    if "pretrained" not in request.keywords:
        torch.set_num_threads(1)  # With tiny tensors, a second thread only spins.
    yield functools.partial(tidegate.torch.offload, device="cpu", spill_dir=tmp_path)
    torch.set_num_threads(threads)
