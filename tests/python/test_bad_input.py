"""Bad input gets an error that names the cause, and the model carries on."""

import signal
import sys

import pytest
import steps
import tidegate
import torch
import zoo
from devices import DEVICE
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

BUDGET = 3 * zoo.LAYER


def fingerprint(model):
    """Changes if anything is installed on a module, or a tensor is replaced or moved."""
    modules = [
        {k: (type(v), len(v) if isinstance(v, dict) else None) for k, v in vars(module).items()}
        for module in model.modules()
    ]
    return modules, [(id(p), p.data_ptr()) for p in model.layers.parameters()]


def test_too_small_for_a_unit_names_the_smallest_budget_that_works(offload):
    model = zoo.Stack()
    before = fingerprint(model)
    with pytest.raises(tidegate.BudgetError, match=r"layers\.\d") as raised:
        offload(model, budget=zoo.PAGE)
    assert fingerprint(model) == before

    smallest = raised.value.smallest_budget
    with pytest.raises(tidegate.BudgetError):
        offload(model, budget=smallest - 1)
    steps.assert_unchanged_by(offload, zoo.Stack, steps.evaluate_and_train, smallest)


def test_too_small_on_the_first_pass_raises_then(offload):
    class NeedsTwo(zoo.Stack):
        def body(self, x):
            return super().body(x) @ (self.layers[0].weight + self.layers[1].weight)

    model = NeedsTwo()
    handle = offload(model, budget=zoo.LAYER)
    with pytest.raises(tidegate.BudgetError, match="at once") as raised:
        model(**zoo.batch(model))
    assert raised.value.smallest_budget > zoo.LAYER
    assert handle.stats()["peak_device_bytes"] <= zoo.LAYER
    handle.remove()
    steps.assert_same(steps.train(model.to(DEVICE)), steps.train(NeedsTwo().to(DEVICE)))
    steps.assert_unchanged_by(offload, NeedsTwo, steps.train, raised.value.smallest_budget)


def test_trainable_weights_that_cannot_stay_on_the_device(offload):
    model = zoo.Stack()
    before = fingerprint(model)
    with pytest.raises(tidegate.BudgetError) as raised:
        offload(model, budget=BUDGET, trainable="device")
    assert fingerprint(model) == before
    offload(model, budget=raised.value.smallest_budget, trainable="device")
    steps.assert_same(steps.train(model), steps.train(zoo.Stack().to(DEVICE)))


@pytest.mark.parametrize("budget", [BUDGET, "64MiB"])
@pytest.mark.parametrize(
    "part", [lambda m: m, lambda m: m.layers[1], nn.Sequential], ids=["same", "child", "parent"]
)
def test_a_second_offload_is_refused(offload, budget, part):
    model = zoo.Stack()
    offload(model, budget=budget)
    before = fingerprint(model)
    with pytest.raises(ValueError, match="already"):
        offload(part(model), budget=budget)
    assert fingerprint(model) == before
    steps.assert_same(steps.train(model), steps.train(zoo.Stack().to(DEVICE)))


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Parameter(torch.eye(4).to_sparse()),
        lambda: nn.Parameter(torch.quantize_per_tensor(torch.eye(4), 1, 0, torch.qint8), False),
        nn.UninitializedParameter,
    ],
    ids=["sparse", "quantised", "lazy"],
)
def test_an_unsupported_parameter_is_refused_by_name(offload, make):
    model = zoo.Stack()
    model.last = nn.ParameterDict({"odd": make()})  # Last, so that a half-done job would show.
    before = fingerprint(model)
    with pytest.raises(TypeError, match=r"last\.odd"):
        offload(model, budget=BUDGET)
    assert fingerprint(model) == before


def test_a_meta_model_without_a_checkpoint_is_refused_by_name(offload):
    model = zoo.Stack().to("meta")
    with pytest.raises((TypeError, ValueError), match=r"layers\.0\.weight"):
        offload(model, budget=BUDGET)


@pytest.mark.parametrize(
    "option, value",
    [
        ("budget", "plenty"),
        ("budget", -1),
        ("total_budget", "lots"),
        ("host_budget", "plenty"),
        ("split_above", "plenty"),
        ("trainable", "sometimes"),
        ("device", "abacus"),
    ],
)
def test_a_bad_option_is_named(offload, option, value):
    model = zoo.Stack()
    before = fingerprint(model)
    with pytest.raises((TypeError, ValueError), match=f"{option}|{value}"):
        offload(model, **{"budget": BUDGET, option: value})
    assert fingerprint(model) == before


@pytest.mark.parametrize("option", ["spill_dir", "checkpoint"])
def test_a_bad_path_is_named(offload, tmp_path, option):
    (tmp_path / "notes.txt").write_text("neither a folder nor a checkpoint")
    model = zoo.Stack()
    before = fingerprint(model)
    with pytest.raises((OSError, ValueError, tidegate.Error), match="notes.txt"):
        offload(model, budget=BUDGET, **{option: tmp_path / "notes.txt"})
    assert fingerprint(model) == before


def fail():
    raise ArithmeticError


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class StopsAtProduct(TorchDispatchMode):
    """Calls `stop` inside the n-th matrix product, while its weight is in use."""

    def __init__(self, n, stop):
        super().__init__()
        self._countdown, self._stop = n, stop

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self._countdown -= 1
            if self._countdown == 0:
                self._stop()
        return func(*args, **(kwargs or {}))


def assert_next_step_works(model, expected):
    model.zero_grad()
    steps.assert_same((steps.backward(model), steps.gradients(model)), expected)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("checkpointing", ["plain", "reentrant", "non_reentrant"])
@pytest.mark.parametrize(
    "stop, error", [(fail, ArithmeticError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_the_next_step_works_after(offload, stop, error, checkpointing):
    plain, model = (zoo.with_checkpointing(zoo.gpt2(), checkpointing) for _ in range(2))
    expected = steps.backward(plain.to(DEVICE)), steps.gradients(plain)
    budget = zoo.size(model) // 3
    offload(model, budget=budget)
    # Forward has 17 products. The later ones are in backward or in a recomputation.
    for n in (7, 17, 21, 30):
        with pytest.raises(error), StopsAtProduct(n, stop):
            steps.backward(model)
        assert_next_step_works(model, expected)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_tracebacks_that_are_kept_do_not_use_up_the_budget(offload):
    """A notebook keeps the last traceback, and with it the weights in its frames."""
    plain, model = zoo.Stack().to(DEVICE), zoo.Stack()
    with pytest.raises(tidegate.BudgetError) as refused:
        offload(model, budget=zoo.PAGE)
    offload(model, budget=refused.value.smallest_budget)
    with pytest.raises(KeyboardInterrupt) as kept, StopsAtProduct(3, press_ctrl_c):
        steps.backward(model)
    assert_next_step_works(model, (steps.backward(plain), steps.gradients(plain)))
    assert kept.tb is not None


@pytest.mark.usefixtures("ctrl_c_raises")
# Python drops an exception that is raised inside a finalizer, and reports it in this way.
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_may_arrive_inside_tidegate(offload):
    """Python handles signals as a function starts and as a C call returns: try each in turn."""
    plain, model = zoo.Stack(depth=3).to(DEVICE), zoo.Stack(depth=3)
    expected = steps.backward(plain), steps.gradients(plain)
    handle = offload(model, budget=2 * zoo.LAYER)
    package, tried = tidegate.__path__[0], set()

    def profile(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno, event
        if event in ("call", "c_return") and place[0].startswith(package) and place not in tried:
            tried.add(place)
            press_ctrl_c()

    before = None
    while before != len(tried):
        before = len(tried)
        try:
            sys.setprofile(profile)
            steps.backward(model)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert_next_step_works(model, expected)
    assert len(tried) > 10
    handle.park()
    assert handle.stats()["device_bytes"] == 0
