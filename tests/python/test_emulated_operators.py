"""The emulated GPU's operators give the CPU's results, and behave as a GPU's do."""

import copy

import pytest
import steps
import torch
import transformers
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.gpu

FUNCTIONS = {
    "strided": lambda x: x.t()[::2].exp() + 1,
    "promotion": lambda x: x.half() * 2.5 + x.long(),
    "out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "in_place": lambda x: x.add_(x).clamp_(max=1),
    "two_results": lambda x: tuple(x.sort(dim=0)),
    "list": lambda x: torch.cat([x, x[:1], x]),
    "foreach": lambda x: torch._foreach_add([x, x.double().cpu()], 1),
    "cpu_indices": lambda x: x[torch.tensor([2, 0])],
    "index_put": lambda x: x.index_put_((x > 0,), -x[x > 0]),
    "nonzero": lambda x: (x > 0).nonzero(),
    "unique": lambda x: x.round().unique(return_counts=True),
    "repeat": lambda x: x.repeat_interleave(torch.arange(4, device=x.device), dim=0),
    "equal": lambda x: torch.tensor([torch.equal(x, x), torch.equal(x, -x)]),
    "integer_division": lambda x: x.mul(9).long() // x.new_full((4,), 2).long(),
    "inverse": lambda x: x.inverse(),
    "pivots": lambda x: torch.linalg.ldl_solve(*torch.linalg.ldl_factor(x), x),
    "ctc_loss": lambda x: functional.ctc_loss(x[:, None], x.new_ones(1, 1).long(), [4], [1]),
    "conjugate": lambda x: torch.complex(x, x).conj().t().contiguous() * 2,
    "factory": lambda x: torch.tril_indices(3, 3, device=x.device),
    "empty": lambda x: x[:0].sum(0),
    "convolution": lambda x: functional.conv2d(x.view(1, 4, 2, 2), x.view(4, 1, 2, 2), groups=4),
    "half_softmax": lambda x: x.half().softmax(1, dtype=torch.float32),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operator_gives_the_cpus_bits(name):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    actual = FUNCTIONS[name](x.cuda())
    torch.testing.assert_close(actual, FUNCTIONS[name](x), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 8, 2),
        lambda: nn.GRU(8, 8, 2),
        lambda: nn.GRU(8, 8, bias=False),
        lambda: nn.RMSNorm(8),
        lambda: nn.BatchNorm1d(3),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    ],
    ids=["lstm", "gru", "gru_without_bias", "rms_norm", "batch_norm", "transformer"],
)
def test_a_layer_that_a_gpu_computes_differently_has_the_cpus_gradients(make):
    def run(layer, x):
        output = layer(x.requires_grad_())
        output = output[0] if isinstance(output, tuple) else output
        output.sin().sum().backward()
        return output, x.grad, steps.gradients(layer), layer.state_dict()

    torch.manual_seed(0)
    layer, x = make(), torch.randn(5, 3, 8)
    actual = run(copy.deepcopy(layer).cuda(), x.cuda())
    torch.testing.assert_close(actual, run(layer, x), check_device=False)


def test_random_numbers_follow_the_devices_generator_on_any_stream():
    def draw():
        return functional.dropout(torch.ones(1000, device="cuda"), 0.2).tolist()

    torch.manual_seed(0)
    host_state, first, second = torch.get_rng_state(), draw(), draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert first != second and set(first) == {0, 1.25} and 150 < first.count(0) < 250
    torch.cuda.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [draw(), draw()] == [first, second]


def test_mixed_precision_training_with_a_scaler_learns():
    torch.manual_seed(0)
    model, x = nn.Linear(8, 4).cuda(), torch.randn(16, 8, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    scaler, losses = torch.amp.GradScaler(init_scale=128), []
    for _ in range(5):
        with torch.autocast("cuda"):
            loss = -model(x).log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 1.5


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x + x[:3], "must match the size"),
        (lambda x: x[None] @ x[:, None].half(), "dtype"),
        (lambda x: x.to_sparse(), "no sparse"),
        (lambda x: torch._masked_scale(x, x.byte(), 2), "emulated GPU lacks"),
    ],
)
def test_a_bad_call_raises_at_once_and_leaves_the_device_working(mistake, words):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match=words):
        mistake(x)
    assert x.sum().item() == 4


def test_data_parallel_sums_the_gradients_of_both_devices():
    torch.manual_seed(0)
    plain, x = nn.Linear(4, 2), torch.randn(6, 4)
    model = copy.deepcopy(plain).cuda()
    nn.DataParallel(model)(x.cuda()).square().sum().backward()
    plain(x).square().sum().backward()
    torch.testing.assert_close(steps.gradients(model), steps.gradients(plain))


@pytest.mark.pretrained
def test_a_real_model_generates_and_trains_to_the_same_bits_twice(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )

    def run():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, device_map="cuda", attention_dropout=0.1
        )
        (tokens,) = model.generate(**prompt.to("cuda"), max_new_tokens=10, do_sample=False).cpu()
        assert "Paris" in tokenizer.decode(tokens)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, per_device_train_batch_size=1, save_strategy="no", report_to=[]
        )
        data = [{"input_ids": tokens, "labels": tokens}] * 6
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return torch.tensor(loss), model.state_dict()

    steps.assert_same(run(), run())
