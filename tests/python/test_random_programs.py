"""Random sequences of what users do give the same results on a plain and an offloaded model."""

import copy
import io
import os
import random

import pytest
import steps
import tidegate.torch
import torch
import zoo
from devices import DEVICE
from torch import nn

PROGRAMS = int(os.environ.get("TIDEGATE_STRESS_MODEL_PROGRAMS", "24"))
STEPS = 40


class Normed(zoo.Stack):
    def __init__(self):
        super().__init__(depth=5)
        self.norm = nn.BatchNorm1d(zoo.WIDTH)
        self.layers[4].weight = self.layers[0].weight

    def body(self, x):
        return self.norm(super().body(x))


class Program:
    """Each public method is one step. It returns what it has seen."""

    def __init__(self, seed, offload):
        self._random = random.Random(seed)
        self._model = Normed().to(DEVICE)
        self._options = {
            "budget": self._random.choice([1, 2, 3, 4, 100]) * zoo.LAYER,
            "trainable": self._random.choice(["auto", "home"]),
            "host_budget": self._random.choice([0, "64MiB"]),
        }
        self._offload = offload
        self._handle = offload(self._model, **self._options) if offload else None
        kind = self._random.choice([torch.optim.SGD, torch.optim.AdamW, tidegate.torch.AdamW])
        self._optimizer = kind(self._model.parameters(), 1e-3)
        self._views, self._arrays, self._states = [], [], []

    def _tensor(self):
        weights = [t for t in zoo.tensors(self._model).values() if t.dim()]
        return self._random.choice([*(t.detach() for t in weights), *self._views])

    def read(self):
        return self._tensor().clone()

    def read_as_list(self):
        return torch.tensor(self._tensor().tolist())

    def write(self):
        self._tensor().mul_(self._random.uniform(0.5, 1.5))

    def write_through_data(self):
        self._tensor().data[0] = self._random.random()

    def write_all(self):
        torch._foreach_mul_([p.data for p in self._model.parameters()], 0.9)

    def view(self):
        tensor = self._tensor()
        self._views.append(tensor.t() if self._random.random() < 0.5 else tensor[::2])

    def export(self):
        if DEVICE.type == "cpu":
            self._arrays.append(self._tensor().numpy())
        return [torch.tensor(array) for array in self._arrays]

    def write_to_export(self):
        if self._arrays:
            self._random.choice(self._arrays)[0] *= 0.5

    def drop_aliases(self):
        self._views, self._arrays = [], []

    def replace(self):
        layer = self._random.choice(self._model.layers)
        layer.weight.data = layer.weight.data * 0.75

    def evaluate(self):
        return self._model.eval()(**zoo.batch(self._model))["logits"].detach()

    def call_a_child(self):
        return self._random.choice(self._model.layers)(zoo.batch(self._model)["x"]).detach()

    def backward(self):
        autocasts = self._random.random() < 0.3
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocasts):
            loss = self._model.train()(**zoo.batch(self._model, self._random.randrange(9)))["loss"]
        loss.backward()
        return steps.gradients(self._model)

    def step(self):
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=self._random.random() < 0.5)

    def save(self):
        file = io.BytesIO()
        torch.save(self._model.state_dict(), file)
        file.seek(0)
        self._states.append(torch.load(file))
        return self._states[-1]

    def load(self):
        if self._states:
            self._model.load_state_dict(self._random.choice(self._states))

    def duplicate(self):
        return steps.weights(copy.deepcopy(self._model))

    def park(self):
        if self._handle:
            self._handle.park()

    def offload_again(self):
        # An array from before offload() keeps the values that it had, as it does across .to().
        self._arrays = []
        if self._handle:
            self._handle.remove()
            self._handle = self._offload(self._model, **self._options)


ACTIONS = [name for name in vars(Program) if not name.startswith("_")]


def compare(seed, offload, between=lambda: None):
    plain, offloaded = Program(seed, None), Program(seed, offload)
    actions = random.Random(seed).choices(ACTIONS + ["backward", "step", "evaluate"], k=STEPS)
    for done, action in enumerate([*actions, "export", "save"]):
        between()
        try:
            steps.assert_same(getattr(offloaded, action)(), getattr(plain, action)())
        except AssertionError as error:
            raise AssertionError(f"in {action}, after {actions[:done]}") from error
    stats = offloaded._handle.stats()
    assert stats["peak_device_bytes"] <= stats["budget_bytes"]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(offload, seed):
    compare(seed, offload)
