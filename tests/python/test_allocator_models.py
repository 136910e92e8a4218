"""Language models that load, generate and train on the pool, with the plain run's bits."""

import pytest
import tidegate.torch
import torch
from isolation import isolated

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate_and_train(name, device, folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, device_map=device.type, dtype=torch.float32
    )
    transformers.set_seed(0)
    rows = torch.randint(2, model.config.vocab_size, (6, 16))
    tokens = model.generate(rows[:1].to(device), max_new_tokens=8, do_sample=False).cpu()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=1,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    # Trainer would replicate the model over every visible GPU.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return tokens, losses, [parameter.detach().cpu() for parameter in model.parameters()]


def check_same_bits(name, device, folder):
    device = torch.device(device)
    tokens, losses, weights = generate_and_train(name, device, folder)
    (pool,) = tidegate.torch.install_allocator(devices=[device]).values()
    pool_tokens, pool_losses, pool_weights = generate_and_train(name, device, folder)
    assert torch.equal(pool_tokens, tokens) and pool_losses == losses and len(losses) == 3
    assert all(map(torch.equal, pool_weights, weights))
    # The gradients and the optimizer's two moments were in the pool.
    assert pool.stats()["peak_live_bytes"] > 3 * sum(weight.nbytes for weight in weights)


@isolated
def test_a_small_llama(device, tmp_path):
    import zoo

    zoo.llama().save_pretrained(tmp_path / "model")
    check_same_bits(tmp_path / "model", device, tmp_path)


@pytest.mark.pretrained
@isolated
def test_a_pretrained_model(device, tmp_path):
    check_same_bits(PRETRAINED, device, tmp_path)
