"""Memory snapshots: ours in PyTorch's viewer, and PyTorch's in `tidegate replay`."""

import base64
import collections
import csv
import functools
import pickle
import pickletools
import re

import pytest
import torch
from commands import run_command
from torch.cuda import _memory_viz

MiB = 1 << 20
BASE = 0x7F00_0000_0000
SIDE_STREAM = 0x55AA_0000_1000
STATES_AROUND = {
    "alloc": ("inactive", "active_allocated"),
    "free_requested": ("active_allocated", "active_pending_free"),
    "free_completed": ("active_pending_free", "inactive"),
}

# Of those that the viewer decodes in a browser, the ones that are safe at any length of list.
VIEWER_OPCODES = {
    *("PROTO", "STOP", "MARK", "BINGET", "LONG_BINGET", "LONG_BINPUT", "BININT1", "LONG1"),
    *("BINUNICODE", "EMPTY_LIST", "APPEND", "EMPTY_DICT", "SETITEMS", "TUPLE2"),
}


@pytest.fixture
def replay():
    return functools.partial(run_command, "replay")


def load_as_the_viewer_would(path):
    """Checks what the viewer assumes, and gives the snapshot to each of PyTorch's own reports."""
    assert {opcode.name for opcode, _, _ in pickletools.genops(path.read_bytes())} <= VIEWER_OPCODES
    snapshot = pickle.loads(path.read_bytes())
    assert f"segments: {len(snapshot['segments'])}\n" in _memory_viz.segsum(snapshot)
    assert "# free completed for" in _memory_viz.trace(snapshot)
    for plot in (_memory_viz.trace_plot, _memory_viz.segment_plot):
        embedded = re.search(r'"base64": "([^"]*)"', plot(snapshot))[1]
        assert pickle.loads(base64.b64decode(embedded)) == snapshot

    for device, entries in enumerate(snapshot["device_traces"]):
        states, reserved = {}, 0
        for entry in entries:
            action, address = entry["action"], entry["addr"]
            if action.startswith("segment"):
                grows = action in ("segment_map", "segment_alloc")
                reserved += entry["size"] if grows else -entry["size"]
                continue
            before, after = STATES_AROUND[action]
            assert states.get(address, "inactive") == before
            states[address] = after
        segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
        assert sum(segment["total_size"] for segment in segments) == reserved
        blocks = {b["address"]: b["state"] for segment in segments for b in segment["blocks"]}
        assert active(blocks) == active(states)
    return snapshot


def active(states):
    return {address: state for address, state in states.items() if state != "inactive"}


def test_pytorch_reads_the_snapshot_of_a_model_and_replay_does_too(offload, replay, tmp_path):
    name = "<img src='x'> \"é\"\x1b"
    layers = {f"{name}{i}": torch.nn.Linear(512, 512) for i in range(8)}
    model = torch.nn.Sequential(collections.OrderedDict(layers))
    path = tmp_path / "model.pickle"
    with offload(model, budget=4 * MiB, trace=True) as handle, torch.no_grad():
        for _ in range(2):
            model(torch.ones(512))
        handle.write_snapshot(path)

    snapshot = load_as_the_viewer_would(path)
    assert "<img src='x'> \"é\"\\x1b" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "<img" not in _memory_viz.trace_plot(snapshot)
    allocations = sum(entry["action"] == "alloc" for entry in snapshot["device_traces"][0])
    assert replay(path)["allocations"] == allocations > 0


def test_a_replay_survives_a_round_trip_through_its_snapshot(replay, tmp_path):
    trace, path = tmp_path / "trace.csv", tmp_path / "replay.pickle"
    rows = [f"{i},{i},{i + 1 + i % 5},{(1 + i % 7) * MiB},{i % 2}\n" for i in range(60)]
    trace.write_text("id,lower,upper,size,stream\n" + "".join(rows))
    first = replay(trace, "--snapshot", path)
    load_as_the_viewer_would(path)
    second = replay(path, "--verify")
    assert (second["allocations"], second["streams"]) == (60, 2)
    assert second["peak_live_bytes"] >= first["peak_live_bytes"]
    assert second["recorded_peak_reserved_bytes"] == first["peak_reserved_bytes"]


def recorded():
    """What PyTorch's binding builds, from a history on device 1 whose start was overwritten."""
    frames = [{"filename": "träin\n.py", "line": line, "name": "forward"} for line in range(300)]

    def entry(action, offset, size, stream=0):
        place = {"device_free": 123} if action == "oom" else {"addr": BASE + offset}
        return {
            "action": action,
            **place,
            "size": size,
            "stream": stream,
            "time_us": 1_700_000_000_000_000,
            "compile_context": "N/A",
            "user_metadata": "",
            "pool_id": (0, 0),
            "frames": list(frames),
        }

    def block(offset, size, requested, state):
        place = {"address": BASE + offset, "size": size, "requested_size": requested}
        return {**place, "state": state, "frames": list(frames)}

    def segment(device, blocks, stream=0):
        return {
            "device": device,
            "address": blocks[0]["address"],
            "total_size": sum(block["size"] for block in blocks),
            "stream": stream,
            "segment_type": "large",
            "segment_pool_id": (0, 0),
            "is_expandable": stream != 0,
            "frames": [],
            "blocks": blocks,
        }

    weights = block(0, 4 * MiB, 4 * MiB - 8, "active_allocated")
    pending = block(64 * MiB, 2 * MiB, 2_000_000, "active_pending_free")
    history = [
        entry("free_requested", 4 * MiB, 3_000_000),
        entry("free_completed", 4 * MiB, 3_000_000),
        entry("segment_map", 64 * MiB, 20 * MiB, SIDE_STREAM),
        entry("alloc", 64 * MiB, 2_000_000, SIDE_STREAM),
        entry("free_requested", 64 * MiB, 2_000_000, SIDE_STREAM),
        entry("alloc", 4 * MiB, 5_000_000),
        entry("oom", 0, 1 << 40),
        entry("segment_unmap", 66 * MiB, 18 * MiB, SIDE_STREAM),
        entry("free_requested", 4 * MiB, 5_000_000),
        entry("free_completed", 4 * MiB, 5_000_000),
        entry("snapshot", 0, 0),
    ]
    return {
        "segments": [
            segment(0, [block(128 * MiB, 512, 4, "active_allocated")]),
            segment(1, [weights, block(4 * MiB, 16 * MiB, 0, "inactive")]),
            segment(1, [pending], SIDE_STREAM),
        ],
        "device_traces": [[], history],
        "allocator_settings": {"expandable_segments": True, "garbage_collection_threshold": 0.0},
        "external_annotations": [{"name": "step", "stage": "START", "device": 1, "time_us": 0}],
    }


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_replay_reads_what_pytorch_records(replay, tmp_path, protocol):
    path, table = tmp_path / "snapshot.pickle", tmp_path / "trace.csv"
    path.write_bytes(pickle.dumps(recorded(), protocol))
    assert "total_reserved: 22.0MiB" in _memory_viz.segsum(recorded())

    report = replay(path, "--verify", "--save-csv", table)
    expected = {"allocations": 4, "streams": 2, "peak_live_bytes": 4 * MiB - 8 + 7_000_000}
    assert expected.items() <= report.items()
    assert expected.items() <= replay(table).items()
    assert (report["recorded_device"], report["recorded_peak_reserved_bytes"]) == (1, 40 * MiB)
    assert (report["earlier_allocations"], report["failed_allocations"]) == (2, 1)
    sizes = [int(row["size"]) for row in csv.DictReader(table.read_text().splitlines())]
    assert sizes == [3_000_000, 2_000_000, 5_000_000, 4 * MiB - 8]
    assert replay(path, "--recorded-device=0")["peak_live_bytes"] == 4


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_replay_runs_nothing_from_a_pickle(replay, tmp_path, protocol):
    path, witness = tmp_path / "snapshot.pickle", tmp_path / "witness"

    class OpensAFile:
        def __reduce__(self):
            return open, (str(witness), "w")

    path.write_bytes(pickle.dumps({**recorded(), "more": OpensAFile()}, protocol))
    assert re.search(r'GLOBAL of "_?io\.open"', replay(path, status=2))
    assert not witness.exists()
