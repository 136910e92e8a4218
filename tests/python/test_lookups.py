"""An embedding lookup reads its rows, and does not load its table."""

import re
from pathlib import Path

import pytest
import steps
import tidegate
import tidegate.torch
import torch
import zoo
from devices import DEVICE
from safetensors.torch import save_file
from torch import nn
from watch import unreadable_homes

ROWS, ROW = 4096, zoo.WIDTH * 4
TABLE = ROWS * ROW


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3.0


class Indexed(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids]


class Model(nn.Module):
    main_input_name = "input_ids"

    def __init__(self, kind=nn.Embedding, tied=False, rows=ROWS, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table = kind(rows, zoo.WIDTH, **options)
        self.stack = zoo.Stack(4)
        self.head = nn.Linear(zoo.WIDTH, rows if tied else 8, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, input_ids, labels=None):
        logits = self.head(self.stack.body(self.table(input_ids)))
        return {"loss": logits.square().mean(), "logits": logits}


def ids(*values, dtype=torch.long):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def loaded_by(handle, work):
    before = handle.stats()["loaded_bytes"]
    with torch.no_grad():
        work()
    return handle.stats()["loaded_bytes"] - before


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled, Indexed])
def test_a_table_takes_none_of_the_budget(offload, kind):
    plain, model = Model(kind).to(DEVICE), Model(kind)
    with pytest.raises(tidegate.BudgetError) as refusal:
        offload(model, budget=1)
    assert refusal.value.smallest_budget <= 2 * zoo.LAYER
    handle = offload(model, budget=6 * zoo.LAYER)
    batch = ids([7, ROWS - 1, 8], [0, 7, 9])
    with torch.no_grad(), unreadable_homes(model):
        steps.assert_same([model(batch) for _ in range(2)], [plain(batch)] * 2)
    assert loaded_by(handle, lambda: model(batch)) == 5 * ROW
    assert handle.plan()["on_demand"] == ["table.weight"]
    assert handle.plan()["resident_budget_bytes"] >= zoo.size(model)


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
def test_a_tied_table_is_loaded_only_for_the_head(offload, kind):
    plain, model = Model(kind, tied=True).to(DEVICE), Model(kind, tied=True)
    handle = offload(model, budget=TABLE)
    for _ in range(3):
        steps.assert_same(steps.evaluate(model), steps.evaluate(plain))
    loaded = loaded_by(handle, lambda: [model(ids(5)) for _ in range(8)])
    assert loaded <= 8 * (zoo.size(model) + ROW) + 4 * zoo.LAYER


def test_a_plain_parameter_is_looked_up_by_rows_too(offload):
    model = Model(lambda rows, width: nn.Linear(width, rows, bias=False))
    expected = model.table.weight.detach()[[9, 3]]
    handle = offload(model, budget=TABLE)
    found = []
    loaded = loaded_by(handle, lambda: found.append(torch.embedding(model.table.weight, ids(9, 3))))
    assert loaded == 2 * ROW
    steps.assert_same(found[0], expected)


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"padding_idx": 5}])
def test_training_sees_every_change_to_the_table(offload, options):
    plain, model = Model(**options).to(DEVICE), Model(**options)
    offload(model, budget=(TABLE if "tied" in options else 0) + 2 * zoo.LAYER)
    steps.assert_same(steps.evaluate_and_train(model), steps.evaluate_and_train(plain))


def test_a_lookup_that_renormalises_changes_the_table(offload):
    plain, model = Model(max_norm=1.0).to(DEVICE), Model(max_norm=1.0)
    offload(model, budget=TABLE)
    with torch.no_grad():
        steps.assert_same(model(ids(4, 9)), plain(ids(4, 9)))
    steps.assert_same(steps.weights(model), steps.weights(plain))


def test_every_form_of_lookup_gives_the_plain_result(offload):
    plain, model = Model().to(DEVICE), Model()
    offload(model, budget=2 * zoo.LAYER)

    @torch.no_grad()
    def use(table):
        square = ids([1, 2], [900, 2])
        table.weight[2] = 4.0
        return [
            table(ids(3, 1, dtype=torch.int32)),
            table(ids()),
            table(ids(6)[0]),
            table(square.T),
            table(ids(1, 5).expand(3, 2)),
            table(torch.arange(ROWS, device=DEVICE)),
            table.weight[ids(-1, 0)],
            table.weight[torch.tensor([8, 4])],
            table.weight[100:][square],
            table.weight[:, 3:][square],
            table.weight[ids(1, 2), ids(3, 4)],
            table.weight.view(-1)[3 : 3 + 8 * 50].view(8, 50)[ids(1)],
            table.weight.index_select(-2, ids(4, 4)),
            table.weight.index_select(1, ids(4, 4)),
        ]

    steps.assert_same(use(model.table), use(plain.table))


@pytest.mark.parametrize("index", [ROWS, -1])
def test_an_index_out_of_range_is_named(offload, index):
    model = Model()
    offload(model, budget=2 * zoo.LAYER)
    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* size {ROWS}"):
        model(ids(1, index))
    steps.assert_same(steps.evaluate(model), steps.evaluate(Model().to(DEVICE)))


def test_a_table_that_is_also_used_whole_names_its_budget(offload):
    class Untold(Model):
        def forward(self, input_ids, labels=None):
            return {"logits": self.table(input_ids) @ self.table.weight.T}

    model = Untold()
    offload(model, budget=2 * zoo.LAYER)
    with pytest.raises(tidegate.BudgetError, match=r'uses all of "table\.weight"') as refusal:
        model(ids(1))
    model = Untold()
    offload(model, budget=refusal.value.smallest_budget)
    steps.assert_same(steps.evaluate(model), steps.evaluate(Untold().to(DEVICE)))


def test_a_model_that_is_only_a_table(offload):
    model = nn.Embedding(ROWS, zoo.WIDTH)
    expected = model.weight.detach()[[9, 3]]
    handle = offload(model, budget="64KiB")
    for _ in range(3):
        steps.assert_same(model(ids(9, 3)).detach(), expected)
    assert handle.stats()["peak_device_bytes"] == 0
    assert handle.plan()["units"] == []


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def test_looking_up_every_page_of_a_checkpoint_leaves_none_in_memory(offload, tmp_path):
    rows = 64 * ROWS
    plain = Model(rows=rows)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Model(rows=rows)
    offload(model, budget="1MiB", checkpoint=tmp_path, host_budget=0)
    steps.evaluate(model)
    before = resident_bytes()
    with torch.no_grad():
        for batch in torch.arange(0, rows, 16).view(-1, 512):
            steps.assert_same(model.table(batch.to(DEVICE)), plain.table(batch))
    assert resident_bytes() - before < rows * ROW / 4


def test_our_adamw_trains_a_table_that_is_larger_than_the_budget(offload):
    def train(model):
        return steps.train(model, tidegate.torch.AdamW(model.parameters(), lr=0.1), steps=2)

    model = Model()
    offload(model, TABLE // 4)
    steps.assert_same(train(model), train(Model().to(DEVICE)))
