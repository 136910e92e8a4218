"""A model built on the meta device runs from its checkpoint, and is never loaded whole.

The measure is VmHWM. RLIMIT_DATA would prove nothing, because it ignores shared mappings.
"""

import shutil
import subprocess
import sys

import accelerate
import peak_memory
import pytest
import steps
import torch
import zoo
from devices import DEVICE

in_host_memory = pytest.mark.cpu("the measure would count the emulated GPU's memory")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    plain = zoo.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)  # 257 MiB.
    plain.save_pretrained(folder)
    expected = {"size": zoo.size(plain), "logits": steps.evaluate(plain)}
    expected["losses"] = peak_memory.train_adapters(plain)
    subprocess.run([sys.executable, peak_memory.__file__, folder, "32MiB"], check=True, timeout=300)
    actual = torch.load(folder / "results.pt")
    shutil.rmtree(folder)
    return actual, expected


@in_host_memory
@pytest.mark.parametrize("work, result", [("inference", "logits"), ("training", "losses")])
def test_peak_memory_rises_by_less_than_half_the_model(measured, work, result):
    actual, expected = measured
    print(f"{work}: {actual[work] / 2**20:.0f} MiB for a model of {expected['size'] / 2**20:.0f}")
    steps.assert_same(actual[result], expected[result])
    assert actual[work] < expected["size"] / 2


@in_host_memory
def test_the_measure_sees_a_model_that_is_loaded_whole(measured):
    actual, expected = measured
    assert actual["loaded_whole"] > expected["size"]


@pytest.mark.parametrize("build", [zoo.bert, zoo.llama])
def test_buffers_outside_the_checkpoint_keep_their_values(offload, tmp_path, build):
    plain = build()
    plain.save_pretrained(tmp_path / "saved")
    with accelerate.init_empty_weights(include_buffers=False):
        model = build()
    model.tie_weights()  # Accelerate's context unties them.
    offload(model, budget=zoo.size(plain) // 3, checkpoint=tmp_path / "saved")
    steps.assert_same(steps.evaluate_and_train(model), steps.evaluate_and_train(plain.to(DEVICE)))


@pytest.mark.parametrize("build, buffer", [(zoo.bert, "position_ids"), (zoo.llama, "inv_freq")])
def test_meta_buffers_outside_the_checkpoint_are_rebuilt_or_named(offload, tmp_path, build, buffer):
    plain = build()
    plain.save_pretrained(tmp_path / "saved")
    with torch.device("meta"):
        model = build()
    try:
        offload(model, budget=zoo.size(plain) // 3, checkpoint=tmp_path / "saved")
    except ValueError as error:
        assert buffer in str(error)
        assert all(tensor.is_meta for tensor in zoo.tensors(model).values())
    else:
        steps.assert_same(steps.evaluate(model), steps.evaluate(plain.to(DEVICE)))
