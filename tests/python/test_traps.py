"""Ways in which the obvious mechanisms for offloading go wrong."""

import gc

import pytest
import steps
import torch
import zoo
from devices import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint
from watch import Results

BUDGET = 3 * zoo.LAYER


class CallsTwice(zoo.Stack):
    def body(self, x):
        first = self.layers[0]
        return first(super().body(first(first(x))))


class ReadsChildren(zoo.Stack):
    def body(self, x):
        for layer in self.layers:
            x = nn.functional.linear(x, layer.weight, layer.bias).tanh()
        return x


class SavesViews(zoo.Stack):
    def body(self, x):
        for layer in self.layers:
            x = layer(x) + x[:, ::2] @ layer.weight.t()[1::2]
        return x


class Ties(zoo.Stack):
    def __init__(self):
        super().__init__()
        self.layers[-1].weight = self.layers[0].weight


class WorksInPlace(zoo.Stack):
    def body(self, x):
        for layer in self.layers:
            x = layer(x).relu_()
        return x


class ChangesOrder(zoo.Stack):
    def __init__(self):
        super().__init__()
        self.orders = [range(8), (0, 1, 3), (7, 1, 0, 2, 6, 5), range(8), range(7, -1, -1)]

    def body(self, x):
        for index in self.orders.pop(0):
            x = self.layers[index](x)
        return x


class ChangesBuffers(zoo.Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.zeros(zoo.WIDTH))
        self.register_buffer("replaced", torch.zeros(zoo.WIDTH))

    def body(self, x):
        self.written.data.add_(x[0])
        self.replaced = self.replaced + x[1]
        return super().body(x + self.written + self.replaced)


class Checkpoints(zoo.Stack):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant

    def body(self, x):
        # A plain function: in the recomputation, no module's forward is around the layers.
        def block(x, first, second):
            return second(first(x).tanh())

        x = self.layers[0](x)
        for pair in zip(self.layers[1:-1:2], self.layers[2::2], strict=True):
            x = checkpoint(block, x, *pair, use_reentrant=self.reentrant)
        return self.layers[-1](x)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(zoo.WIDTH, 2, bias=False)
        self.up = nn.Linear(2, zoo.WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


@pytest.mark.parametrize(
    "build",
    [CallsTwice, ReadsChildren, SavesViews, Ties, WorksInPlace, ChangesOrder, ChangesBuffers],
)
def test_unusual_use_of_weights(offload, build):
    steps.assert_unchanged_by(offload, build, steps.evaluate_and_train, BUDGET)


def test_torch_modules_that_read_their_children(offload):
    class Encodes(zoo.Stack):
        def __init__(self):
            super().__init__(depth=1)
            layer = nn.TransformerEncoderLayer(zoo.WIDTH, 4, 128, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 6)

        def body(self, x):
            return self.encoder(super().body(x)[None])

    def use(model):
        # This fused operator takes a whole layer. What does not fit is read at home, to find out.
        with torch.no_grad():
            return model.eval()(**zoo.batch(model))["logits"], steps.evaluate(model)

    steps.assert_unchanged_by(offload, Encodes, lambda model: (use(model), steps.train(model)))


def test_adapters_get_gradients_when_a_checkpointed_input_needs_none(offload):
    class Adapts(zoo.Stack):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Adapted(layer) for layer in self.layers)

        def body(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def use(model):
        record = steps.train(model)
        found = [g for g in record[0]["gradients"].values() if g is not None and g.any()]
        assert len(found) == 2 * len(model.blocks)
        return record

    steps.assert_unchanged_by(offload, Adapts, use, 4 * zoo.LAYER)


def test_train_evaluate_twice_and_train_again(offload):
    def use(model):
        return [f(model) for f in (steps.train, steps.evaluate, steps.evaluate, steps.train)]

    steps.assert_unchanged_by(offload, zoo.resnet, use)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_still_run_twice(offload, reentrant):
    steps.assert_unchanged_by(offload, lambda: Checkpoints(reentrant), steps.train, BUDGET)
    model = Checkpoints(reentrant)
    calls = []
    model.layers[1].register_forward_pre_hook(lambda *_: calls.append(None))
    offload(model, budget=BUDGET)
    steps.backward(model)
    assert len(calls) == 2


def test_early_stop_of_a_recomputation_leaks_no_scope(offload):
    model = Checkpoints()
    parameters = [layer.weight for layer in model.layers]
    handle = offload(model, budget=BUDGET)
    steps.backward(model)
    assert all(layer.weight is p for layer, p in zip(model.layers, parameters, strict=True))
    handle.park()
    assert handle.stats()["device_bytes"] == 0


def test_changing_a_saved_activation_is_still_an_error(offload):
    class Spoils(zoo.Stack):
        def body(self, x):
            return super().body(x).exp().add_(1)

    model = Spoils()
    offload(model, budget=BUDGET)
    with pytest.raises(RuntimeError, match="modified"):
        steps.backward(model)


def test_a_graph_that_is_dropped_frees_its_activations(offload):
    class EndsInExp(zoo.Stack):
        def body(self, x):
            return super().body(x).exp()  # Saves its own output, which invites a cycle.

    model = EndsInExp()
    offload(model, budget=BUDGET)
    logits = model(**zoo.batch(model))["logits"]
    storage = torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage())
    del logits
    gc.collect()
    assert storage.expired()


def forward_in_bf16(model, step=0):
    torch.manual_seed(step)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return model(**zoo.batch(model, step))["loss"]


@pytest.mark.parametrize(
    "build",
    [
        CallsTwice,
        Checkpoints,
        zoo.gpt2,
        lambda: zoo.with_checkpointing(zoo.with_lora(zoo.llama()), "reentrant"),
    ],
    ids=["calls_twice", "checkpoints", "gpt2", "llama_lora"],
)
def test_autocast_gives_the_same_bits(offload, build):
    def use(model):
        losses = []
        for step in range(2):
            losses.append(forward_in_bf16(model, step))
            losses[-1].backward()
        return losses, steps.gradients(model)

    steps.assert_unchanged_by(offload, build, use)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layers_that_fit", [3, 7, 64])
def test_a_write_through_data_is_seen(offload, frozen, layers_that_fit):
    def use(model):
        record = []
        for _ in range(3):
            record.append(steps.evaluate(model))
            for parameter in model.parameters():
                parameter.data.add_(0.01)  # Leaves `parameter._version` as it was.
        return record

    model = zoo.Stack().requires_grad_(not frozen)
    offload(model, budget=layers_that_fit * zoo.LAYER)
    steps.assert_same(use(model), use(zoo.Stack().to(DEVICE)))


def test_a_fused_optimizer_leaves_no_resident_copy_stale(offload):
    def use(model):
        return steps.train(model, torch.optim.AdamW(model.parameters(), fused=True), steps=4)

    steps.assert_unchanged_by(offload, zoo.Stack, use, 7 * zoo.LAYER, trainable="home")


def test_nothing_is_wrapped_when_everything_fits(offload):
    model = zoo.gpt2()
    offload(model, budget="64MiB")
    steps.assert_same(
        steps.evaluate_and_train(model), steps.evaluate_and_train(zoo.gpt2().to(DEVICE))
    )
    for module in list(model.modules())[1:]:  # The root still moves inputs to the device.
        assert "forward" not in vars(module)
        assert type(module._parameters) is dict


@pytest.mark.parametrize("mode", ["trains", "frozen", "no_grad"])
def test_autocast_leaves_no_copies_of_weights_on_the_device(offload, mode):
    def copies_kept(model):
        x = zoo.batch(model)["x"].requires_grad_()
        with torch.autocast(DEVICE.type, torch.bfloat16), torch.set_grad_enabled(mode != "no_grad"):
            with Results(zoo.WIDTH**2) as results:
                output = model(x)
            return results.on_device(), output["loss"].item()

    model = zoo.Stack().to(DEVICE).requires_grad_(mode != "frozen")
    kept, loss = copies_kept(model)
    assert kept == 8
    offload(model, budget=BUDGET)
    assert copies_kept(model) == (0, loss)


def test_a_saved_cast_keeps_its_values_when_the_weight_changes(offload):
    def use(model):
        loss = forward_in_bf16(model)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.data.zero_()
        loss.backward()
        return steps.gradients(model)

    plain, model = zoo.Stack().to(DEVICE), zoo.Stack()
    offload(model, budget=BUDGET)
    steps.assert_same(use(model), use(plain))


def test_a_hook_that_forward_sets_on_a_weight_runs(offload):
    class Hooks(zoo.Stack):
        def body(self, x):
            self.layers[3].weight.register_hook(torch.neg)
            return super().body(x)

    steps.assert_unchanged_by(offload, Hooks, steps.train, BUDGET)


def test_torch_func_transforms(offload):
    def use(model):
        x = zoo.batch(model)["x"]
        loss = lambda parameters, row: torch.func.functional_call(model, parameters, row)["loss"]  # noqa: E731
        parameters = {name: p.detach() for name, p in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_a_model_that_fits_compiles_to_one_graph(offload):
    torch.compiler.reset()
    model = zoo.Stack()
    offload(model, budget="64MiB")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    steps.assert_same(
        compiled(**zoo.batch(model))["logits"], steps.evaluate(zoo.Stack().to(DEVICE))
    )
