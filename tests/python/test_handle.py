"""The handle, and models that treat their weights in unusual ways."""

import copy
import gc
import io
import os
import threading

import pytest
import tidegate
import tidegate.torch
import torch
from devices import DEVICE
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 64
LAYER = 20 << 10
X = torch.linspace(-1, 1, 4 * WIDTH).view(4, WIDTH).to(DEVICE)


def stack(make=lambda: nn.Linear(WIDTH, WIDTH), count=8):
    return nn.Sequential(*(make() for _ in range(count))).to(DEVICE)


def assert_trains_alike(plain, budget, run=lambda model: model(X), **options):
    model = copy.deepcopy(plain)
    handle = tidegate.torch.offload(model, budget, **options)
    results = []
    for m in (plain, model):
        optimizer = torch.optim.SGD(m.parameters(), lr=0.1)
        losses = []
        for _ in range(3):
            losses.append(run(m).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((losses, m.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)
    assert handle.stats()["loaded_bytes"] > 0
    assert handle.stats()["peak_device_bytes"] <= budget
    return handle


@pytest.mark.parametrize("budget", [3 * LAYER, 100 * LAYER])
def test_parking_empties_the_device_until_the_next_call(budget):
    model = stack().requires_grad_(False)
    model[3].bias.requires_grad_(True)
    expected = model(X).detach()
    handle = tidegate.torch.offload(model, budget)
    for _ in range(2):
        assert torch.equal(model(X), expected)
        assert 0 < handle.stats()["device_bytes"] <= budget
        handle.park()
        handle.park()
        assert handle.stats()["device_bytes"] == 0


@pytest.mark.parametrize("budget", [3 * LAYER, 100 * LAYER])
def test_remove_leaves_no_trace(budget):
    def files():
        return len(os.listdir("/proc/self/fd"))

    model = stack()
    gc.collect()
    before = [(dict(vars(m)), dict(m._parameters)) for m in model.modules()], files()
    handle = tidegate.torch.offload(model, budget)
    model(X).sum().backward()
    model.zero_grad()
    handle.park()
    handle.remove()
    handle.remove()
    assert handle.stats()["device_bytes"] == 0
    with pytest.raises(RuntimeError, match="no longer offloaded"):
        handle.plan()
    del handle
    gc.collect()
    for module, (attributes, parameters) in zip(model.modules(), before[0], strict=True):
        assert vars(module).keys() == attributes.keys()
        assert module._parameters is attributes["_parameters"]
        assert all(module._parameters[name] is p for name, p in parameters.items())
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert files() <= before[1]


@pytest.mark.parametrize("park", [False, True])
def test_backward_works_after_remove_and_a_view_outlives_it(park):
    class Leaky(nn.Linear):
        def forward(self, x):
            self.row = self.weight[1]
            return super().forward(x)

    plain = nn.Sequential(stack(), Leaky(WIDTH, WIDTH)).to(DEVICE)
    model = copy.deepcopy(plain)
    handle = tidegate.torch.offload(model, 4 * LAYER)
    loss = model(X).sum()
    if park:
        handle.park()
        assert handle.stats()["device_bytes"] == 0
    handle.remove()
    loss.backward()
    plain(X).sum().backward()
    assert torch.equal(model[0][0].weight.grad, plain[0][0].weight.grad)
    assert torch.equal(model[1].row, plain[1].row)


def test_the_plan_names_what_stays():
    model = stack()
    handle = tidegate.torch.offload(model, 5 * LAYER)
    for _ in range(2):
        model(X)
    plan = handle.plan()
    assert [unit["name"] for unit in plan["units"]] == list("01234567")
    assert sum(unit["resident"] for unit in plan["units"]) == 3
    assert plan["smallest_budget_bytes"] == LAYER
    assert plan["moved_bytes_per_pass"] == 5 * LAYER


def test_split_above_joins_subtrees():
    plain = stack(lambda: stack(count=2), 4)
    handle = assert_trains_alike(plain, 4 * LAYER, split_above=2 * LAYER)
    assert [unit["name"] for unit in handle.plan()["units"]] == list("0123")


def test_a_copy_or_a_pickle_is_a_plain_model():
    model = stack()
    expected = model(X)
    handle = tidegate.torch.offload(model, 3 * LAYER)
    model(X).sum().backward()
    file = io.BytesIO()
    torch.save(model, file)
    assert b"tidegate" not in file.getvalue()
    file.seek(0)
    others = copy.deepcopy(model), torch.load(file, weights_only=False)
    loaded = handle.stats()["loaded_bytes"]
    for other in others:
        assert torch.equal(other(X), expected)
        assert other.double()(X.double()).dtype == torch.float64
    assert handle.stats()["loaded_bytes"] == loaded


class Changing(nn.Linear):
    def __init__(self, change):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("large", torch.zeros(70_000))
        self.register_buffer("count", torch.zeros(()))
        self.change = change

    def forward(self, x):
        with torch.no_grad():
            self.change(self)
        return super().forward(x) + self.large[-1] + self.count


def add_in_place(module):
    module.count += 1
    module.weight *= 0.5


@pytest.mark.parametrize(
    "change",
    [
        add_in_place,
        lambda m: m.weight.data.clamp_(-0.1, 0.05),
        lambda m: setattr(m.weight, "data", m.weight.data.renorm(2, 0, 0.3)),
        lambda m: m.large.data[-2:].add_(1),
        lambda m: setattr(m, "count", m.count + 1),
    ],
)
def test_what_forward_changes_goes_home(change):
    assert_trains_alike(stack(lambda: Changing(change), 4), 35 * LAYER, trainable="home")


def test_overlapping_weights_stay_shared():
    model = stack()
    model[1].weight = nn.Parameter(model[0].weight.data.t())
    flat = torch.randn(8 * WIDTH, device=DEVICE)
    for layer, bias in zip(model, flat.split(WIDTH), strict=True):
        layer.bias.data = bias
    expected = model(X)
    with tidegate.torch.offload(model, 2 * LAYER):
        assert torch.equal(model(X), expected)
    assert model[1].weight.data_ptr() == model[0].weight.data_ptr()
    assert torch.equal(model(X), expected)


def test_a_weight_that_is_pointed_elsewhere_and_back_keeps_both_values():
    model = stack()
    expected = model(X)
    tidegate.torch.offload(model, 3 * LAYER)
    backup = model[7].weight.data
    model[7].weight.data = torch.zeros_like(backup)
    assert torch.equal(model(X)[0], model[7].bias)
    model[7].weight.data = backup
    assert torch.equal(model(X), expected)


@pytest.mark.cpu("NumPy cannot point at a GPU")
def test_a_write_through_an_old_numpy_alias_is_seen():
    model = stack()
    tidegate.torch.offload(model, 6 * LAYER)
    arrays = [p.detach().numpy() for p in model.parameters()]
    with torch.inference_mode():
        for _ in range(3):
            model(X)
        for array in arrays:
            array[...] = 0
        assert not model(X).any()


def test_changing_what_backward_needs_is_still_an_error():
    model = stack()
    tidegate.torch.offload(model, 3 * LAYER)
    for spoil in (lambda x: x.add_(1), lambda _: model[4].weight.detach().add_(1)):
        x = X.clone()
        loss = model(x).sum()
        spoil(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class ReadsItsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return checkpoint(
            lambda x: functional.linear(x, self.child.weight).tanh(), x, use_reentrant=False
        )


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: Recurrent(WIDTH, WIDTH), 16),
        (lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0), 8),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), 3),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), 3),
        (ReadsItsChild, 3),
    ],
)
def test_layers_with_their_own_ways(make, layers):
    assert_trains_alike(stack(make, 6), layers * LAYER)


class Averaging(nn.Module):
    """Writes to homes in the middle of a call, as BYOL does."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = stack(count=3), stack(count=3).requires_grad_(False)

    def forward(self, x):
        before = self.teacher[0](x)
        for a, b in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            b.data.lerp_(a.data, 0.5)
        return self.teacher(x) * self.student(x) + before


def test_a_write_to_a_home_during_a_call_is_seen():
    assert_trains_alike(Averaging(), 5 * LAYER, trainable="home")


def test_forward_may_unfreeze_a_weight():
    plain = stack(lambda: Changing(lambda m: m.weight.requires_grad_()), 4).requires_grad_(False)
    assert_trains_alike(plain, 35 * LAYER, trainable="home")


def test_changing_a_saved_buffer_in_forward_is_still_an_error():
    class Spoiling(nn.BatchNorm1d):
        def forward(self, x):
            y = x * self.running_var
            self.running_var.add_(1)
            return y

    model = stack().append(Spoiling(WIDTH)).to(DEVICE)
    tidegate.torch.offload(model, 3 * LAYER)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(X).sum().backward()


@pytest.mark.cpu("shared memory is the CPU's")
def test_weights_that_move_to_shared_memory_stay_current():
    model = stack()
    tidegate.torch.offload(model, 3 * LAYER)
    model(X)
    for parameter in model[7].parameters():
        parameter.share_memory_().detach().zero_()
    assert not model(X).any()


def test_a_module_that_is_added_later_can_be_converted():
    model = stack()
    tidegate.torch.offload(model, 3 * LAYER)
    address = model[0].weight.data_ptr()
    model.append(nn.Linear(WIDTH, 1).bfloat16()).float().to(DEVICE)
    assert model(X).dtype == torch.float32
    assert model[0].weight.data_ptr() == address


def test_second_derivatives():
    def penalty(model):
        x = X.clone().requires_grad_()
        return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]

    assert_trains_alike(stack(), 3 * LAYER, penalty)


def test_children_that_are_called_one_by_one_make_one_pass():
    model = nn.ModuleList(stack()).requires_grad_(False)
    handle = tidegate.torch.offload(model, 5 * LAYER)
    for _ in range(4):
        misses = handle.stats()["misses"]
        for layer in model:
            layer(X)
    assert handle.stats()["misses"] == misses


def test_threads_may_call_the_model_at_once():
    model = stack()
    expected = model(X)
    tidegate.torch.offload(model, 6 * LAYER)
    results = []

    def run():
        results.extend(torch.equal(model(X), expected) for _ in range(20))

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 40


def test_a_gradient_that_is_kept_is_not_overwritten():
    model = stack()
    handle = tidegate.torch.offload(model, 3 * LAYER)
    kept, spilled = [], []
    for scale in (1, 2, 4):
        (model(X).sum() * scale).backward()
        kept = [*kept[:1], model[0].weight.grad]
        model.zero_grad()
        spilled.append(handle.stats()["spilled_bytes"])
    assert torch.equal(kept[0] * 4, kept[1])
    assert spilled[1] == spilled[2]


def test_the_verdict_needs_passes_and_outlives_the_handle():
    model = stack()
    with tidegate.torch.offload(model, LAYER) as handle, torch.no_grad():
        model(X)
        assert "too little to go on" in handle.verdict()
        assert handle.stats()["wait_share"] is None
        for _ in range(3):
            model(X)
    assert "after the first pass" in handle.verdict()
    # With room for one layer, no load can run beside compute.
    assert handle.stats()["wait_share"] > 0
    assert "never waits" in tidegate.torch.offload(stack(), 100 * LAYER).verdict()


def test_the_verdict_names_the_budget_that_brings_trained_weights_from_home():
    model = stack()
    with tidegate.torch.offload(model, 3 * LAYER) as handle:
        model(X).sum().backward()
    assert "leaves out gradients and the optimizer" in handle.verdict()
    budget = handle.stats()["suggested_budget_bytes"]
    assert not tidegate.torch.offload(model, budget).plan()["units"]
