"""Choosing a total, sharing it, leaving it, and what its handle reports."""

import gc
import json
import pickle
import re

import pytest
import tidegate
import tidegate.torch
import torch
from devices import DEVICE, run_python
from isolation import isolated
from tidegate import _abi
from tidegate.torch._total_report import judge
from totals import MIB, TOTAL, Net, assert_equal, assert_unchanged, bits, offload, tokens, train

KINDS = {"weights", "activations", "gradients", "optimizer", "other"}


def sgd(model, steps=2):
    return train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), range(steps))


def ones(size):
    return torch.ones(size // 4, device=DEVICE)


@isolated
def test_with_no_number_a_model_that_fits_never_moves():
    expected = sgd(Net().to(DEVICE))
    handle = tidegate.torch.offload(model := Net(), device=DEVICE)
    assert sgd(model) == expected
    stats = handle.stats()
    assert stats["loaded_bytes"] == stats["stored_bytes"] == 0
    assert stats["total_budget_bytes"] > stats["peak_device_bytes"] > 37 * MIB
    assert handle.verdict().startswith("Everything stays on the device")


@pytest.mark.gpu
def test_with_no_number_the_weights_give_way_on_a_small_gpu():
    result = run_python(
        f"""
        import sys
        sys.path.insert(0, {__file__.rpartition("/")[0]!r})
        import tidegate.torch, torch
        from totals import MIB, Net, tokens, train

        model = Net().cuda()
        with torch.no_grad():
            expected = model.eval()(tokens(0)).cpu()
        handle = tidegate.torch.offload(model)
        assert 32 * MIB < handle.stats()["total_budget_bytes"] < 48 * MIB
        with torch.no_grad():
            model(tokens(0))
            assert handle.stats()["stored_bytes"] == 0
            torch.ones(34 * MIB, dtype=torch.uint8, device="cuda")
            assert handle.stats()["kinds"]["weights"]["stored_bytes"] > 4 * MIB
            assert torch.equal(model(tokens(0)).cpu(), expected)
        train(model, torch.optim.AdamW(model.parameters()), range(2))
        """,
        TIDEGATE_EMULATED_MEMORY="48MiB",
    )
    assert result.returncode == 0, result.stderr


@isolated
def test_a_budget_beside_the_total_bounds_the_weights():
    stats = assert_unchanged(sgd, budget=3 * MIB).stats()
    assert 2 * MIB < stats["peak_device_bytes"] <= stats["budget_bytes"] == 3 * MIB
    assert stats["kinds"]["weights"]["peak_device_bytes"] <= 3 * MIB


@isolated
def test_a_model_with_only_a_budget_counts_towards_a_total_whichever_comes_first():
    expected = sgd(Net().to(DEVICE))
    models = [Net() for _ in range(3)]
    tidegate.torch.offload(models[0], 4 * MIB, device=DEVICE)
    handle = offload(models[1], 24 * MIB)
    later = tidegate.torch.offload(models[2], 4 * MIB, device=DEVICE)
    assert [sgd(model) for model in models] == [expected] * 3
    assert handle._residence.total.pool.stats()["peak_reserved_bytes"] <= 20 * MIB
    assert later.stats()["total_budget_bytes"] == 24 * MIB
    assert later.stats()["peak_device_bytes"] <= 4 * MIB


@isolated
def test_the_latest_total_counts():
    models = Net(), Net()
    first = offload(models[0], 64 * MIB)
    offload(models[1], TOTAL)
    sgd(models[0])
    assert first.stats()["peak_total_bytes"] <= first.stats()["total_budget_bytes"] == TOTAL


@isolated
def test_a_second_call_on_the_same_models_applies_its_numbers():
    expected = sgd(Net().to(DEVICE))
    models = [Net()]
    handle = offload(models, 64 * MIB)
    with pytest.raises(tidegate.BudgetError, match="total of 2 MiB"):
        offload(models, 2 * MIB)
    assert handle.stats()["total_budget_bytes"] == 64 * MIB

    assert offload(models, TOTAL) is handle
    assert sgd(models[0]) == expected
    assert handle.stats()["total_bytes"] <= handle.stats()["total_budget_bytes"] == TOTAL

    assert offload(models, 64 * MIB, budget=3 * MIB) is handle
    models.append(Net())
    assert offload(models, None) is handle is tidegate.torch.handle_of(models)
    assert sgd(models[1]) == expected
    stats = handle.stats()
    assert stats["total_budget_bytes"] == 64 * MIB
    assert stats["kinds"]["weights"]["device_bytes"] <= stats["budget_bytes"] == 3 * MIB


@isolated
def test_models_that_were_offloaded_apart_take_a_new_total_but_no_common_budget():
    models = [Net(depth=1), Net(depth=1)]
    handles = [offload(model, 64 * MIB) for model in models]
    offload(models, TOTAL)
    with pytest.raises(ValueError, match="offloaded apart"):
        offload(models, 32 * MIB, budget=3 * MIB)
    assert [handle.stats()["total_budget_bytes"] for handle in handles] == [TOTAL] * 2


@isolated
def test_a_lower_total_holds_though_little_is_scattered_over_much():
    offload(Net(depth=1), "1GiB").remove()
    scattered = [ones(MIB // 4) for _ in range(256)][::8]
    handle = offload(Net(depth=1))
    assert handle.stats()["total_bytes"] <= TOTAL
    assert all(tensor.eq(1).all() for tensor in scattered)


@isolated
def test_any_tensors_may_exceed_the_total_together():
    handle = offload(model := Net())
    made = [
        make(place)
        for place in range(8)
        for make in (
            lambda place: ones(MIB) * place,
            lambda place: torch.empty(MIB // 4, device=DEVICE),
            lambda place: torch.tensor([float(place)] * (MIB // 32), device=DEVICE).repeat(8),
            lambda place: torch._lazy_clone(ones(MIB) * place),
        )
    ]
    sgd(model, 1)
    for place, tensor in enumerate(made):
        assert place % 4 == 1 or tensor.eq(place // 4).all()
    # Its inputs need not be on the device all at once.
    assert torch.cat(made[::4][:7]).sum() == sum(range(7)) * MIB // 4
    assert handle.stats()["peak_total_bytes"] <= TOTAL
    assert handle.stats()["kinds"]["other"]["bytes"] >= 32 * MIB


@isolated
def test_a_kv_cache_is_paged():
    import transformers

    def build():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=512, hidden_size=256, intermediate_size=64, num_hidden_layers=24
        )
        return transformers.LlamaForCausalLM(config).eval()

    def use(model):
        prompt = tokens(0, 8 * 48).view(8, 48)
        return model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)

    kinds = assert_unchanged(use, build, 20 * MIB).stats()["kinds"]
    assert kinds["activations"]["loaded_bytes"] > 8 * MIB


@pytest.mark.parametrize("operator", ["aten::mm", "aten::add", "aten::empty"])
@isolated
def test_out_of_memory_names_the_operator_and_a_total_that_works(operator):
    work = {
        "aten::mm": lambda: ones(8192).view(-1, 1) @ ones(4 * 4096).view(1, -1),
        "aten::add": lambda: ones(9 * MIB) + ones(9 * MIB),
        "aten::empty": lambda: ones(20 * MIB),
    }[operator]
    handle = offload(model := Net())
    with pytest.raises(torch.OutOfMemoryError, match=f"too small for {operator}:") as caught:
        work()
    smallest = int(re.search(r"smallest total that works .* \((\d+) bytes\)", str(caught.value))[1])
    del caught
    sgd(model, 1)
    handle.remove()
    offload(model, smallest)
    size = work().nbytes
    assert smallest < (3 * size if operator == "aten::add" else size) + 14 * MIB


@isolated
def test_a_total_that_the_weights_alone_rule_out_is_refused_at_once():
    model = Net(depth=1, width=2048)
    before = bits(model.state_dict())
    with pytest.raises(tidegate.BudgetError, match=r'"blocks\.0\.1\.weight"') as caught:
        offload(model)
    with pytest.raises(tidegate.BudgetError, match="budget 8 MiB is too small"):
        offload(model, "1GiB", budget="8MiB")
    with pytest.raises(tidegate.BudgetError, match="total of 0 bytes"):
        offload(model, 0)
    with pytest.raises(ValueError, match="total_budget"):
        offload(model, "much")
    assert_equal(bits(model.state_dict()), before)
    assert ones(64 * MIB).sum() > 0
    offload(model, caught.value.smallest_budget)
    assert_equal(bits(model.state_dict()), before)


@isolated
def test_remove_lifts_the_total_and_leaves_ordinary_tensors():
    def use(place):
        model = Net().to(DEVICE)
        handle = place(model)
        optimizer = tidegate.torch.AdamW(model.parameters())
        losses = train(model, optimizer, range(2))
        if handle is not None:
            handle.remove()
            assert handle.stats()["device_bytes"] == 0 < handle.stats()["loaded_bytes"]
        assert ones(64 * MIB).sum() > 0
        return losses + train(model, optimizer, range(2, 4))

    assert use(lambda model: None) == use(offload) == use(offload)


@isolated
def test_the_total_ends_with_its_last_model():
    models = [Net(), Net()]
    handles = [offload(model) for model in models]
    handles.pop().remove()
    with pytest.raises(torch.OutOfMemoryError):
        ones(64 * MIB)
    del models, handles
    gc.collect()
    assert ones(64 * MIB).sum() > 0


@isolated
def test_parking_and_converting():
    def use(model, park=lambda: None):
        with torch.no_grad():
            first = model.eval()(tokens(0))
            park()
            return bits([first, model(tokens(0)), model.double()(tokens(0))])

    def park():
        handle.park()
        assert handle.stats()["kinds"]["weights"]["device_bytes"] < MIB // 4
        assert not any(unit["resident"] for unit in handle.plan()["units"] if unit["bytes"] > 4096)

    expected = use(Net().to(DEVICE))
    handle = offload(model := Net())
    assert_equal(use(model, park), expected)
    assert handle.stats()["kinds"]["weights"]["bytes"] > 24 * MIB


@isolated
def test_trainable_weights_can_be_kept_on_the_device():
    def build():
        model = Net().requires_grad_(False)
        model.blocks[0].requires_grad_()
        return model

    handle = assert_unchanged(sgd, build, trainable="device")
    handle.park()
    resident = {unit["name"] for unit in handle.plan()["units"] if unit["resident"]}
    assert "blocks.0.1.weight" in resident
    assert "blocks.1.1.weight" not in resident
    handle.remove()
    handle = offload(handle._residence.model)
    handle.park()
    assert handle.stats()["kinds"]["weights"]["device_bytes"] < MIB // 4


@isolated
def test_the_suggested_total_is_one_at_which_nothing_moves():
    handle = offload(model := Net())
    sgd(model, 3)
    stats, plan = handle.stats(), handle.plan()
    assert set(stats["kinds"]) == KINDS
    assert 0 < stats["wait_share"] < 1
    assert "weights" in stats["verdict"]
    assert plan["smallest_budget_bytes"] <= TOTAL < plan["resident_budget_bytes"] < 64 * MIB
    handle.remove()
    handle = offload(model, plan["resident_budget_bytes"])
    sgd(model, 3)
    assert handle.stats()["loaded_bytes"] == 0


@pytest.mark.parametrize(
    ("activations", "waited", "recomputes", "advised"),
    [(9, 5, False, True), (9, 5, True, False), (1, 5, False, False), (9, 1, False, False)],
)
def test_the_verdict_advises_checkpointing_if_it_costs_less_than_the_wait(
    activations, waited, recomputes, advised
):
    moved = {"activations": activations * MIB, "weights": (10 - activations) * MIB}
    verdict = judge(moved, _abi.tg_swap_usage(seconds=10, waited_seconds=waited), MIB, recomputes)
    assert ("checkpointing would be faster" in verdict.verdict) == advised
    assert (verdict.wait_share, verdict.suggested_budget_bytes) == (waited / 10, MIB)


@isolated
def test_the_timeline_and_the_snapshot_tell_the_kinds_apart(tmp_path):
    handle = offload(model := Net(), trace=True, host_budget=0)
    sgd(model)
    handle.write_trace(tmp_path / "trace.json")
    handle.write_snapshot(tmp_path / "memory.pickle")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    counters = [event["args"] for event in events if event["name"] == "bytes by kind"]
    for kind in KINDS - {"other"}:
        assert MIB < max(counter.get(kind, 0) for counter in counters) <= TOTAL
    assert {"store activations", "load blocks.0.1.weight"} <= {event["name"] for event in events}
    snapshot = pickle.loads((tmp_path / "memory.pickle").read_bytes())
    assert KINDS - {"other"} <= {event["user_metadata"] for event in snapshot["device_traces"][0]}


@isolated
def test_it_uses_an_allocator_that_is_installed_already():
    pools = tidegate.torch.install_allocator(96 * MIB, devices=[DEVICE])
    older = ones(4 * MIB)
    with pytest.raises(tidegate.Error, match="trace=True comes too late"):
        offload(Net(), trace=True)
    handle = offload(model := Net(), 32 * MIB)
    sgd(model)
    assert handle.stats()["peak_total_bytes"] <= 32 * MIB
    handle.remove()
    assert older.sum() == MIB
    assert next(iter(pools.values())).budget() == 96 * MIB


@isolated
def test_a_total_never_raises_the_allocators_budget():
    (pool,) = tidegate.torch.install_allocator(40 * MIB, devices=[DEVICE]).values()
    older = ones(24 * MIB)
    with pytest.raises(ValueError, match="total_budget is 64 MiB.*40 MiB"):
        offload(Net(depth=1), 64 * MIB)
    assert pool.budget() == 40 * MIB
    # The older tensor would come on top of this total.
    models = [Net(depth=1)]
    offload(models, 30 * MIB + 1)
    assert pool.budget() == 40 * MIB
    del older
    offload(models, 20 * MIB + 1)
    handle = offload(models, 40 * MIB)
    assert handle.stats()["total_budget_bytes"] == 40 * MIB


@pytest.mark.gpu
@isolated
def test_a_memory_fraction_outlasts_the_total():
    handle = offload(Net(depth=1), "1GiB")
    torch.cuda.set_per_process_memory_fraction(1 / 256)
    handle.remove()
    assert torch.cuda.get_per_process_memory_fraction() == 1 / 256
    with pytest.raises(torch.OutOfMemoryError):
        ones(128 * MIB)


@pytest.mark.gpu
@pytest.mark.parametrize("changed_again", [False, True])
@isolated
def test_a_memory_fraction_outlasts_a_model_that_is_collected(changed_again):
    (pool,) = tidegate.torch.install_allocator(devices=[DEVICE]).values()
    offload(models := [Net(depth=1)], "1GiB")
    torch.cuda.set_per_process_memory_fraction(1 / 256)
    allowed = pool.budget()
    if changed_again:
        offload(models, allowed // 2)
        ones(4 * MIB)
        torch.cuda.empty_cache()
        assert pool.budget() <= allowed // 2
    del models
    gc.collect()
    assert not list(tidegate.torch._total.totals())
    assert pool.budget() == allowed


@pytest.mark.gpu
@isolated
def test_a_graph_keeps_what_it_has_captured():
    offload(model := Net())
    given, graph = ones(MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = given * 2
    sgd(model)
    given.fill_(3)
    graph.replay()
    assert result.eq(6).all()


@isolated
def test_older_tensors_that_would_take_most_of_the_total_are_named_until_they_go():
    tidegate.torch.install_allocator(devices=[DEVICE])
    older, model = ones(32 * MIB), Net().to(DEVICE)
    handle = offload(model)
    with pytest.warns(RuntimeWarning, match=r"32\.\d+ MiB of tensors .* older than the total"):
        sgd(model)
    assert older.sum() == 8 * MIB
    del older
    sgd(model)
    assert handle.stats()["total_bytes"] <= TOTAL
