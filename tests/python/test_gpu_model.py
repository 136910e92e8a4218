"""On a GPU an offloaded model is, to the code around it, a plain model on that GPU."""

import threading

import pytest
import steps
import torch
import zoo
from devices import DEVICE, run_python
from tidegate.torch._pager import is_paged
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu
BUDGET = 3 * zoo.LAYER


def test_weights_are_used_outside_forward(offload):
    def use(model):
        tokens = zoo.batch(model)["input_ids"].cpu().to(next(model.parameters()).device)
        hidden = model.eval().model(tokens).last_hidden_state
        chunks = zip(hidden.unbind(), tokens.unbind(), strict=True)
        loss = sum(nn.functional.cross_entropy(h @ model.lm_head.weight.t(), t) for h, t in chunks)
        loss.backward()
        return loss, steps.gradients(model)

    steps.assert_unchanged_by(offload, zoo.llama, use)


@pytest.mark.parametrize("budget", [BUDGET, "64MiB"])
def test_cpu_parks_it(offload, budget):
    model = zoo.Stack()
    handle = offload(model, budget=budget)
    steps.backward(model)
    assert model.cpu() is model and handle.stats()["device_bytes"] == 0
    assert all(is_paged(p) and is_paged(p.grad) for p in model.parameters())
    model.cuda().zero_grad()
    steps.assert_same(steps.train(model), steps.train(zoo.Stack().to(DEVICE)))
    with pytest.raises(RuntimeError, match=r"remove\(\)"):
        model.to("cuda:1")


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_fp16_with_a_scaler(offload, options):
    def use(model):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler, scales = torch.amp.GradScaler(init_scale=2.0**22), []
        for step in range(6):
            with torch.autocast("cuda", torch.float16):
                loss = model(**zoo.batch(model, step))["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales[0] > scales[-2] == scales[-1], "some steps overflow, and some do not"
        return torch.tensor(scales), steps.weights(model)

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET, trainable="home")


@pytest.mark.parametrize("name, options", [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_gradients_and_a_stock_optimizers_state_live_at_home(offload, name, options):
    model = zoo.Stack(depth=32)
    offload(model, budget=BUDGET)
    optimizer = getattr(torch.optim, name)(model.parameters(), 1e-3, **options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    steps.backward(model)
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < zoo.size(model) / 4


@pytest.mark.parametrize("budget", [2**20, "64MiB"])
def test_lengths_stay_on_the_cpu_and_labels_move(offload, budget):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.stack, self.rnn = zoo.Stack(depth=20), nn.GRU(zoo.WIDTH, 8, batch_first=True)

        def forward(self, x, lengths, labels):
            assert lengths.is_cpu
            packed = pack_padded_sequence(self.stack(x)["logits"], lengths, batch_first=True)
            return nn.functional.cross_entropy(self.rnn(packed)[1][0], labels)

    x, lengths, labels = torch.rand(2, 5, zoo.WIDTH), torch.tensor([5, 3]), torch.tensor([1, 7])
    model, plain = Tagger(), Tagger().to(DEVICE)
    offload(model, budget=budget)
    model(x, lengths, labels).backward()
    plain(x.to(DEVICE), lengths, labels.to(DEVICE)).backward()
    steps.assert_same(steps.gradients(model), steps.gradients(plain))


def test_a_llama_returns_while_the_stream_is_held(offload, gpu):
    model = zoo.llama().eval()
    handle = offload(model, budget=zoo.size(model) // 3)
    tokens = zoo.batch(model)["input_ids"]
    # With a mask of its own, transformers does not look at the positions.
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool, device=DEVICE).tril()
    call = torch.no_grad()(lambda: model(tokens, attention_mask=mask).logits)
    expected, results = [call() for _ in range(3)][-1], []
    caller = threading.Thread(target=lambda: results.append(call()))
    with gpu.Gate():
        caller.start()
        caller.join(60)
        assert results, "the call waited for the device"
    steps.assert_same(results[0], expected)
    assert handle.stats()["stored_bytes"] == 0


@pytest.mark.parametrize("trainable", ["home", "auto"])
def test_forward_and_backward_never_wait_for_the_device(offload, gpu, trainable):
    model = zoo.Stack()
    model.layers[:6].requires_grad_(trainable == "home")
    offload(model, budget=5 * zoo.LAYER, trainable=trainable)
    steps.train(model)
    x, done = zoo.batch(model)["x"].requires_grad_(), threading.Event()
    caller = threading.Thread(target=lambda: (model(x)["loss"].backward(), done.set()))
    before = gpu.calls()
    with gpu.Gate():
        caller.start()
        assert done.wait(60), "the step waited for the device"
    assert not [name for name in gpu.calls() - before if "Synchronize" in name]


def test_a_model_that_filled_the_device_needs_no_numpy():
    program = """
        import sys
        sys.modules["numpy"] = None
        import torch, tidegate.torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(14)))
        x = torch.ones(1, 1024, device="cuda")
        with torch.no_grad():
            expected = model.cuda()(x)
            tidegate.torch.offload(model, "32MiB")
            assert torch.equal(model(x), expected)
    """
    result = run_python(program, TIDEGATE_EMULATED_MEMORY="64MiB")
    assert result.returncode == 0, result.stderr


def test_indices_move_for_checkpointing_and_for_writes_in_place(offload):
    class Gathers(zoo.Stack):
        def forward(self, x, index, sizes):
            def pool(x, index):
                sums = torch.zeros(3, zoo.WIDTH, device=index.device)
                return sums.index_add_(0, index, self.body(x))

            pooled = checkpoint(pool, x, index, use_reentrant=False)
            return torch.tensor_split(pooled, sizes)[1].sum()

    x, index, sizes = torch.rand(4, zoo.WIDTH), torch.tensor([0, 2, 2, 1]), torch.tensor([1])
    model, plain = Gathers(), Gathers().to(DEVICE)
    offload(model, budget=BUDGET)
    model(x, index, sizes).backward()
    plain(x.to(DEVICE), index.to(DEVICE), sizes).backward()
    steps.assert_same(steps.gradients(model), steps.gradients(plain))


def test_a_computed_weight_that_another_stream_uses_is_not_moved(offload):
    class Forks(zoo.Stack):
        def body(self, x):
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            doubled = self.layers[0].weight * 2
            side.wait_stream(main)
            with torch.cuda.stream(side):
                y = x @ doubled
            z = super().body(x)
            main.wait_stream(side)
            return y + z

    steps.assert_unchanged_by(offload, Forks, steps.evaluate, BUDGET)
