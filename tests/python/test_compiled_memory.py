"""A compiled model stays within a total, and on the CPU within the memory that it was given."""

import ctypes
import gc

import inductor
import pytest
import tidegate.torch
import torch
import totals
from compiling import Net, compiled_so_far, each_block, inputs, train, whole
from devices import DEVICE
from isolation import isolated

M_MMAP_THRESHOLD = -3


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("way", [whole, each_block])
@isolated
def test_training_under_a_total(way):
    """This AdamW leaves each update until a kernel next takes the weight."""
    inductor.prepare()
    torch.set_num_threads(1)
    shape, adamw = (1024, 256), tidegate.torch.AdamW
    expected = train(way(Net(12, *shape).to(DEVICE), fullgraph=True), shape, adamw)
    graphs, model = compiled_so_far(), Net(12, *shape)
    # Module.compile() makes a cycle, so the resident model would stay, on top of the total.
    gc.collect()
    handle = totals.offload(model)
    totals.assert_equal(train(way(model, fullgraph=True), shape, adamw), expected)
    assert compiled_so_far() == graphs
    stats = handle.stats()
    assert stats["peak_total_bytes"] <= totals.TOTAL < stats["loaded_bytes"], stats
    assert stats["kinds"]["activations"]["loaded_bytes"] > 0


@isolated
def test_inference_under_a_total_stores_each_weight_once():
    inductor.prepare()
    torch.set_num_threads(1)
    shape = 1024, 256
    model = Net(12, *shape).to(DEVICE)
    compiled = each_block(model, fullgraph=True)
    with torch.no_grad():
        expected = totals.bits(compiled(inputs(shape)))
        handle = totals.offload(model, 14 * totals.MIB)
        for change in (handle.park, *[lambda: None] * 4):
            change()
            totals.assert_equal(totals.bits(compiled(inputs(shape))), expected)
        weights = handle.stats()["kinds"]["weights"]
        handle.remove()
        totals.assert_equal(totals.bits(compiled(inputs(shape))), expected)
    assert weights["stored_bytes"] <= size_of(model) < weights["loaded_bytes"] / 2
    assert compiled_so_far()["graphs"] == 1


@pytest.mark.cpu("it measures the process's memory")
@isolated
def test_the_homes_of_what_generated_kernels_read_stay_out_of_memory():
    # Otherwise glibc keeps some freed activations, by chance, and those would count as homes.
    assert ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10) == 1
    inductor.prepare()
    shape = 8192, 128
    model = Net(24, *shape)
    handle = tidegate.torch.offload(model, budget="16MiB", device="cpu")
    compiled, x = each_block(model, fullgraph=True), inputs(shape)
    with torch.no_grad():
        compiled(x)
        handle.park()
        assert totals.growth_of(lambda: compiled(x)) < size_of(model) // 2
