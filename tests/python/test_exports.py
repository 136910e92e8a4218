"""Whatever bypasses the dispatcher gets the right bytes, or an error that says what to do."""

import ctypes
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import steps
import torch
import zoo
from devices import DEVICE
from tidegate.torch._pager import is_paged
from torch import nn

BUDGET = 3 * zoo.LAYER
on_the_cpu = pytest.mark.cpu("NumPy cannot point at a GPU")


def copy_memory(to, source, size):
    """As a kernel that takes raw pointers would, on the default stream."""
    if DEVICE.type == "cpu":
        ctypes.memmove(to, source, size)
    else:
        copy, infer_direction = ctypes.CDLL("libcudart.so.13").cudaMemcpy, 4
        pointers = ctypes.c_void_p(to), ctypes.c_void_p(source)
        assert copy(*pointers, ctypes.c_size_t(size), infer_direction) == 0


def read_raw(tensor):
    result = torch.empty(tensor.shape, device=DEVICE)
    copy_memory(result.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return result


def through_torch_save(tensors):
    file = io.BytesIO()
    torch.save(tensors, file)
    file.seek(0)
    return torch.load(file)


ROUTES = {
    "tolist": lambda tensors: {n: torch.tensor(t.tolist()) for n, t in tensors.items()},
    "numpy": lambda tensors: {n: torch.tensor(t.numpy(force=True)) for n, t in tensors.items()},
    "torch.save": through_torch_save,
    "safetensors": lambda tensors: safetensors.torch.load(safetensors.torch.save(tensors)),
    "ctypes": lambda tensors: {name: read_raw(tensor) for name, tensor in tensors.items()},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("from_file", [False, True])
def test_weights_and_gradients_are_current(offload, tmp_path, route, from_file):
    def use(model):
        record = []
        for _ in range(2):
            steps.train(model, steps=1)
            steps.backward(model)
            gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
            record.append(dict(sorted(ROUTES[route](model.state_dict() | gradients).items())))
        return record

    model, checkpoint = zoo.Stack(), None
    if from_file:
        checkpoint = tmp_path / "model.safetensors"
        safetensors.torch.save_file(model.state_dict(), checkpoint)
    offload(model, budget=6 * zoo.LAYER, checkpoint=checkpoint)
    steps.assert_same(use(model), use(zoo.Stack().to(DEVICE)))


def test_a_raw_write_outside_a_call_is_seen(offload):
    def use(model):
        before, ones = (
            [steps.evaluate(model) for _ in range(3)],
            torch.ones(zoo.WIDTH, device=DEVICE),
        )
        for layer in model.layers:
            copy_memory(layer.bias.data_ptr(), ones.data_ptr(), ones.nbytes)
        return before, model(**zoo.batch(model))["logits"]

    model = zoo.Stack()
    offload(model, budget=7 * zoo.LAYER)
    steps.assert_same(use(model), use(zoo.Stack().to(DEVICE)))


class RawProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, read):
        ctx.save_for_backward(weight)
        ctx.read = read
        return x @ read(weight).t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.read(*ctx.saved_tensors), None, None


def read_as_cxx_does(tensor):
    result = torch.empty(tensor.shape, device=DEVICE)
    copy_memory(result.data_ptr(), torch._C.TensorBase.data_ptr(tensor), tensor.nbytes)
    return result


@pytest.mark.parametrize("read", [read_raw, read_as_cxx_does])
def test_a_layers_own_kernel_reads_its_weight_in_forward_and_backward(offload, read):
    class Raw(nn.Linear):
        def forward(self, x):
            return RawProduct.apply(x, self.weight, read)

    def use(model):
        x = torch.ones(2, zoo.WIDTH, device=DEVICE, requires_grad=True)
        y = model(x)
        return y, torch.autograd.grad(y.sum(), x)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Raw(zoo.WIDTH, zoo.WIDTH) for _ in range(6))).requires_grad_(False)

    model = build()
    offload(model, budget=zoo.LAYER)
    steps.assert_same(use(model), use(build().to(DEVICE)))


def test_a_kernel_writes_a_weight_in_forward(offload):
    class Overwrites(nn.Linear):
        def forward(self, x):
            copy_memory(self.bias.data_ptr(), x.data_ptr(), self.bias.nbytes)
            return super().forward(x)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Overwrites(zoo.WIDTH, zoo.WIDTH) for _ in range(6)))

    x, model, plain = torch.rand(zoo.WIDTH, device=DEVICE), build(), build().to(DEVICE)
    offload(model, budget=BUDGET)
    steps.assert_same((model(x), steps.weights(model)), (plain(x), steps.weights(plain)))


@pytest.mark.gpu
def test_on_a_gpu_what_would_dangle_is_refused(offload):
    model = zoo.Stack().requires_grad_(False)
    offload(model, budget=BUDGET)
    weight = model.layers[0].weight
    for export in (torch.from_dlpack, torch.to_dlpack, lambda t: t.__cuda_array_interface__):
        with pytest.raises(BufferError, match="clone"):
            export(weight)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch._C.TensorBase.data_ptr(weight)
    steps.assert_same(torch.from_dlpack(weight.clone()), zoo.Stack().layers[0].weight.detach())


@on_the_cpu
@pytest.mark.parametrize("export", [torch.Tensor.numpy, torch.from_dlpack], ids=["numpy", "dlpack"])
@pytest.mark.parametrize("budget", [zoo.LAYER, "64MiB"])
@pytest.mark.parametrize("then", ["call", "park", "remove"])
def test_an_array_from_forward_stays_the_weight(offload, export, budget, then):
    class Returns(zoo.Stack):
        def forward(self, x=None):
            return export(self.layers[0].weight.detach()) if x is None else super().forward(x)

    model, expected = Returns(), zoo.Stack().layers[0].weight.detach()
    handle = offload(model, budget=budget)
    array = model()
    if then != "call":
        getattr(handle, then)()
    del handle
    gc.collect()
    steps.evaluate(model)
    model.layers[0].weight.detach().add_(1)
    steps.evaluate(model)
    assert torch.equal(torch.as_tensor(array), expected + 1)


@on_the_cpu
def test_an_array_from_before_the_call_stays_valid_and_is_then_freed(offload):
    model = zoo.Stack()
    array = model.layers[0].weight.detach().numpy()
    offload(model, budget=BUDGET)
    junk = [torch.zeros(zoo.WIDTH, zoo.WIDTH) for _ in range(100)]
    assert (array == zoo.Stack().layers[0].weight.detach().numpy()).all()
    assert vars(model.layers[0].weight.untyped_storage())
    del array, junk
    steps.evaluate(model)
    assert not vars(model.layers[0].weight.untyped_storage())


def test_a_state_dict_from_before_the_call_follows_the_weights(offload):
    model = zoo.Stack().to(DEVICE)
    state = model.state_dict()
    offload(model, budget=BUDGET)
    steps.train(model, steps=1)
    steps.assert_same(state, model.state_dict())


@pytest.mark.parametrize("export", [torch.from_dlpack, lambda tensor: tensor.data_ptr()])
def test_a_computed_weight_whose_address_was_taken_is_not_moved(offload, export):
    class Exports(zoo.Stack):
        def body(self, x):
            self.computed = self.layers[0].weight * 2
            self.exported = export(self.computed)
            self.other = self.layers[1].weight * 2
            return super().body(x @ self.computed @ self.other)

    model = Exports().requires_grad_(False)
    offload(model, budget=BUDGET)
    steps.evaluate(model)
    assert is_paged(model.other) and not is_paged(model.computed)


@on_the_cpu
@pytest.mark.parametrize("export", [torch.Tensor.numpy, torch.from_dlpack], ids=["numpy", "dlpack"])
def test_an_array_stays_the_weight_when_the_model_outgrows_its_budget(offload, export):
    model = zoo.Stack(depth=2)
    offload(model, budget=BUDGET)
    array = export(model.layers[0].weight.detach())
    model.layers.extend(zoo.Stack().layers)
    steps.evaluate(model)
    array[...] = 0
    assert is_paged(model.layers[1].weight) and not model.layers[0].weight.any()


@pytest.mark.gpu
def test_a_gradients_clone_can_be_exported(offload):
    model = zoo.Stack()
    offload(model, budget=BUDGET)
    steps.train(model, steps=1)
    steps.backward(model)
    gradient = model.layers[0].weight.grad
    steps.assert_same(torch.from_dlpack(gradient.clone()), gradient)


@pytest.mark.gpu
def test_threads_whose_kernels_hold_weights_take_turns(offload):
    class Holds(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(zoo.WIDTH, zoo.WIDTH))
            self.child = nn.Linear(zoo.WIDTH, zoo.WIDTH)

        def forward(self, x):
            return self.child(x @ read_raw(self.weight))

    model, x = nn.ModuleList(Holds() for _ in range(4)), torch.ones(zoo.WIDTH, device=DEVICE)
    expected = [layer.to(DEVICE)(x).detach() for layer in model] * 10
    offload(model.requires_grad_(False), budget=2 * zoo.LAYER)

    def call_and_save(layer):
        # This keeps the GIL while it copies.
        model[0].child.weight.untyped_storage().cpu()
        return layer(x)

    with ThreadPoolExecutor(4) as pool:
        steps.assert_same(list(pool.map(call_and_save, [*model] * 10)), expected)


def test_a_hook_saves_the_whole_model(offload):
    model, saved = zoo.Stack(), []
    offload(model, budget=BUDGET)
    model.layers[3].register_forward_hook(
        lambda *_: saved.append(through_torch_save(model.state_dict()))
    )
    model(**zoo.batch(model))
    steps.assert_same(saved, [zoo.Stack().state_dict()])


@on_the_cpu
def test_an_array_of_a_weight_that_was_replaced_while_parked_stays_valid(offload):
    model = zoo.Stack()
    handle = offload(model, budget="64MiB")
    array = model.layers[0].weight.detach().numpy()
    handle.park()
    model.layers[0].weight.data = torch.zeros(zoo.WIDTH, zoo.WIDTH)
    handle.park()
    assert not is_paged(array.base) and is_paged(model.layers[0].weight)
