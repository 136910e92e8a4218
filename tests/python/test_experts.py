"""A mixture of experts loads only the experts that are routed to."""

import peft
import pytest
import steps
import tidegate
import torch
import transformers
import zoo
from devices import DEVICE
from torch import nn
from watch import unreadable_homes

EXPERTS, LAYERS, WIDTH, INNER = 16, 2, 64, 128
EXPERT = 3 * WIDTH * INNER * 4
IMPLEMENTATIONS = [None, "eager", "batched_mm"]


def mixtral(implementation=None, dtype=torch.float32, **shape):
    """With no implementation it has transformers' default, which is grouped_mm."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        **({"hidden_size": WIDTH, "intermediate_size": INNER} | shape),
        vocab_size=zoo.VOCABULARY,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, dtype=dtype
    ).eval()


def loaded_by(handle, work):
    before = handle.stats()["loaded_bytes"]
    with torch.no_grad():
        work()
    return handle.stats()["loaded_bytes"] - before


def smallest_budget(offload, model):
    with pytest.raises(tidegate.BudgetError) as refusal:
        offload(model, budget=1)
    return refusal.value.smallest_budget


def token(number):
    return torch.tensor([[number]], device=DEVICE)


def generate(model):
    prompt = torch.arange(2, 9, device=DEVICE)[None]
    options = {"output_logits": True, "return_dict_in_generate": True}
    with unreadable_homes(model):
        return list(model.generate(prompt, max_new_tokens=12, **options).logits)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generation_needs_no_room_for_a_fused_tensor(offload, implementation, dtype):
    expected = generate(mixtral(implementation, dtype).to(DEVICE))
    model = mixtral(implementation, dtype)
    budget = smallest_budget(offload, model)
    assert budget < model.model.layers[0].mlp.experts.down_proj.nbytes / 4
    handle = offload(model, budget=budget)
    steps.assert_same(generate(model), expected)
    assert handle.stats()["peak_device_bytes"] <= budget


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_experts_that_start_at_odd_addresses_give_the_same_bits(offload, implementation):
    def build():
        return mixtral(implementation, hidden_size=36, intermediate_size=52)

    model = build()
    offload(model, budget=smallest_budget(offload, model))
    steps.assert_same(generate(model), generate(build().to(DEVICE)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dense_fits", [True, False])
def test_a_token_loads_its_experts_and_what_streams(offload, implementation, dense_fits):
    model = mixtral(implementation)
    dense = zoo.size(model) - LAYERS * EXPERTS * EXPERT
    handle = offload(model, budget=dense + 2 * EXPERT if dense_fits else dense)
    # A prompt reaches nearly every expert, and must not become the order.
    loaded_by(handle, lambda: model(torch.arange(64, device=DEVICE)[None]))
    loaded_by(handle, lambda: [model(token(n)) for n in range(2)])

    loaded = loaded_by(handle, lambda: [model(token(n)) for n in range(20)]) / 20
    streamed = sum(unit["bytes"] for unit in handle.plan()["units"] if not unit["resident"])
    assert (streamed == 0) == dense_fits
    assert streamed < loaded <= 1.02 * (LAYERS * 2 * EXPERT + streamed)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_hot_experts_stay_cached_through_a_long_prompt(offload, implementation):
    model = mixtral(implementation)
    handle = offload(model, budget=zoo.size(model) // 2)

    def chat():
        return [model(token(n)) for n in (3, 4, 3, 4, 3, 4)]

    assert loaded_by(handle, chat) > LAYERS * 2 * EXPERT
    assert loaded_by(handle, chat) == 0
    assert loaded_by(handle, lambda: model(torch.arange(128, device=DEVICE)[None])) > 16 * EXPERT
    assert loaded_by(handle, chat) == 0


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("checkpointing", ["plain", "non_reentrant"])
def test_lora_trains_in_the_smallest_budget(offload, implementation, checkpointing):
    def build():
        return zoo.with_checkpointing(zoo.with_lora(mixtral(implementation)), checkpointing)

    budget = smallest_budget(offload, build())
    steps.assert_unchanged_by(offload, build, steps.evaluate_and_train, budget)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("share", [16, 2])
def test_trained_experts_are_not_served_from_a_stale_cache(offload, implementation, share):
    budget = zoo.size(mixtral()) // share
    steps.assert_unchanged_by(
        offload, lambda: mixtral(implementation), steps.evaluate_and_train, budget
    )


def test_the_backward_pass_loads_only_the_routed_experts(offload):
    model = zoo.with_lora(mixtral())
    dense = zoo.size(model) - LAYERS * EXPERTS * EXPERT
    handle = offload(model, budget=dense + 2 * EXPERT)
    for _ in range(3):
        before = handle.stats()["loaded_bytes"]
        model(token(5)).logits.sum().backward()
    assert handle.stats()["loaded_bytes"] - before <= 2 * LAYERS * 2 * EXPERT


def test_lora_on_the_fused_tensors_names_the_budget_that_it_needs(offload):
    def build():
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=["down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(mixtral(), config)

    model = build()
    offload(model, budget=zoo.size(model) // 10)
    with pytest.raises(tidegate.BudgetError, match=r'uses all of ".*down_proj"') as refusal:
        model(token(1))
    budget = refusal.value.smallest_budget
    steps.assert_unchanged_by(offload, build, steps.evaluate_and_train, budget)


def test_a_fused_tensor_above_the_budget_is_saved_loaded_and_given_back(offload, tmp_path):
    plain, model = mixtral().to(DEVICE), mixtral()
    handle = offload(model, budget=zoo.size(model) // 16)
    steps.evaluate(model)
    for each in (plain, model):
        each.load_state_dict({name: 2 * value for name, value in each.state_dict().items()})
        each.model.layers[0].mlp.experts.down_proj.data[3].zero_()
    steps.assert_same(steps.evaluate(model), steps.evaluate(plain))
    torch.save(model.state_dict(), tmp_path / "saved.pt")
    steps.assert_same(torch.load(tmp_path / "saved.pt"), plain.state_dict())
    handle.remove()
    steps.assert_same(steps.weights(model), steps.weights(plain))


def test_transformers_fallback_for_grouped_mm_loads_only_the_routed_experts(offload, monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    budget = zoo.size(mixtral()) // 16
    steps.assert_unchanged_by(offload, mixtral, steps.evaluate_and_train, budget)


def test_a_mixture_gives_the_same_bits_under_autocast(offload):
    def use(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return steps.evaluate(model)

    steps.assert_unchanged_by(offload, lambda: mixtral("eager"), use, zoo.size(mixtral()) // 16)


class Listed(nn.Module):
    """One module for each expert. Like many such models, it calls those with no tokens too."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(zoo.WIDTH, zoo.WIDTH)
        self.experts = nn.ModuleList(nn.Linear(zoo.WIDTH, zoo.WIDTH) for _ in range(EXPERTS))

    def expert(self, number, x):
        return self.experts[number](x)

    def forward(self, x, routes):
        x, result = self.dense(x), torch.zeros_like(x)
        for number in range(EXPERTS):
            rows = (routes == number).nonzero()[:, 0]
            result = result.index_add(0, rows, self.expert(number, x[rows]))
        return result


class Stacked(Listed):
    """Nothing but its use shows that `w` is a stack of experts."""

    def __init__(self):
        nn.Module.__init__(self)
        self.dense = nn.Linear(zoo.WIDTH, zoo.WIDTH)
        self.w = nn.Parameter(torch.randn(EXPERTS, zoo.WIDTH, zoo.WIDTH) / 8)

    def expert(self, number, x):
        return x @ self.w[number]


class Blocks(nn.ModuleList):
    def __init__(self, block):
        torch.manual_seed(0)
        super().__init__(block() for _ in range(4))

    def forward(self, route):
        x, routes = torch.ones(1, zoo.WIDTH, device=DEVICE), token(route % EXPERTS)[0]
        for block in self:
            x = block(x, routes)
        return x


@pytest.mark.parametrize("block", [Listed, Stacked])
def test_plain_pytorch_mixtures_load_only_the_routed_experts(offload, block):
    plain, model = Blocks(block).to(DEVICE), Blocks(block)
    handle = offload(model, budget=18 * zoo.LAYER)
    with torch.no_grad(), unreadable_homes(model):
        steps.assert_same([model(n) for n in range(3)], [plain(n) for n in range(3)])
    assert 0 < loaded_by(handle, lambda: [model(n) for n in range(3, 35)]) <= 32 * 4 * zoo.LAYER
    loaded_by(handle, lambda: [model(7) for _ in range(4)])
    assert loaded_by(handle, lambda: model(7)) == 0


def test_no_listed_expert_is_loaded_on_a_guess(offload):
    model = Blocks(Listed)
    handle = offload(model, budget=18 * zoo.LAYER)
    assert loaded_by(handle, lambda: model(0)) <= 8 * zoo.LAYER
    assert len(handle.plan()["on_demand"]) == 4 * EXPERTS


def test_operators_that_reach_beyond_a_slice_get_the_whole_stack(offload):
    plain, model = Blocks(Stacked).to(DEVICE), Blocks(Stacked)
    offload(model, budget=18 * zoo.LAYER)

    @torch.no_grad()
    def use(w):
        ids = torch.tensor([[-1, 2], [2, 0]], device=DEVICE)
        return [
            torch.as_strided_copy(w[1], (4,), (1,), 5 * w[0].numel()),
            torch.select_scatter(w[2], w[9, 0], 0, 1),
            w[1] @ w[2],
            w[3:5] * 2,
            w[4:][ids],
            w[ids.T],
            w.transpose(1, 2)[ids],
            w.index_select(1, ids[1]),
            w[ids[0, :0]],
        ]

    steps.assert_same(use(model[0].w), use(plain[0].w))
