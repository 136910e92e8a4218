"""A Llama with random weights, in an ordinary training loop on batches of changing length."""

import random
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 16_000


def new_model(width: int, layers: int, device: str) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    with torch.device(device):
        return LlamaForCausalLM(config)


def train(model: Any, steps: int, rows: int, longest: int) -> list[float]:
    """Returns the losses. A batch's length is random, from an eighth of `longest` to all of it."""
    lengths, tokens = random.Random(0), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    losses = []
    for _ in range(steps):
        shape = rows, lengths.randint(longest // 8, longest)
        batch = torch.randint(VOCABULARY, shape, generator=tokens).to(model.device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def generate(model: Any, rows: int, prompt_length: int, new_tokens: int) -> None:
    prompt = torch.randint(VOCABULARY, (rows, prompt_length)).to(model.device)
    model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        pad_token_id=0,
    )
