"""Under a total, experts and rows of a weight that has no room are read alone."""

import pytest
import torch
import transformers
from devices import DEVICE
from isolation import isolated
from torch import nn
from totals import MIB, assert_equal, bits, offload

LAYERS, EXPERT = 4, 3 * 128 * 256 * 4


def mixtral(implementation):
    """It takes 51 MiB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=128,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=32,
        initializer_range=0.2,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name)
    return model


@torch.no_grad()
def decode(model, tokens):
    return bits([model(torch.tensor([[token]], device=DEVICE)).logits for token in tokens])


def train(model):
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for step in range(2):
        tokens = torch.arange(step, step + 3, device=DEVICE)[None]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return decode(model, [1])


@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
@isolated
def test_a_token_loads_no_more_than_its_experts(implementation):
    plain = mixtral(implementation).to(DEVICE)
    expected = [decode(plain, range(8)), decode(plain, range(8, 16)), train(plain)]
    del plain
    model = mixtral(implementation)
    handle = offload(model, 32 * MIB)
    results = [decode(model, range(8))]
    before = handle.stats()["loaded_bytes"]
    results.append(decode(model, range(8, 16)))
    assert 0 < handle.stats()["loaded_bytes"] - before <= 8 * LAYERS * 2 * EXPERT
    assert_equal([*results, train(model)], expected)
    assert handle.stats()["peak_total_bytes"] <= 32 * MIB


@isolated
def test_a_table_with_no_room_is_looked_up_by_rows():
    torch.manual_seed(0)
    tables = nn.ModuleList(nn.Embedding(10 * 1024, 256) for _ in range(4))
    ids = torch.tensor([7, 9000, 8, 7])
    expected = [table(ids).detach() for table in tables]
    handle = offload(tables, 24 * MIB)
    for _ in range(3):
        before = handle.stats()["loaded_bytes"]
        assert_equal(bits([table(ids.to(DEVICE)) for table in tables]), bits(expected))
    assert 0 < handle.stats()["loaded_bytes"] - before <= 4 * 3 * 1024
    with torch.no_grad():
        for table in tables:
            table.weight[8] = 2.0
        assert all(table(ids.to(DEVICE))[2].eq(2).all() for table in tables)
