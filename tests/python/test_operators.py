"""What operators write reaches the weights, and operators over many weights keep to the budget."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import steps
import torch
import zoo
from devices import DEVICE
from safetensors.torch import save_file
from tidegate.torch._pager import is_paged
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

BUDGET = 3 * zoo.LAYER


def swaps_and_restores(layer, x):
    old, layer.weight.data = layer.weight.data, layer.weight.data.sign()
    y = functional.linear(x, layer.weight, layer.bias)
    layer.weight.data = old
    return y


def zeroes_a_row(layer, x):
    layer.weight[0].data.zero_()


def clamps_an_alias(layer, x):
    layer.weight.detach().data.clamp_(-0.01, 0.01)


def writes_by_name_and_by_iteration(layer, x):
    layer.weight.add_(1)
    for parameter in layer.parameters():
        parameter.mul_(0.5)


def writes_through_numpy(layer, x):
    layer.weight.detach().numpy()[0] += 1


def keeps_statistics_in_a_parameter(layer, x):
    functional.batch_norm(x, layer.bias.detach(), torch.ones_like(x[0]), training=True)


def sets_other_memory(layer, x):
    layer.weight.set_(layer.weight * 2)


def writes_through_out(layer, x):
    torch.add(layer.weight, layer.bias, out=layer.weight.data)


def writes_by_index(layer, x):
    layer.weight[torch.tensor([1, 5], device=DEVICE)] = x[:2]


def renormalises_in_a_lookup(layer, x):
    functional.embedding(torch.tensor([3], device=DEVICE), layer.weight, max_norm=0.1)


def grows_and_shrinks(layer, x):
    layer.bias.data.resize_(2 * zoo.WIDTH)[zoo.WIDTH :].zero_()
    layer.bias.add_(1)


@pytest.mark.parametrize(
    "write",
    [
        swaps_and_restores,
        zeroes_a_row,
        clamps_an_alias,
        writes_by_name_and_by_iteration,
        pytest.param(writes_through_numpy, marks=pytest.mark.cpu("NumPy cannot point at a GPU")),
        keeps_statistics_in_a_parameter,
        sets_other_memory,
        writes_through_out,
        writes_by_index,
        renormalises_in_a_lookup,
        grows_and_shrinks,
    ],
)
@pytest.mark.parametrize("layers_that_fit", [2, 7])
def test_a_write_in_forward(offload, write, layers_that_fit):
    class Writes(zoo.Stack):
        def body(self, x):
            for layer in self.layers:
                x = layer(x)
                y = write(layer, x)
                x = (layer(x) if y is None else y).tanh()
            return x

    def use(model):
        with torch.no_grad():
            return [model(**zoo.batch(model, step)) for step in range(3)], steps.weights(model)

    model = Writes()
    offload(model, budget=layers_that_fit * zoo.LAYER)
    steps.assert_same(use(model), use(Writes().to(DEVICE)))


@pytest.mark.parametrize(
    "make", [nn.BatchNorm1d, lambda n: nn.InstanceNorm1d(n, track_running_stats=True)]
)
def test_large_running_statistics_are_updated(offload, make):
    features = 70_000

    def use(model):
        x = torch.arange(8.0 * features, device=DEVICE).sin().view(2, features, 4)
        return [model(x), model(x), model.eval()(x)], steps.weights(model)

    plain, model = (nn.Sequential(*(make(features) for _ in range(4))) for _ in range(2))
    handle = offload(model, budget=5 * 4 * features)
    steps.assert_same(use(model), use(plain.to(DEVICE)))
    assert handle.stats()["loaded_bytes"] > 0


def test_a_custom_operator_reads_and_writes_weights(offload):
    @torch.library.custom_op("tidegate_test::decay_and_apply", mutates_args=["weight"])
    def decay_and_apply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        assert not is_paged(bias), "the kernel must get a device copy"
        return torch.addmm(bias, x, weight.mul_(0.9))

    class Custom(zoo.Stack):
        def body(self, x):
            for layer in self.layers:
                x = decay_and_apply(x, layer.weight, layer.bias)
            return x

    model, plain = Custom().requires_grad_(False), Custom().to(DEVICE).requires_grad_(False)
    offload(model, budget=BUDGET)
    x = zoo.batch(model)["x"]
    steps.assert_same([model(x), model(x)], [plain(x), plain(x)])


def test_an_undeclared_view_of_a_weight_outlives_its_operator(offload):
    library = torch.library.Library("tidegate_test", "FRAGMENT")
    library.define("first_row(Tensor weight) -> Tensor")
    library.impl("first_row", lambda weight: weight[0], "CompositeExplicitAutograd")
    model = zoo.Stack().requires_grad_(False)
    offload(model, budget=zoo.LAYER)
    row = torch.ops.tidegate_test.first_row(model.layers[0].weight)
    steps.evaluate(model)
    model.layers[0].weight.add_(1)
    steps.assert_same(row, zoo.Stack().layers[0].weight[0].detach() + 1)


def test_lists_of_all_weights_fit_the_smallest_budget(offload):
    def use(model):
        weights = [parameter.detach() for parameter in model.parameters()]
        scalars = torch.arange(len(weights)) / 10
        torch._foreach_addcmul_(weights, weights, weights, scalars)
        torch._foreach_mul_(weights, scalars.tolist())
        roots, norms = torch._foreach_abs(weights), torch._foreach_norm(weights)
        vector = parameters_to_vector(weights)
        stacked = torch.stack(weights[::2], dim=1)
        return roots, norms, vector, stacked, steps.evaluate(model)

    model = zoo.Stack()
    handle = offload(model, budget=zoo.LAYER)
    actual = use(model)
    steps.assert_same(actual, use(zoo.Stack().to(DEVICE)))
    assert handle.stats()["peak_device_bytes"] <= zoo.LAYER
    assert all(map(is_paged, actual[0][::2])), "results as large as the model live at home"


def test_lists_of_unequal_length_change_nothing(offload):
    model = zoo.Stack().requires_grad_(False)
    offload(model, budget=BUDGET)
    weights = [layer.weight for layer in model.layers]
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(weights, weights[1:])
    steps.assert_same(steps.weights(model), steps.weights(zoo.Stack()))


def test_an_average_of_two_offloaded_models(offload):
    def use(model, average):
        steps.train(model, steps=1)
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
        return steps.evaluate(average)

    pair = zoo.Stack(), zoo.Stack()
    for model in pair:
        offload(model, budget=zoo.LAYER)
    steps.assert_same(use(*pair), use(zoo.Stack().to(DEVICE), zoo.Stack().to(DEVICE)))


def test_weights_that_are_views_of_the_callers_vector_follow_it(offload):
    def use(model):
        vector = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(vector, model.parameters())
        before = steps.evaluate(model)
        vector.mul_(0.5)
        return before, steps.evaluate(model)

    model = zoo.Stack()
    offload(model, budget=BUDGET)
    steps.assert_same(use(model), use(zoo.Stack().to(DEVICE)))
    steps.evaluate(model)
    assert all(map(is_paged, model.parameters())), "they rejoin once the vector is gone"


def test_a_failed_load_stops_its_operator(offload, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(zoo.Stack().state_dict(), path)

    with torch.device("meta"):
        model = zoo.Stack()
    offload(model, budget=zoo.LAYER, checkpoint=path, host_budget=0)
    subprocess.run(["truncate", f"--size={path.stat().st_size // 2}", path], check=True)
    with pytest.raises(RuntimeError, match="model.safetensors"):
        model(**zoo.batch(model))


def test_threads_wait_their_turn_at_the_smallest_budget(offload):
    plain, model = zoo.llama().to(DEVICE).eval(), zoo.llama().eval()
    handle = offload(model, budget=zoo.size(model) // 3)
    smallest = handle.plan()["smallest_budget_bytes"]
    handle.remove()
    offload(model, budget=smallest)

    def generate(model, step):
        return model.generate(zoo.batch(model, step)["input_ids"], max_new_tokens=3)

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(generate, [model] * 8, range(8)))
    steps.assert_same(actual, [generate(plain, step) for step in range(8)])


def test_a_cell_that_is_called_in_a_loop_is_loaded_once(offload):
    class Loop(zoo.Stack):
        def body(self, x):
            for _ in range(4000):
                x = self.layers[0](x).tanh()
            return x

    model = Loop()
    handle = offload(model, budget=BUDGET)
    steps.assert_same(steps.backward(model), steps.backward(Loop().to(DEVICE)))
    assert handle.stats()["loaded_bytes"] < zoo.size(model)
