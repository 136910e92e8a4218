"""The programs of examples/pytorch/, on tiny models."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/pytorch"


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label} ([\d.]+)", output)]


@pytest.mark.cpu("on a GPU the example needs NCCL, which is not emulated")
def test_data_parallel_trains_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    example = [EXAMPLES / "data_parallel.py", "--budget=4MiB", "--layers=8", "--steps=4"]
    output = subprocess.check_output(
        torchrun + loopback + example,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        timeout=300,
    )

    losses, peaks = figures("loss", output), figures("at most", output)
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert len(peaks) == 2 and all(0 < peak <= 4 for peak in peaks)


def test_lora_trains_an_adapter_for_the_checkpoint(tmp_path, monkeypatch, capsys):
    words = [f"w{i}" for i in range(32)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    plain = transformers.LlamaForCausalLM(config).eval()
    model, text, adapter = tmp_path / "model", tmp_path / "text", tmp_path / "adapter"
    plain.save_pretrained(model)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    text.write_text(" ".join(words))
    checkpoint = (model / "model.safetensors").read_bytes()

    options = ["--budget=4MiB", "--steps=4", f"--tokens={len(words)}", f"--output={adapter}"]
    monkeypatch.setattr(sys, "argv", ["lora.py", str(model), str(text), *options])
    runpy.run_path(str(EXAMPLES / "lora.py"), run_name="__main__")
    output = capsys.readouterr().out

    # A new adapter changes nothing, so the first loss is the checkpoint's own.
    batch = torch.arange(len(words))[None]
    before = plain(batch, labels=batch).loss.item()
    losses = figures("loss", output)
    assert abs(losses[0] - before) < 1e-3
    tuned = peft.PeftModel.from_pretrained(plain, adapter)
    assert tuned(batch, labels=batch).loss.item() < losses[-1] < losses[0]
    assert 0 < figures("at most", output)[0] <= 4
    assert (model / "model.safetensors").read_bytes() == checkpoint
