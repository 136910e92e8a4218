"""The timeline and the snapshot of an offloaded model."""

import json
import pickle

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from torch import nn
from torch.cuda import _memory_viz

NAME = '<b>"odd"'


def offloaded(budget=48 << 10, **options):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(7)))
    model.add_module(NAME, nn.Linear(64, 64))
    handle = tidegate.torch.offload(model.requires_grad_(False), budget, device=DEVICE, **options)
    for _ in range(2):
        model(torch.ones(4, 64))
    return handle


def test_both_files_can_be_written_after_remove(tmp_path):
    handle = offloaded(trace=True)
    handle.remove()
    handle.write_trace(tmp_path / "trace.json")
    handle.write_snapshot(tmp_path / "memory.pickle")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    layers = [event for event in events if event["name"] == NAME]
    loads = [e for e in events if e.get("cat") == "copy" and f"{NAME}.weight" in e["name"]]
    assert len(layers) == 3, "two calls use the unit, and then remove() does"
    assert loads[0]["ts"] + loads[0]["dur"] <= layers[0]["ts"]
    reserved = [e["args"]["reserved"] for e in events if e["name"] == "device bytes"]
    assert max(reserved) == handle.stats()["peak_device_bytes"]
    snapshot = pickle.loads((tmp_path / "memory.pickle").read_bytes())
    assert "TOTAL MEM" in _memory_viz.trace(snapshot)


def test_a_model_that_fits_has_an_empty_timeline(tmp_path):
    offloaded("1MiB", trace=True).write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M"}


def test_mistakes_are_named(tmp_path):
    with pytest.raises(RuntimeError, match="trace=True"):
        offloaded().write_trace(tmp_path / "trace.json")
    with pytest.raises(TypeError, match="write_trace"):
        offloaded(trace="trace.json")
    with pytest.raises(OSError, match="missing"):
        offloaded(trace=True).write_snapshot(tmp_path / "missing" / "memory.pickle")
