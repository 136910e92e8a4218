"""PyTorch models through the throughput harness."""

import copy
import ctypes
import functools
import itertools
import json
import operator
import signal
import weakref

import pytest
import torch
from devices import DEVICE
from tidegate import Error, _abi
from tidegate.torch import _harness, measure_throughput
from torch import nn
from torch.utils.data import DataLoader

ROWS = [
    {"input_ids": torch.arange(i, i + 4), "attention_mask": torch.tensor([1, 1, 1, 0])}
    for i in range(4)
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(16, 64), nn.Dropout(), nn.Linear(64, 64))

    def forward(self, input_ids, attention_mask=None):
        return {"loss": self.layers(input_ids).square().mean()}


def shuffled(size):
    return DataLoader(ROWS, size, shuffle=True)


def measure(folder, model=Model, loader=shuffled, **options):
    defaults = {
        "batch_sizes": [2],
        "variants": ["eager"],
        "warmup": 2,
        "steps": 3,
        "device": DEVICE,
    }
    options = {**defaults, "compile_options": {"backend": "eager"}, **options}
    return measure_throughput(model, loader, folder, **options)


def written(folder):
    return json.loads((folder / "report.json").read_text())


def counters(result, name):
    return [step["counters"][name] for step in result["steps"]]


def test_variants_begin_alike_and_leave_the_caller_alone(tmp_path):
    model = Model()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = measure(tmp_path, model, variants=None, budget="16MiB")
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert report == written(tmp_path) and report["status"] == "complete"
    assert set(report["versions"]) == {"python", "tidegate", "torch"}
    eager, compiled, offloaded = report["results"]
    assert [r["variant"] for r in report["results"]] == ["eager", "compiled", "offloaded"]
    assert counters(eager, "loss") == counters(compiled, "loss") == counters(offloaded, "loss")
    assert eager["shape_counts"] == {"2x4": 3} and eager["padding_fraction"] == 0.25
    assert counters(compiled, "compiled_graphs") == [1, 0, 0, 0, 0]
    assert 0 < offloaded["peak_allocated_bytes"] <= 16 << 20


def test_batches_do_not_depend_on_what_the_model_draws(tmp_path):
    sizes = itertools.count(1)
    own = DataLoader(ROWS, 2, shuffle=True, generator=torch.Generator())
    for name, loader in {"global": shuffled(2), "own": own}.items():
        report = measure(
            tmp_path / name,
            loader=loader,
            batch_sizes=None,
            variants=["eager", "compiled"],
            loss=lambda model, batch: model(**batch)["loss"] + torch.rand(next(sizes)).sum(),
        )
        steps = report["results"][1]["steps"]
        assert len({step["batches"][0]["checksum"] for step in steps}) > 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_recompiling_after_the_warm_up_is_reported(tmp_path, fullgraph):
    options = {
        "variants": ["compiled"],
        "compile_options": {"backend": "eager", "fullgraph": fullgraph},
    }
    batches = [{"input_ids": torch.ones(2, n, dtype=torch.long)} for n in (3, 3, 3, 5, 5)]
    with pytest.warns(UserWarning, match="compiled in 1 of the 3 measured steps"):
        (result,) = measure(tmp_path, loader=batches, **options)["results"]
    assert counters(result, "compiled_graphs") == [1, 0, 0, 1, 0]
    assert result["measured_seconds"] > result["steps"][3]["seconds"]


def test_out_of_memory_is_a_result_and_frees_the_model(tmp_path):
    models = []

    def loss(model, batch):
        models.append(weakref.ref(model))
        assert all(other() in (None, model) for other in models)
        torch.empty(1 << 60 if len(batch["input_ids"]) == 4 else 1, dtype=torch.uint8)
        return model(**batch)["loss"]

    report = measure(
        tmp_path, loss=loss, batch_sizes=[4, 2], variants=["eager", "offloaded"], budget=16
    )
    statuses = [result["status"] for result in report["results"]]
    assert statuses == ["out_of_memory", "out_of_memory", "complete", "out_of_memory"]
    assert "allocate" in report["results"][0]["error"] and report["status"] == "complete"


@pytest.mark.parametrize("error", [KeyError("\0\udc80"), KeyboardInterrupt(), SystemExit(3)])
@pytest.mark.parametrize("where", ["model", "loss"])
def test_an_exception_comes_out_as_itself(tmp_path, error, where):
    def fail(*_):
        raise error

    with pytest.raises(type(error)) as caught:
        measure(tmp_path, **{where: fail})
    assert caught.value is error
    assert written(tmp_path)["status"] == "failed"
    assert type(error).__name__ in written(tmp_path)["error"]


def test_ctrl_c_that_came_while_the_library_ran_is_not_lost():
    bridge, trial = _harness._Bridge(None), _abi.tg_trial()
    callback = _harness._Callback(bridge.callback(lambda _: None))
    calls = [
        functools.partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT)),
        functools.partial(callback, ctypes.addressof(trial)),
    ]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # No Python runs between the two.
        _, status = map(operator.methodcaller("__call__"), calls)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status != 0 and isinstance(bridge.error, KeyboardInterrupt)


def test_different_batches_fail_the_run(tmp_path):
    rows = iter(ROWS)
    with pytest.raises(Error, match="saw other batches"):
        measure(tmp_path, loader=lambda _: DataLoader([next(rows)]), variants=["eager", "compiled"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"variants": ["fast"]}, "must list some of"),
        ({"variants": ["offloaded"]}, "needs a budget"),
        ({"steps": 1 << 32 | 1}, "steps is"),
        ({"batch_sizes": [2, 2]}, "given twice"),
        ({"batch_sizes": None}, "batch_sizes is needed"),
        ({"loader": shuffled(3)}, "give a function"),
        ({"loader": iter(ROWS)}, "iterator"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        measure(tmp_path / "report", **options)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    ("batches", "words"),
    [([], "no batches"), (["text"], "no tensor"), ([torch.ones(2)], "no loss")],
)
def test_bad_batches_are_named(tmp_path, batches, words):
    with pytest.raises((ValueError, TypeError), match=words):
        measure(tmp_path, loader=batches)
