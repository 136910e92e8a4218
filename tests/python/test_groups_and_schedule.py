"""The no-decay groups, the schedule and the depth ramp."""

import pytest
import torch
import transformers
from tidegate.torch import WarmupCosine, parameter_groups, recurrent_depth
from torch import nn


def names(model, weight_decay=0.1):
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    groups = parameter_groups(model, weight_decay)
    return [(g["weight_decay"], [name_of[p] for p in g["params"]]) for g in groups]


def test_only_plain_matrices_decay():
    class OwnRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

    parts = {name: nn.Linear(2, 2, bias=False) for name in ("asks", "frozen", "first", "second")}
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(2, 2),
            "norm": nn.LayerNorm((2, 2), bias=False),
            "own": OwnRMSNorm(),
            "inside": nn.Sequential(nn.Linear(2, 2, bias=False)),
            **parts,
        }
    )
    model.second.weight = model.first.weight
    model.frozen.requires_grad_(False)
    for asks in model.asks.weight, model.inside, model.second:
        asks._no_weight_decay = True
    spared = [f"{n}.weight" for n in ("norm", "own", "inside.0", "asks", "first")]
    for decay in 0.1, 0:
        assert names(model, decay) == [(decay, ["plain.weight"]), (0, ["plain.bias", *spared])]


def test_a_tied_head_is_spared_with_its_embedding():
    config = transformers.LlamaConfig(
        vocab_size=8,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    (_, decayed), (_, spared) = names(transformers.LlamaForCausalLM(config))
    assert len(decayed) == 7 and all(name.endswith("proj.weight") for name in decayed)
    assert len(spared) == 4 and spared[0] == "model.embed_tokens.weight"


def test_empty_groups_and_bad_input():
    assert names(nn.LayerNorm(2)) == [(0, ["weight", "bias"])]
    with pytest.raises(ValueError, match="no trainable"):
        parameter_groups(nn.Linear(2, 2).requires_grad_(False), 0.1)
    with pytest.raises(ValueError, match="weight_decay is nan"):
        parameter_groups(nn.Linear(2, 2), float("nan"))


def schedule(**options):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=2)
    return WarmupCosine(optimizer, **{"max_steps": 6, "warmup_steps": 2, **options})


def rates(scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return found


def test_the_rate_rises_falls_and_stays():
    found = rates(schedule(min_lr_ratio=0.25, lr_decay_steps=4), 6)
    assert found == pytest.approx([1, 2, 2, 1.25, 0.5, 0.5])


def test_the_schedule_resumes():
    first, second = schedule(), schedule()
    rates(first, 4)
    second.load_state_dict(first.state_dict())
    assert rates(second, 3) == rates(first, 3) == pytest.approx([1, 1 - 0.5**0.5, 0])


@pytest.mark.parametrize(
    "bad", [{"max_steps": 0}, {"max_steps": 1 << 64}, {"warmup_steps": 0.1}, {"min_lr_ratio": 2}]
)
def test_a_bad_schedule_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        schedule(**bad)


def test_the_depth_ramps_with_halves_to_even():
    assert [recurrent_depth(step, 3, start=1, ramp=4) for step in range(6)] == [1, 2, 2, 2, 3, 3]
    assert recurrent_depth(0, 3, ramp=4) == 3
