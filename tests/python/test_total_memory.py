"""The process's own peak stays within the total: in training, saving, resuming and merging."""

import pytest
import safetensors.torch
import tidegate.torch
import torch
from isolation import isolated
from torch import nn
from totals import MIB, growth_of, offload

pytestmark = pytest.mark.cpu("it measures the host's memory")

WIDTH, DEPTH = 1024, 40
SIZE = DEPTH * WIDTH * WIDTH * 4
TOTAL = 40 * MIB
# Staging, the libraries' own buffers, and their code as it is first run.
BOUND = TOTAL + 48 * MIB


def stack(depth=DEPTH, wrap=lambda layer: layer):
    torch.set_num_threads(1)
    layers = (wrap(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(depth))
    return nn.Sequential(*layers)


def from_checkpoint(folder, **numbers):
    safetensors.torch.save_file(stack().state_dict(), folder / "model.safetensors")
    with torch.device("meta"):
        model = stack()
    tidegate.torch.offload(model, device="cpu", checkpoint=folder, spill_dir=folder, **numbers)
    return model


def step(model, optimizer):
    model(torch.ones(2, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["stock", "ours"])
@isolated
def test_training_saving_and_resuming(kind, tmp_path):
    make = {"stock": torch.optim.AdamW, "ours": tidegate.torch.AdamW}[kind]
    model = from_checkpoint(tmp_path, total_budget=TOTAL)
    optimizer, resumed = make(model.parameters()), make(model.parameters())

    def work():
        step(model, optimizer)
        safetensors.torch.save_file(model.state_dict(), tmp_path / "trained")
        torch.save(optimizer.state_dict(), tmp_path / "optimizer")
        resumed.load_state_dict(torch.load(tmp_path / "optimizer"))
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "trained"))
        step(model, resumed)

    assert growth_of(work) < BOUND < SIZE
    assert all(state["step"] == 2 for state in resumed.state.values())


@pytest.mark.parametrize("number", ["budget", "total_budget"])
@pytest.mark.parametrize("safe_merge", [False, True])
@isolated
def test_merging_adapters(number, safe_merge, tmp_path):
    import peft

    model = from_checkpoint(tmp_path, **{number: TOTAL if number == "total_budget" else 16 * MIB})
    config = peft.LoraConfig(r=4, target_modules=r"\d+", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    x = torch.ones(2, WIDTH)
    with torch.no_grad():
        expected = adapted(x)
        assert growth_of(lambda: adapted.merge_and_unload(safe_merge=safe_merge)) < BOUND
        torch.testing.assert_close(model(x), expected, rtol=1e-2, atol=1e-3 * expected.abs().max())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@isolated
def test_the_older_weight_norm_keeps_a_copy_of_each_weight():
    model = stack(wrap=nn.utils.weight_norm)
    x = torch.ones(2, WIDTH)
    with torch.no_grad():
        expected = model(x)
    offload(model, TOTAL)
    results = []
    assert growth_of(lambda: results.extend(model(x) for _ in range(2))) < BOUND
    assert torch.equal(results[1], expected)


@isolated
def test_a_mapped_model_is_not_paged_in_whole(tmp_path):
    safetensors.torch.save_file(stack().state_dict(), tmp_path / "model.safetensors")
    offload(stack(1), TOTAL).remove()
    with torch.device("meta"):
        model = stack()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    assert growth_of(lambda: offload(model, TOTAL)) < BOUND
