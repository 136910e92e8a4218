"""The optimizer, against PyTorch's."""

import copy
import ctypes
import io
import math
import mmap
from pathlib import Path

import pytest
import steps
import tidegate.torch
import torch
import transformers
import zoo
from devices import DEVICE
from tidegate.torch import AdamW, WarmupCosine, parameter_groups
from torch import nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 5)).to(DEVICE)


def train(model, optimizer, numbers=range(4), before_step=lambda: None):
    for step in numbers:
        inputs = torch.randn(6, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(inputs.to(model[0].weight)).square().sum().backward()
        before_step()
        optimizer.step()


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False)


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def with_gradient(values, gradient=None):
    parameter = nn.Parameter(values if values.is_meta else values.to(DEVICE))
    parameter.grad = torch.ones_like(parameter) if gradient is None else gradient.to(DEVICE)
    return parameter


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_groups_and_clipping_match_pytorch(layout, clip):
    def groups(model):
        return [
            {"params": model[0].parameters(), "betas": (0.3, 0.9), "weight_decay": 0.5},
            {"params": model[3].parameters(), "lr": 0.03, "eps": 0.1},
        ]

    ours, theirs = (network().to(memory_format=layout) for _ in range(2))
    optimizer = AdamW(groups(ours), 0.01, max_grad_norm=clip)
    train(ours, optimizer)
    norms = []
    train(
        theirs,
        torch.optim.AdamW(groups(theirs), 0.01),
        before_step=lambda: norms.append(
            nn.utils.clip_grad_norm_(theirs.parameters(), clip or math.inf)
        ),
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert optimizer.grad_norm == pytest.approx(norms[-1].item(), rel=1e-5)


@pytest.mark.parametrize(
    "view", [lambda t: t.T, lambda t: t[::2, 1:], lambda t: t[0, 0], lambda t: t[:0]]
)
def test_any_layout_of_parameter_and_gradient(view):
    whole = torch.randn(6, 5, device=DEVICE)
    expected = whole.clone()
    gradient = torch.randn(view(whole).shape)
    AdamW([with_gradient(view(whole), gradient)], 0.1).step()
    torch.optim.AdamW([with_gradient(view(expected), gradient)], 0.1).step()
    torch.testing.assert_close(whole, expected)


def test_layout_may_change_between_steps():
    changed, plain = network(), network()
    optimizer = AdamW(changed.parameters(), 0.01)
    train(changed, optimizer, range(2))
    train(changed.to(memory_format=torch.channels_last), optimizer, range(2, 4))
    train(plain, AdamW(plain.parameters(), 0.01))
    torch.testing.assert_close(changed.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_add_up_in_16_bits_and_a_write_wins(dtype):
    narrow, wide = with_gradient(torch.ones(4, dtype=dtype)), with_gradient(torch.ones(4))
    optimizer = AdamW([narrow, wide], 1e-4)
    for _ in range(50):
        optimizer.step()
        optimizer.load_state_dict(saved(optimizer.state_dict()))
    assert narrow[0] < 1
    same(narrow, wide.to(dtype))
    narrow.data[0] = 8
    optimizer.step()
    assert narrow[0] == 8
    same(optimizer.state[narrow]["master"][1:], wide.data[1:])


def test_closure_missing_gradient_and_version():
    used, unused = (nn.Parameter(torch.ones(3, device=DEVICE)) for _ in range(2))
    optimizer = AdamW([used, unused])
    stale = used.square().sum()

    def closure():
        loss = used.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 3
    assert used[0] < 1 and unused[0] == 1 and unused not in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad):
    model = network()
    optimizer = AdamW(model.named_parameters())
    train(model, optimizer)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    model[3].bias.grad[2] = bad
    with pytest.raises(FloatingPointError, match="'3.bias' is not finite"):
        optimizer.step()
    same([model.state_dict(), optimizer.state_dict()["state"]], before)
    assert not math.isfinite(optimizer.grad_norm)


@pytest.mark.parametrize(
    ("values", "gradient", "words"),
    [
        (torch.ones(2, dtype=torch.float64), None, "is torch.float64"),
        (torch.ones(2, device="meta"), None, "is on meta"),
        (torch.ones(2), torch.ones(2).to_sparse(), "or its gradient is sparse"),
    ],
)
def test_an_unsupported_parameter_is_named_before_any_update(values, gradient, words):
    good = with_gradient(torch.ones(2))
    with pytest.raises(TypeError, match=f"parameter 1 of group 0 {words}"):
        AdamW([good, with_gradient(values, gradient)]).step()
    assert good[0] == 1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"lr": -1}, "learning rate"),
        ({"betas": (1, 0.9)}, "beta1"),
        ({"eps": 0}, "epsilon"),
        ({"amsgrad": True}, "amsgrad"),
    ],
)
def test_bad_settings_are_refused_at_once_and_later(setting, words):
    first, second = with_gradient(torch.ones(2)), with_gradient(torch.ones(2))
    with pytest.raises(ValueError, match=words):
        AdamW([{"params": [first], **setting}])
    optimizer = AdamW([{"params": [first]}, {"params": [second]}])
    optimizer.param_groups[1].update(setting)
    with pytest.raises(ValueError, match=words):
        optimizer.step()
    assert first[0] == 1


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_is_interchangeable_with_pytorch(kinds):
    model, expected = network(), network()
    first = kinds[0](model.parameters(), 0.01, weight_decay=0.3)
    train(model, first, range(2))
    second = kinds[1](model.parameters())
    second.load_state_dict(saved(first.state_dict()))
    train(model, second, range(2, 4))
    train(expected, torch.optim.AdamW(expected.parameters(), 0.01, weight_decay=0.3))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_state_that_does_not_fit_is_refused_and_loses_nothing():
    small, large = (AdamW([with_gradient(torch.ones(n))], lr=1 / n) for n in (2, 4))
    small.step()
    large.step()
    with pytest.raises(ValueError, match=r"shape \(4,\), but its exp_avg has \(2,\)"):
        large.load_state_dict(small.state_dict())
    with pytest.raises(ValueError, match="not AdamW's"):
        large.load_state_dict(torch.optim.SGD([torch.ones(4)]).state_dict())
    assert large.param_groups[0]["lr"] == 1 / 4 and large.state_dict()["state"][0]["step"] == 1
    # The library would otherwise write beyond the moments.
    (parameter,) = small.state
    parameter.data = torch.ones(9, device=DEVICE)
    parameter.grad = torch.ones(9, device=DEVICE)
    with pytest.raises(ValueError, match="shape"):
        small.step()


def test_a_copy_keeps_its_clipping():
    assert copy.deepcopy(AdamW([torch.ones(1)], max_grad_norm=2)).max_grad_norm == 2


@pytest.mark.gpu
def test_a_gpu_gives_the_bits_of_the_host():
    results = []
    for device in "cpu", "cuda":
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(size).to(device)) for size in (1, 0, 70_001, 33)]
        optimizer = AdamW(parameters, max_grad_norm=1)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape).to(device)
            optimizer.step()
        results.append((optimizer.grad_norm, torch.cat(parameters).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("offload_at", [0, 1])
@pytest.mark.parametrize("reload", [False, True])
def test_an_offloaded_model_gets_the_same_bits_with_its_state_at_home(tmp_path, offload_at, reload):
    def run(offloaded):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12))).to(DEVICE)
        optimizer = AdamW(model.parameters(), max_grad_norm=0.1)
        for step in range(3):
            optimizer.zero_grad()
            if offloaded and step == offload_at:
                tidegate.torch.offload(
                    model, budget="8MiB", device=DEVICE, host_budget=0, spill_dir=tmp_path
                )
            if reload:
                optimizer.load_state_dict(saved(optimizer.state_dict()))
            model(torch.randn(4, 512).to(DEVICE)).square().sum().backward()
            optimizer.step()
        address = optimizer.state[model[5].weight]["exp_avg"].data_ptr()
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
        assert any(int(a, 16) <= address < int(b, 16) for a, b in ranges) == offloaded
        return copy.deepcopy(model.state_dict())

    same(run(True), run(False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_at_home_holds_little_memory(offload, dtype):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model = nn.Sequential(*(nn.Linear(1024, 1024, dtype=dtype) for _ in range(24)))
    offload(model, budget="24MiB", host_budget=0)
    optimizer = AdamW(model.parameters())
    model(torch.ones(1, 1024, dtype=dtype)).sum().backward()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident()
    optimizer.step()
    # The moments alone have 192 MiB. On the emulated GPU, its memory and staging count too.
    assert resident() - before < (24 if DEVICE.type == "cpu" else 80) << 20


def test_a_step_at_home_under_a_default_device(offload):
    def run(model):
        optimizer = AdamW(model.parameters())
        steps.backward(model)
        with DEVICE:
            optimizer.step()
        return steps.weights(model)

    model = zoo.Stack()
    offload(model, budget=3 * zoo.LAYER)
    steps.assert_same(run(model), run(zoo.Stack().to(DEVICE)))


def test_trainer_resumes_to_the_same_bits(tmp_path):
    def run(resume):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32)
        model = transformers.GPT2LMHeadModel(config)
        start = model.transformer.h[0].mlp.c_fc.weight.clone()
        optimizer = AdamW(parameter_groups(model, 0.1), 0.01, max_grad_norm=1)
        transformers.Trainer(
            model,
            steps.trainer_arguments(tmp_path, max_steps=4, save_steps=2, max_grad_norm=0),
            train_dataset=[{"input_ids": x, "labels": x} for x in torch.randint(32, (32, 8))],
            optimizers=(optimizer, WarmupCosine(optimizer, 4, 1)),
        ).train(resume)
        assert not torch.equal(model.transformer.h[0].mlp.c_fc.weight.cpu(), start)
        return model.state_dict()

    same(run(None), run(str(tmp_path / "checkpoint-2")))


@pytest.mark.gpu
def test_many_small_tensors_share_their_launches(gpu):
    parameters = [torch.nn.Parameter(torch.ones(100, device="cuda")) for _ in range(80)]
    optimizer = tidegate.torch.AdamW(parameters, lr=0.5, weight_decay=0)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    before = gpu.calls()
    optimizer.step()
    # One for the norm, and two for the updates.
    assert (gpu.calls() - before)["cuLaunchKernel"] == 3
    torch.testing.assert_close(torch.stack(parameters).cpu(), torch.full((80, 100), 0.5))
