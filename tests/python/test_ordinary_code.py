"""Code written for a plain model runs unchanged on an offloaded one."""

import functools
import gc

import pytest
import steps
import torch
import transformers
import zoo
from devices import DEVICE
from watch import unreadable_homes

BUDGET = 3 * zoo.LAYER


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("foreach", [True, False])
def test_accumulation_and_clipping(offload, set_to_none, foreach):
    def use(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        record = []
        for step in range(2):
            record += [steps.backward(model, 2 * step + micro) for micro in range(2)]
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
            assert norm > 0.01
            record += [norm, steps.gradients(model)]
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return record, steps.weights(model)

    steps.assert_unchanged_by(offload, zoo.gpt2, use)


@pytest.mark.parametrize(
    "name, options",
    [
        ("SGD", {"momentum": 0.9, "foreach": True}),
        ("SGD", {"momentum": 0.9, "fused": True}),
        ("AdamW", {"foreach": False}),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True}),
        pytest.param(
            "Adagrad", {"fused": True}, marks=pytest.mark.cpu("PyTorch has it for no GPU")
        ),
        ("RMSprop", {}),
        ("Adafactor", {}),
    ],
    ids=str,
)
def test_optimizer(offload, name, options):
    def use(model):
        return steps.train(model, getattr(torch.optim, name)(model.parameters(), 1e-2, **options))

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_optimizer_that_runs_the_model_itself(offload):
    def use(model):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        optimizer.step(lambda: optimizer.zero_grad() or steps.backward(model))
        return steps.weights(model)

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_optimizer_and_gradients_from_before_the_call_carry_on(offload):
    def run(between):
        model = zoo.Stack().to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())
        steps.train(model, optimizer, steps=1)
        steps.backward(model)
        between(model)
        return steps.train(model, optimizer)

    steps.assert_same(run(functools.partial(offload, budget=BUDGET)), run(lambda model: None))


def test_two_graphs_and_a_retained_one(offload):
    def use(model):
        first, second = (model(**zoo.batch(model, step))["loss"] for step in range(2))
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
        return steps.gradients(model)

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_autograd_grad_returns_gradients_and_stores_none(offload):
    def use(model):
        found = torch.autograd.grad(model(**zoo.batch(model))["loss"], list(model.parameters()))
        return found, steps.gradients(model)

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_a_gradient_kept_by_the_caller_outlives_zero_grad(offload):
    def use(model):
        kept = []
        for step in range(2):
            steps.backward(model, step)
            kept.append([parameter.grad for parameter in model.parameters()])
            model.zero_grad()
        return kept

    steps.assert_unchanged_by(offload, zoo.Stack, use, BUDGET)


def test_freezing_and_unfreezing_after_the_call(offload):
    def use(model):
        model.requires_grad_(True)
        model.layers[3].requires_grad_(False)
        return steps.train(model)

    steps.assert_unchanged_by(offload, lambda: zoo.Stack().requires_grad_(False), use, BUDGET)


def test_training_after_inference_mode(offload):
    def use(model):
        with torch.inference_mode():
            logits = steps.evaluate(model)
        return logits, steps.train(model)

    steps.assert_unchanged_by(offload, zoo.resnet, use)


def test_a_child_can_be_called_alone(offload):
    plain, model = zoo.t5().to(DEVICE).eval(), zoo.t5().eval()
    budget = zoo.size(model) // 3
    offload(model, budget=budget)
    tokens = zoo.batch(model)["input_ids"]
    with unreadable_homes(model):
        steps.assert_same(model.encoder(tokens)[0], plain.encoder(tokens)[0])


def test_parameters_keep_their_identity_and_ties(offload):
    model = zoo.gpt2()
    before = dict(model.named_parameters(remove_duplicate=False))
    offload(model, budget=zoo.size(model) // 3)
    steps.train(model, steps=1)
    after = dict(model.named_parameters(remove_duplicate=False))
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_the_model_works_when_the_handle_is_dropped(offload):
    model = zoo.Stack()
    offload(model, budget=BUDGET)
    gc.collect()
    steps.assert_same(steps.train(model), steps.train(zoo.Stack().to(DEVICE)))


def test_moving_to_its_own_device_does_nothing(offload):
    def use(model):
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        assert model.to(model.device).to(DEVICE).to(DEVICE.type).float() is model
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        return steps.train(model, steps=1)

    steps.assert_unchanged_by(offload, zoo.gpt2, use)


def test_state_dict_holds_current_weights_and_buffers(offload):
    def use(model):
        steps.train(model, steps=2)
        model(**zoo.batch(model))  # Changes the running means, with no backward after it.
        return steps.snapshot(model.state_dict())

    steps.assert_unchanged_by(offload, zoo.resnet, use)


def test_torch_save_writes_only_the_tensors(offload, tmp_path):
    model = zoo.Stack()
    offload(model, budget=BUDGET)
    torch.save(model.layers[0].state_dict(), tmp_path / "layer.pt")
    steps.assert_same(torch.load(tmp_path / "layer.pt"), zoo.Stack().layers[0].state_dict())
    assert (tmp_path / "layer.pt").stat().st_size < 2 * zoo.LAYER


@pytest.mark.parametrize("frozen", [False, True])
def test_load_state_dict_reaches_resident_copies(offload, frozen):
    def use(model):
        record = [steps.evaluate(model), steps.evaluate(model)]
        model.load_state_dict(zoo.gpt2(seed=1).state_dict())
        return record, steps.evaluate(model)

    budget = zoo.size(zoo.gpt2()) * 3 // 4
    steps.assert_unchanged_by(offload, lambda: zoo.gpt2().requires_grad_(not frozen), use, budget)


@pytest.mark.parametrize("build", [zoo.gpt2, zoo.resnet])
def test_save_pretrained_writes_current_weights(offload, tmp_path, build):
    def use(model):
        steps.train(model, steps=1)
        model.save_pretrained(tmp_path / "saved")
        return steps.weights(type(model).from_pretrained(tmp_path / "saved"))

    steps.assert_unchanged_by(offload, build, use)


@pytest.mark.parametrize("build", [zoo.gpt2, zoo.t5, zoo.llama])
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_generate(offload, build, options):
    def use(model):
        torch.manual_seed(0)
        output = model.eval().generate(
            zoo.batch(model)["input_ids"],
            max_new_tokens=4,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences, output.logits

    steps.assert_unchanged_by(offload, build, use)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer(offload, tmp_path, lora):
    def use(model):
        rows = torch.cat([zoo.batch(model, step)["input_ids"] for step in range(4)]).cpu()
        # Trainer drops the columns that the signature of `forward` does not name.
        data = [{"input_ids": row, "labels": row, "source": "unused"} for row in rows]
        arguments = steps.trainer_arguments(
            tmp_path / "trainer",
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=lora,
            learning_rate=1e-2,
            save_steps=2,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], steps.weights(model)

    steps.assert_unchanged_by(
        offload, lambda: zoo.with_lora(zoo.gpt2()) if lora else zoo.gpt2(), use
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiling_gives_right_results(offload, backend):
    def use(model):
        torch.compiler.reset()
        model.compile(backend=backend)
        return steps.evaluate_and_train(model)

    model = zoo.Stack()
    handle = offload(model, budget=BUDGET)
    torch.testing.assert_close(use(model), steps.evaluate_and_train(zoo.Stack().to(DEVICE)))
    assert 0 < handle.stats()["peak_device_bytes"] <= BUDGET


def test_compiling_a_transformer_gives_right_results(offload):
    torch.compiler.reset()
    model = zoo.gpt2()
    offload(model, budget=zoo.size(model) // 3)
    compiled, plain = torch.compile(model, backend="eager"), zoo.gpt2().to(DEVICE)
    for step in range(2):
        torch.testing.assert_close(steps.backward(compiled, step), steps.backward(plain, step))
    torch.testing.assert_close(steps.gradients(model), steps.gradients(plain))
