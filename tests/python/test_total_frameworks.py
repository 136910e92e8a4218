"""Trainers train, save and resume under a total, with no other change to the script."""

import functools

import pytest
import torch
from devices import DEVICE
from isolation import isolated
from totals import MIB, Net, assert_equal, bits, offload, tokens

TOTAL = 20 * MIB


def llama():
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=4, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config)


def with_trl(folder, place, resume):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.models.WordLevel({str(number): number for number in range(512)}, "2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = [tokens(row, 24 + 4 * (row % 5)).tolist() for row in range(16)]
    arguments = trl.SFTConfig(
        str(folder),
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=False,
        use_cpu=DEVICE.type == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    place(model := llama())
    data = datasets.Dataset.from_dict({"input_ids": rows})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2") if resume else None)
    return bits(model.state_dict())


def with_lightning(folder, place, resume):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(depth=8)

        def training_step(self, batch, _):
            torch.manual_seed(self.global_step)
            return torch.nn.functional.cross_entropy(self.net(batch), batch.roll(1))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    place(task := Task())
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=2,
        callbacks=[saver],
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader([tokens(row).cpu() for row in range(2)], batch_size=None)
    trainer.fit(task, data, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return bits(task.state_dict())


@pytest.mark.parametrize("script", ["with_trl", "with_lightning"])
@isolated
def test_a_trainer_trains_saves_and_resumes(script, tmp_path):
    run, handles = globals()[script], []
    expected = run(tmp_path / "plain", lambda model: None, resume=False)
    under_a_total = functools.partial(
        run, tmp_path / "total", lambda model: handles.append(offload(model, TOTAL))
    )
    assert_equal(under_a_total(resume=False), expected)
    assert_equal(under_a_total(resume=True), expected)
    stats = handles[-1].stats()
    assert stats["peak_total_bytes"] <= TOTAL < stats["kinds"]["optimizer"]["loaded_bytes"]
