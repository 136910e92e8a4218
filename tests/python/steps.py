"""Runs a model and records everything that offloading must not change."""

import tidegate
import torch
import transformers
import zoo
from devices import DEVICE
from torch.utils import _pytree as pytree
from watch import unreadable_homes


def snapshot(named):
    return {
        name: None if t is None else t.detach().to("cpu", copy=True) for name, t in named.items()
    }


def weights(model):
    return snapshot(zoo.tensors(model))


def gradients(model):
    return snapshot({name: parameter.grad for name, parameter in model.named_parameters()})


def evaluate(model, step=0):
    model.eval()
    with torch.no_grad(), unreadable_homes(model):
        return model(**zoo.batch(model, step))["logits"]


def backward(model, step=0):
    """Forward and backward in training mode. The dropout masks depend only on `step`."""
    model.train()
    torch.manual_seed(step)
    with unreadable_homes(model):
        loss = model(**zoo.batch(model, step))["loss"]
        loss.backward()
    return loss.detach()


def train(model, optimizer=None, steps=3):
    if optimizer is None:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    record = []
    for step in range(steps):
        record.append({"loss": backward(model, step), "gradients": gradients(model)})
        optimizer.step()
        optimizer.zero_grad()
        record.append({"weights": weights(model)})
    return record


def evaluate_and_train(model):
    return {"before": evaluate(model), "training": train(model), "after": evaluate(model)}


def _is_same(a, b):
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
    return a is None and b is None


def trainer_arguments(folder, **options):
    """For this device alone. With two GPUs in sight, Trainer would use DataParallel."""
    arguments = transformers.TrainingArguments(
        folder, use_cpu=DEVICE.type == "cpu", report_to="none", disable_tqdm=True, **options
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def assert_same(actual, expected):
    """Nested lists and dicts of tensors, on any devices, have the same bits and hold no NaN."""
    leaves, shape = pytree.tree_flatten(actual)
    expected_leaves, expected_shape = pytree.tree_flatten(expected)
    if shape != expected_shape or not all(map(_is_same, leaves, expected_leaves)):
        # Far slower, but it says where they differ and by how much.
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def in_a_third(model, attempt):
    """Calls `attempt(budget)` with a third of the size of `model`, or the smallest that works.

    A budget may be refused twice: at the call, and on the first pass.
    """
    budget = zoo.size(model) // 3
    for _ in range(2):
        try:
            return attempt(budget)
        except tidegate.BudgetError as error:
            assert budget < error.smallest_budget < zoo.size(model)
            budget = error.smallest_budget
    return attempt(budget)


def assert_unchanged_by(offload, build, use, budget=None, **options):
    """`use(model)` returns the same with and without offloading, and weights do stream.

    Returns the budget, which by default is chosen by `in_a_third`.
    """
    plain = build().to(DEVICE)
    expected = use(plain)

    def attempt(budget):
        model = build()
        handle = offload(model, budget=budget, **options)
        assert_same(use(model), expected)
        stats = handle.stats()
        assert 0 < stats["peak_device_bytes"] <= budget < stats["loaded_bytes"]
        return budget

    return in_a_third(plain, attempt) if budget is None else attempt(budget)
