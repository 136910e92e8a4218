"""The programs of examples/pytorch/, on tiny models."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import saved
import torch
import transformers
from devices import DEVICE
from PIL import Image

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


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def save_model(folder):
    """About 8 MiB."""
    return saved.llama(folder, intermediate_size=512, num_hidden_layers=8, tie_word_embeddings=True)


def complete(model, prompt, tokens):
    inputs = saved.tokenizer()(prompt, return_tensors="pt").to(DEVICE)
    return saved.tokenizer().decode(model.to(DEVICE).generate(**inputs, max_new_tokens=tokens)[0])


@pytest.mark.parametrize(
    "nf4", [False, pytest.param(True, marks=pytest.mark.cpu("its GPU kernels are not emulated"))]
)
def test_chat_answers_as_the_plain_model(run, nf4, tmp_path):
    save_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(tmp_path, quantization_config=config if nf4 else None)
    output = run("chat.py", tmp_path, "w3 w4", "--budget=512KiB", *["--nf4"] * nf4)
    answer = [word for word in complete(plain, "w3 w4", 32).split()[2:] if word != "w0"]
    assert output.splitlines()[0].split() == answer != []
    assert 0 < figures("at most", output)[0] <= 0.5


def test_serve_completes_each_prompt_as_the_plain_model(run, tmp_path):
    plain, prompts = save_model(tmp_path), ["w3 w4", "w9", "w7 w7 w8", "w20"]
    output = run("serve.py", tmp_path, *prompts, "--budget=1MiB")
    assert output.splitlines()[:-1] == [complete(plain, prompt, 16) for prompt in prompts]
    assert 0 < figures("at most", output)[0] <= 1


def test_text_to_image_draws_the_plain_image(run, tmp_path):
    saved.text_to_image().save_pretrained(tmp_path)
    plain, image = diffusers.DiffusionPipeline.from_pretrained(tmp_path), tmp_path / "image.png"
    generator = torch.Generator().manual_seed(0)
    expected = plain.to(DEVICE)("w3", num_inference_steps=3, generator=generator).images[0]
    output = run(
        "text_to_image.py", tmp_path, "w3", "--budget=2MiB", "--steps=3", "--output", image
    )
    assert Image.open(image).tobytes() == expected.tobytes()
    assert 0 < figures("at most", output)[0] <= 2


@pytest.mark.cpu("with two GPUs in sight, Trainer would use DataParallel")
def test_trainer_tunes_the_whole_model(tmp_path):
    model, text, tuned = tmp_path / "model", tmp_path / "text", tmp_path / "tuned"
    plain = save_model(model)
    text.write_text(" ".join(saved.WORDS[:32]))
    options = ["--total=24MiB", "--steps=4", f"--output={tuned}"]
    command = [sys.executable, EXAMPLES / "trainer.py", model, text, *options]
    output = subprocess.check_output(command, text=True, timeout=300)

    batch = torch.arange(32)[None]
    result = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    assert result(batch, labels=batch).loss < plain(batch, labels=batch).loss
    assert 0 < figures("at most", output)[0] <= 24


def test_lora_trains_an_adapter_for_the_checkpoint(run, tmp_path):
    model, text, adapter = tmp_path / "model", tmp_path / "text", tmp_path / "adapter"
    save_model(model)
    saved.edit_config(model, attention_dropout=0.0)
    plain, words = transformers.AutoModelForCausalLM.from_pretrained(model), saved.WORDS[:32]
    text.write_text(" ".join(words))
    checkpoint = (model / "model.safetensors").read_bytes()
    options = ["--budget=4MiB", "--steps=4", f"--tokens={len(words)}", f"--output={adapter}"]
    output = run("lora.py", model, text, *options)

    # A new adapter changes nothing, so the first loss is the checkpoint's own.
    batch = torch.arange(len(words))[None]
    before = plain(batch, labels=batch).loss.item()
    losses = figures("loss", output)
    assert abs(losses[0] - before) < 1e-3
    tuned = peft.PeftModel.from_pretrained(plain, adapter)
    assert tuned(batch, labels=batch).loss.item() < losses[-1] < losses[0]
    assert 0 < figures("at most", output)[0] <= 4
    assert (model / "model.safetensors").read_bytes() == checkpoint
