"""Options, markers and fixtures of the Python tests."""

import functools

import pytest
import torch
from devices import DEVICE, EMULATED, use_small_granules

pytest.register_assert_rewrite("steps", "watch")

MARKERS = [
    "pretrained: downloads a model; selected by --pretrained",
    "gpu: runs only on the emulated GPU",
    "cpu(reason): runs only on the CPU",
]


def pytest_addoption(parser):
    parser.addoption(
        "--pretrained",
        action="store_true",
        help="also test real models from Hugging Face, which downloads about 6 GB",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    use_small_granules()


def pytest_report_header():
    return f"device: {'the emulated GPU' if EMULATED else 'the CPU'}, torch {torch.__version__}"


def _reason(item, name):
    """The reason that the test's marker gives, or None if it has no such marker."""
    marker = item.get_closest_marker(name)
    if marker is None:
        return None
    reason = marker.kwargs.get("reason", marker.args[0] if marker.args else None)
    if not reason:
        raise pytest.UsageError(f"{item.nodeid}: the marker {name} needs a reason")
    return reason


def _is_selected(item):
    if item.get_closest_marker("pretrained") and not item.config.getoption("--pretrained"):
        return False
    return not (_reason(item, "cpu") if EMULATED else item.get_closest_marker("gpu"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item)])
    items[:] = filter(_is_selected, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On the emulated GPU a race fails its test, unless the test takes it."""
    if not EMULATED:
        return (yield)
    import emulated_gpu

    try:
        result = yield
    finally:
        races = emulated_gpu.take_races()
    if races:
        pytest.fail("\n".join(races), pytrace=False)
    return result


@pytest.fixture
def device():
    """The CPU, or the first emulated GPU."""
    return DEVICE


@pytest.fixture
def offload(request, tmp_path):
    """`tidegate.torch.offload` on this run's device, with its spill file under `tmp_path`."""
    import tidegate.torch

    threads = torch.get_num_threads()
    if "pretrained" not in request.keywords:
        torch.set_num_threads(1)  # With tiny tensors, a second thread only spins.
    yield functools.partial(tidegate.torch.offload, device=DEVICE, spill_dir=tmp_path)
    torch.set_num_threads(threads)


@pytest.fixture
def gpu():
    """The package `emulated_gpu`, with both devices idle. For tests that are marked `gpu`."""
    import emulated_gpu

    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
    return emulated_gpu
