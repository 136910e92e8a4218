"""Under a total any tensor may move, and code that has its address must not notice."""

import ctypes
import io
import os
import pickle
import threading

import pytest
import safetensors.torch
import tidegate.torch
import torch
from devices import DEVICE
from isolation import isolated
from totals import MIB, Net, assert_equal, bits, offload, tokens, train

on_the_cpu = pytest.mark.cpu("the host cannot reach a GPU's memory")
COUNT = MIB // 4


def crowd_out():
    """Evicts all that can be."""
    for tensor in [torch.zeros(COUNT, device=DEVICE) for _ in range(20)] * 4:
        tensor.add_(1)


def counting():
    return torch.arange(COUNT, dtype=torch.float32, device=DEVICE)


def floats_at(address):
    return (ctypes.c_float * COUNT).from_address(address)


@on_the_cpu
@isolated
def test_an_array_is_the_tensor_for_as_long_as_it_lives():
    handle = offload(Net(depth=1))
    tensor = counting()
    crowd_out()
    array = tensor[4:].numpy()
    crowd_out()
    array[0] = -1
    tensor[5] = -2
    crowd_out()
    assert list(array[:3]) == tensor[4:7].tolist() == [-1, -2, 6]
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.ones(COUNT, requires_grad=True).numpy()

    del array
    crowd_out()
    loaded = handle.stats()["loaded_bytes"]
    assert tensor.min() == -2
    assert handle.stats()["loaded_bytes"] >= loaded + MIB


@on_the_cpu
@isolated
def test_a_program_may_keep_more_arrays_than_fit():
    handle = offload(Net(depth=1))
    tensors = [counting() + place for place in range(32)]
    arrays = [tensor.numpy() for tensor in tensors]
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.add_(1)
        array[0] = -1
    crowd_out()
    assert [array[1] for array in arrays] == list(range(2, 34))
    del arrays, array
    assert all(tensor[0] == -1 for tensor in tensors)
    assert handle.stats()["peak_total_bytes"] <= 16 * MIB


@isolated
def test_all_weights_addresses_tell_which_are_tied():
    offload(model := Net(depth=24))
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert addresses["embedding.weight"] == addresses["head.weight"]
    assert len(set(addresses.values())) == len(addresses) - 1
    assert model(tokens(0)).isfinite().all()


@isolated
def test_dlpack_keeps_its_tensor_in_place():
    offload(model := Net(depth=1))
    tensor = counting()
    crowd_out()
    borrowed = [torch.from_dlpack(tensor), torch.from_dlpack(torch.to_dlpack(tensor))]
    crowd_out()
    borrowed[0][0] = -1
    tensor[1] = -2
    model(tokens(0))
    assert tensor[:3].tolist() == borrowed[1][:3].tolist() == [-1, -2, 2]


@on_the_cpu
@pytest.mark.parametrize("where", ["away", "clean", "dirty"])
@pytest.mark.parametrize("asks", ["through Python", "in C++"])
@isolated
def test_a_write_through_an_address_is_kept(where, asks):
    handle = offload(Net(depth=1))
    tensor = counting()
    crowd_out()
    if where != "away":
        tensor.sum() if where == "clean" else tensor.mul_(1)
    address = (
        tensor.data_ptr() if asks == "through Python" else torch._C.TensorBase.data_ptr(tensor)
    )
    # A kernel's wrapper allocates its results after it has taken its inputs' addresses.
    results = [torch.empty(COUNT) for _ in range(20)]
    floats_at(address)[7] = -1
    del results
    handle._residence.model(tokens(0))
    crowd_out()
    assert tensor[6:9].tolist() == [6, -1, 8]


@on_the_cpu
@isolated
def test_more_addresses_than_fit_are_all_valid_at_once():
    handle = offload(Net(depth=1))
    tensors, addresses = [], []
    for place in range(48):
        tensors.append(counting() + place)
        addresses.append(tensors[-1].data_ptr())
    assert [floats_at(address)[1] for address in addresses] == list(range(1, 49))
    assert handle.stats()["stored_bytes"] > 32 * MIB


@on_the_cpu
@isolated
def test_an_operator_between_taking_an_address_and_using_it_is_seen_both_ways():
    handle = offload(Net(depth=1))
    tensor = counting()
    crowd_out()
    loaded = handle.stats()["loaded_bytes"]
    values = floats_at(tensor.data_ptr())
    tensor.mul_(2)
    assert values[3] == 6
    values[4] = -1
    assert tensor[3:6].tolist() == [6, -1, 10]
    assert handle.stats()["loaded_bytes"] == loaded
    crowd_out()
    assert tensor[3:6].tolist() == [6, -1, 10]


@isolated
def test_an_operator_may_write_more_than_its_schema_says():
    library = torch.library.Library("sloppy", "DEF")
    library.define("bump(Tensor state) -> ()")

    def bump(state):
        address = torch._C._data_address(state)
        raw = torch._C._construct_storage_from_data_pointer(address, DEVICE, state.nbytes)
        state.new_empty(0).set_(raw).add_(1)

    library.impl("bump", bump, DEVICE.type.upper())
    handle = offload(Net(depth=1))
    state = counting()
    crowd_out()
    torch.ops.sloppy.bump(state)
    crowd_out()
    assert state[:2].tolist() == [1, 2]
    assert handle.stats()["loaded_bytes"] > 0


@pytest.mark.gpu
@isolated
def test_a_block_is_not_reused_while_a_second_stream_reads_it():
    import emulated_gpu

    handle = offload(Net(depth=1))
    side, tensor = torch.cuda.Stream(), counting()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    # Enough that it is stored ahead, and too little that it leaves.
    others = []
    while handle.stats()["stored_bytes"] < 2 * MIB:
        others.append(torch.zeros(COUNT // 8, device=DEVICE))
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        result = tensor[:4].clone()
    crowd_out()
    torch.cuda.synchronize()
    assert result.tolist() == [0, 1, 2, 3]
    assert not emulated_gpu.take_races()


@pytest.mark.gpu
@isolated
def test_tied_weights_have_one_address_right_after_a_step():
    offload(model := Net())
    train(model, tidegate.torch.AdamW(model.parameters()), range(2))
    state = {"first": model.embedding.weight, "buffer": counting(), **model.state_dict()}
    addresses = {name: tensor.untyped_storage().data_ptr() for name, tensor in state.items()}
    assert addresses["first"] == addresses["head.weight"]
    assert len(set(addresses.values())) == len(state) - 2


@pytest.mark.parametrize("route", ["safetensors", "torch.save", "legacy", "pickle"])
@isolated
def test_saving_right_after_a_step(route, tmp_path):
    def use(model):
        train(model, tidegate.torch.AdamW(model.parameters()), range(2))
        state, file = model.blocks.state_dict(), io.BytesIO()
        if route == "safetensors":
            safetensors.torch.save_file(state, tmp_path / "saved")
            return bits(dict(sorted(safetensors.torch.load_file(tmp_path / "saved").items())))
        if route == "pickle":
            return bits(pickle.loads(pickle.dumps(state)))
        torch.save(state, file, _use_new_zipfile_serialization=route != "legacy")
        return bits(torch.load(io.BytesIO(file.getvalue())))

    expected = use(Net().to(DEVICE))
    offload(model := Net())
    assert_equal(use(model), expected)


@isolated
def test_another_thread_saves_a_copy_while_this_one_trains(tmp_path):
    offload(model := Net(), 24 * MIB)
    optimizer = torch.optim.AdamW(model.parameters())
    copy = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    expected = bits(copy)

    def save():
        for turn in range(4):
            safetensors.torch.save_file(copy, tmp_path / f"{turn}.safetensors")
            torch.save(copy, tmp_path / f"{turn}.pt")

    saver = threading.Thread(target=save)
    saver.start()
    while saver.is_alive():
        train(model, optimizer, range(1))
    for turn in range(4):
        assert_equal(bits(safetensors.torch.load_file(tmp_path / f"{turn}.safetensors")), expected)
        assert_equal(bits(torch.load(tmp_path / f"{turn}.pt")), expected)


@isolated
def test_threads_call_one_model():
    def use(model):
        results = {}

        def serve(thread):
            with torch.no_grad():
                results[thread] = [bits(model(tokens(thread + call))) for call in range(4)]

        threads = [threading.Thread(target=serve, args=(thread,)) for thread in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [results[thread] for thread in range(4)]

    expected = use(Net().eval().to(DEVICE))
    handle = offload(model := Net().eval())
    assert_equal(use(model), expected)
    assert handle.stats()["loaded_bytes"] > 0


@on_the_cpu
@isolated
def test_a_forked_child_has_the_values_at_the_fork_and_changes_nothing():
    def use(model):
        optimizer = tidegate.torch.AdamW(model.parameters())
        train(model, optimizer, range(2))
        (go_out, go_in), (result_out, result_in) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            os.read(go_out, 1)
            with os.fdopen(result_in, "wb") as file:
                pickle.dump(bits([model.state_dict(), model.eval()(tokens(0))]), file)
            for parameter in model.parameters():
                parameter.data.zero_()
            os._exit(0)
        os.close(result_in)
        train(model, optimizer, range(2, 4))
        os.write(go_in, b"x")
        with os.fdopen(result_out, "rb") as file:
            seen = pickle.load(file)
        assert os.waitpid(child, 0)[1] == 0
        return seen, train(model, optimizer, range(4, 6))

    expected = use(Net())
    offload(model := Net())
    assert_equal(use(model), expected)


@pytest.mark.gpu
@isolated
def test_a_cpp_kernel_on_a_gpu_finds_its_weights_and_its_saved_tensors():
    addresses = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            addresses.append(torch._C.TensorBase.data_ptr(weight))
            context.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            addresses.extend(map(torch._C.TensorBase.data_ptr, (x, weight)))
            return gradient * weight, gradient * x

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(COUNT))

        def forward(self, x):
            return Scale.apply(x, self.weight)

    offload(model := torch.nn.Sequential(*(Layer() for _ in range(24))))
    model(counting()).sum().backward()
    assert len(addresses) == 3 * 24
    assert torch.equal(model[0].weight.grad, counting())
