"""Training under a total has the plain run's bits, and stays within the total."""

import copy
import ctypes
import functools
import io

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from isolation import isolated
from torch import nn
from totals import (
    MIB,
    TOTAL,
    Net,
    assert_equal,
    assert_unchanged,
    bits,
    loss_of,
    offload,
    state_of,
    tokens,
    train,
)

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "ours": functools.partial(tidegate.torch.AdamW, max_grad_norm=1.0),
}


def trained(kind, model, steps=3, **options):
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=1e-3)
    return train(model, optimizer, range(steps), **options), state_of(model, optimizer)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@isolated
def test_any_optimizer_is_paged(kind):
    kinds = assert_unchanged(functools.partial(trained, kind)).stats()["kinds"]
    for name in "weights", "activations", "gradients", "optimizer":
        assert min(kinds[name]["stored_bytes"], kinds[name]["loaded_bytes"]) > 2 * MIB, name


@pytest.mark.parametrize("kind", ["adamw", "fused", "ours"])
@pytest.mark.parametrize("set_to_none", [True, False])
@isolated
def test_accumulation_with_a_scaler_and_clipping(kind, set_to_none):
    def use(model):
        optimizer = OPTIMIZERS[kind](model.parameters(), lr=1e-3)
        # The first step overflows, and is skipped.
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**127, backoff_factor=2.0**-120)
        norms = []
        for step in range(3):
            for micro_batch in range(2):
                with torch.autocast(DEVICE.type, torch.bfloat16):
                    loss = loss_of(model, 2 * step + micro_batch, length=32)
                scaler.scale(loss * 1e3).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite().item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none)
        assert norms == [False, True, True]
        return state_of(model, optimizer)

    assert_unchanged(use)


@pytest.mark.parametrize("kind", ["adamw", "ours"])
@isolated
def test_sixteen_bit_weights(kind):
    assert_unchanged(functools.partial(trained, kind), lambda: Net().bfloat16())


@pytest.mark.parametrize("host_budget", [0, "6MiB", "1GiB"])
@isolated
def test_homes_are_in_memory_up_to_the_host_budget(host_budget):
    def use(model):
        optimizers.append(tidegate.torch.AdamW(model.parameters()))
        results = train(model, optimizers[-1], range(3))
        if len(optimizers) == 1:
            optimizers[0] = None
        return results

    optimizers = []
    stats = assert_unchanged(use, host_budget=host_budget).stats()
    assert (stats["spilled_bytes"] > 0) == (host_budget != "1GiB")
    assert (stats["spilled_bytes"] < 6 * MIB < stats["host_bytes"]) == (host_budget == "1GiB")


@isolated
def test_it_composes_with_checkpointing():
    build = functools.partial(Net, checkpointing=True)
    kinds = assert_unchanged(functools.partial(trained, "adamw"), build).stats()["kinds"]
    # Without it, a step stores about 10 MiB.
    assert kinds["activations"]["stored_bytes"] < 3 * 4 * MIB


@pytest.mark.parametrize("kind", ["sgd", "adamw", "foreach", "ours"])
@pytest.mark.parametrize("micro_batches", [1, 3])
@isolated
def test_loads_run_ahead_once_a_step_is_known_though_lengths_change(kind, micro_batches):
    model = Net()
    # In memory a copy is over at once, so the count does not depend on a disk's speed.
    handle = offload(model, 24 * MIB, host_budget="1GiB")
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=1e-3)
    misses = [0]
    for step, length in enumerate([128, 96, 160, 112, 144]):
        for micro_batch in range(micro_batches):
            loss_of(model, step, length + micro_batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        misses.append(handle.stats()["misses"])
    assert (misses[5] - misses[3]) / 2 < misses[1] / 3, misses


@isolated
def test_what_is_overwritten_whole_is_not_loaded_and_what_is_dead_is_not_stored():
    model = Net(depth=1)
    handle = offload(model)
    tensors = [torch.full((MIB // 4,), 1.0, device=DEVICE) for _ in range(32)]
    loaded = handle.stats()["loaded_bytes"]
    for place, tensor in enumerate(tensors):
        tensor.fill_(place)
    assert handle.stats()["loaded_bytes"] == loaded
    assert [tensor.mean().item() for tensor in tensors] == list(range(32))

    del tensors, tensor
    stored = handle.stats()["stored_bytes"]
    for _ in range(64):
        torch.ones(MIB // 4, device=DEVICE).exp()
    assert handle.stats()["stored_bytes"] == stored


@isolated
def test_a_failed_overwrite_keeps_the_old_contents():
    offload(model := Net())
    tensors = [torch.full((MIB // 4,), float(place), device=DEVICE) for place in range(32)]
    with pytest.raises(RuntimeError, match="size"):
        tensors[0].copy_(torch.ones(3, device=DEVICE))
    assert tensors[0].sum() == 0 < model(tokens(0)).abs().sum()


@isolated
def test_our_update_waits_for_the_next_forward_pass_and_nobody_can_tell():
    def use(model):
        optimizer = tidegate.torch.AdamW(model.parameters())
        seen = []
        for step, look in enumerate(
            (
                lambda: model.blocks[5][1].weight.tolist(),
                lambda: optimizer.state[model.blocks[3][4].weight]["exp_avg"].clone(),
                lambda: copy.deepcopy(model.blocks[7]).state_dict(),
                lambda: torch.load(saved(model.blocks[9].state_dict())),
            )
        ):
            train(model, optimizer, [step])
            seen.append(bits(look()))
        return seen, state_of(model, optimizer)

    def saved(value):
        torch.save(value, file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    assert_unchanged(use).remove()
    # Here each bias is large enough to move too.
    handle = offload(model := Net(depth=3, width=1024), 64 * MIB)
    optimizer = tidegate.torch.AdamW(model.parameters())
    train(model, optimizer, range(2))
    loss_of(model, 2).backward()
    loaded = [handle.stats()["kinds"]["optimizer"]["loaded_bytes"]]
    for work in optimizer.step, lambda: loss_of(model, 3):
        work()
        loaded.append(handle.stats()["kinds"]["optimizer"]["loaded_bytes"])
    # Of 100 MiB, the step loads only what runs ahead of the first layer.
    assert loaded[1] - loaded[0] < 16 * MIB < 64 * MIB < loaded[2] - loaded[1]


@pytest.mark.cpu("a GPU takes the norm in the step")
@isolated
def test_our_norm_reads_no_gradient_again_unless_it_has_been_written():
    def write_through_the_address(gradient):
        ctypes.c_float.from_address(torch._C.TensorBase.data_ptr(gradient)).value = 50

    def use(model, loaded=lambda: 0):
        optimizer = tidegate.torch.AdamW(model.parameters(), max_grad_norm=1.0)
        train(model, optimizer, range(2))
        norms = []
        for write in (
            lambda gradient: None,
            lambda gradient: gradient.data.mul_(9),
            lambda gradient: gradient.numpy().fill(0.5),
            write_through_the_address,
        ):
            loss_of(model, 0).backward()
            for block in model.blocks[0], model.blocks[11]:
                write(block[1].weight.grad)
            before = loaded()
            optimizer.step()
            assert loaded() - before < 3 * MIB
            optimizer.zero_grad()
            norms.append(optimizer.grad_norm)
        return norms

    expected = use(Net())
    handle = offload(model := Net())
    assert use(model, lambda: handle.stats()["kinds"]["gradients"]["loaded_bytes"]) == expected


@pytest.mark.parametrize("host_budget", [0, "1GiB"])
@isolated
def test_our_adamw_passes_large_state_through_in_slices(host_budget):
    def use(model):
        optimizer = tidegate.torch.AdamW(model.parameters())
        for step in range(3):
            model(tokens(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model, optimizer)

    def build():
        torch.manual_seed(0)
        # With its gradient and its moments, this takes 28 MiB.
        return nn.Sequential(nn.Embedding(7001, 257), nn.Linear(257, 64))

    assert_unchanged(use, build, 24 * MIB, host_budget=host_budget)


@isolated
def test_a_teacher_a_student_and_an_average_share_the_total():
    def use(place):
        teacher, student, average = Net(seed=1).eval(), Net(), Net()
        handles = [place(model) for model in (teacher, student, average)]
        optimizer = torch.optim.AdamW(student.parameters())
        for step in range(3):
            torch.manual_seed(step)
            with torch.no_grad():
                target = teacher(tokens(step))
            nn.functional.mse_loss(student(tokens(step)), target).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(student.parameters()), 0.1)
        return bits(average.state_dict()), handles

    expected = use(lambda model: model.to(DEVICE))[0]
    # The models are built before the total, and only the first call names it.
    numbers = iter([TOTAL, None, None])
    actual, handles = use(lambda model: offload(model, next(numbers)))
    assert_equal(actual, expected)
    for handle in handles:
        assert handle.stats()["peak_total_bytes"] <= handle.stats()["total_budget_bytes"] == TOTAL
    assert handles[0].stats()["kinds"]["weights"]["bytes"] > 3 * 12 * MIB


@isolated
def test_two_optimizers_take_turns():
    def use(model):
        halves = [
            torch.optim.Adam(model.blocks[:6].parameters()),
            tidegate.torch.AdamW(model.blocks[6:].parameters()),
        ]
        losses = [train(model, halves[step % 2], [step]) for step in range(6)]
        return losses, model.state_dict()

    assert_unchanged(use)


@pytest.mark.cpu("the emulated GPU has no sparse tensors")
@isolated
def test_sparse_gradients():
    def build():
        model = Net()
        model.embedding = nn.Embedding(512, 256, sparse=True)
        return model

    def use(model):
        return train(model, torch.optim.SGD(model.parameters(), 0.1), range(3)), model.state_dict()

    assert_unchanged(use, build)


@isolated
def test_an_optimizer_that_stepped_before_the_total_joins_it():
    def use(place):
        model = Net().to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, range(1))
        handle = place(model)
        train(model, optimizer, range(1, 3))
        return state_of(model, optimizer), handle and handle.stats()

    expected, _ = use(lambda model: None)
    actual, stats = use(offload)
    assert_equal(actual, expected)
    assert stats["kinds"]["optimizer"]["bytes"] > 24 * MIB
    assert stats["peak_total_bytes"] <= TOTAL


@pytest.mark.gpu
@isolated
def test_training_on_a_stream_of_its_own():
    def use(model):
        side = torch.cuda.Stream()
        optimizer = tidegate.torch.AdamW(model.parameters())
        for step in range(4):
            stream = side if step % 2 else torch.cuda.default_stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                train(model, optimizer, [step])
            torch.cuda.current_stream().wait_stream(stream)
        return state_of(model, optimizer)

    assert_unchanged(use)


@pytest.mark.gpu
@isolated
def test_with_pinned_homes_the_host_never_waits():
    import emulated_gpu

    handle = offload(model := Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    train(model, optimizer, range(3))
    batch, loaded = tokens(0), handle.stats()["loaded_bytes"]
    torch.cuda.synchronize()
    with emulated_gpu.Gate():
        model(batch).mean().backward()
        optimizer.step()
    assert handle.stats()["loaded_bytes"] > loaded + 12 * MIB
