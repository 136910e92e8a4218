"""A step under a total that fails at any point loses nothing, and the next one works."""

import contextlib
import itertools
import resource
import signal

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from isolation import isolated
from torch.utils._python_dispatch import TorchDispatchMode
from totals import Net, assert_equal, bits, loss_of, offload, state_of, train

OPTIMIZERS = {"stock": torch.optim.AdamW, "ours": tidegate.torch.AdamW}


class Interrupt(TorchDispatchMode):
    """Stands for a Ctrl-C that arrives before the n-th operator."""

    def __init__(self, operators):
        super().__init__()
        self._left = itertools.count(operators, -1)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if next(self._left) == 0:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@isolated
def test_an_interrupt_at_any_operator_leaves_what_it_does_on_a_plain_model(kind):
    def use(model):
        optimizer = OPTIMIZERS[kind](model.parameters())
        train(model, optimizer, range(1))
        interrupted = 0
        for operators in range(20, 1500, 130):
            try:
                with Interrupt(operators):
                    loss_of(model, operators).backward()
                    # Ours is one call, which takes other operators on a plain model.
                    if kind == "stock":
                        optimizer.step()
            except KeyboardInterrupt:
                interrupted += 1
            optimizer.zero_grad()
            train(model, optimizer, range(1))
        assert interrupted >= 3
        return state_of(model, optimizer)

    expected = use(Net(depth=8).to(DEVICE))
    offload(model := Net(depth=8))
    assert_equal(use(model), expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@isolated
def test_real_interrupts_all_arrive_and_leave_the_state_whole(kind):
    offload(model := Net(depth=8))
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0)
    before = bits(model.state_dict())
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(5, 305, 25):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, delay / 1000)
            train(model, optimizer, range(200))
        # PyTorch's own step may be interrupted before it has restored this.
        torch.set_grad_enabled(True)
        optimizer.zero_grad()
    train(model, optimizer, range(1))
    assert_equal(bits(model.state_dict()), before)
    assert all(state["exp_avg_sq"].sum() > 0 for state in optimizer.state.values())


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("part", ["forward", "backward", "step"])
@isolated
def test_a_full_disk_is_an_error_that_loses_nothing(kind, part):
    def use(model, failing):
        optimizer = OPTIMIZERS[kind](model.parameters())
        if failing:
            loss = None if part == "forward" else loss_of(model, 0, 512)
            if part == "step":
                loss.backward()
            work = {
                "forward": lambda: loss_of(model, 0, 512),
                "backward": lambda: loss.backward(retain_graph=True),
                "step": optimizer.step,
            }[part]
            with full_disk(), pytest.raises(RuntimeError, match="spill file"):
                # These take the homes that were kept for reuse.
                held = []
                while True:
                    held.append(torch.ones(1 << 17, device=DEVICE))
            with full_disk(), pytest.raises(RuntimeError, match="spill file"):
                work()
            del held, loss
            optimizer.zero_grad()
        return train(model, optimizer, range(2)), state_of(model, optimizer)

    expected = use(Net().to(DEVICE), failing=False)
    offload(model := Net(), host_budget=0)
    assert_equal(use(model, failing=True), expected)


@isolated
def test_an_update_in_slices_goes_on_after_the_disk_has_failed():
    def use(model, failing):
        optimizer = tidegate.torch.AdamW(model.parameters())
        batch = torch.arange(7001, device=DEVICE)[::50]
        for _ in range(3):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if failing:
            # The weight is on the device, so its update begins before a store fails.
            with full_disk(), pytest.raises(RuntimeError, match="cannot write"):
                model(batch)
        return state_of(model, optimizer)

    def build():
        torch.manual_seed(0)
        return torch.nn.Embedding(7001, 257)

    expected = use(build().to(DEVICE), failing=False)
    offload(model := build(), 24 << 20, host_budget=0)
    assert_equal(use(model, failing=True), expected)
