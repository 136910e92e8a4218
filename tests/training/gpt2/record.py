"""Prints recorded.h: what PyTorch computes for the tiny GPT-2 of gpt2_test.cc.

It needs torch and transformers. The sizes and formulas here are also in fixture.cc.
"""

from importlib.metadata import version

import torch
import transformers

ROWS, LENGTH, VOCABULARY, STEPS = 4, 70, 4200, 10


def scramble(stream: int, count: int) -> torch.Tensor:
    """Integers from 0 to 65520 that look random."""
    index = torch.arange(count, dtype=torch.int64) + 977 * stream
    return (index * index % 65521 * 31421 + index * 6927 + stream) % 65521


def tokens(step: int, padded: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels. A few words recur, so that there is something to learn."""
    text = (scramble(1000 + step, ROWS * (LENGTH + 1)) % 60 * 71).view(ROWS, LENGTH + 1)
    inputs, labels = text[:, :-1].clone(), text[:, 1:].clone()
    for row in range(ROWS if padded else 0):
        inputs[row, LENGTH - 20 * row :] = 0
        labels[row, LENGTH - 20 * row :] = -1
    return inputs, labels


def record(name: str, depth: int = 1, padded: bool = False, bf16: bool = False) -> None:
    config = transformers.GPT2Config.from_dict(
        {"n_layer": 3, "n_head": 2, "n_embd": 20, "n_positions": 80, "vocab_size": VOCABULARY}
        | {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    names, weights = zip(*model.named_parameters(), strict=True)
    for index, weight in enumerate(weights):
        is_gain = weight.dim() == 1 and names[index].endswith("weight")
        values = (scramble(index, weight.numel()) - 32760) / 131072 + is_gain
        weight.data = values.view_as(weight)
    blocks = list(model.transformer.h)
    model.transformer.h = torch.nn.ModuleList([blocks[0], *[blocks[1]] * depth, blocks[2]])

    masters = [weight.detach().clone() for weight in weights]
    decays = [".h." in n and m.dim() == 2 for n, m in zip(names, masters, strict=True)]
    groups = [
        {"params": [master], "weight_decay": 0.1 * decay}
        for master, decay in zip(masters, decays, strict=True)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-8)

    print(f"\ninline constexpr Recording {name} = {{{{")
    for step in range(STEPS):
        for weight, master in zip(weights, masters, strict=True):
            weight.data = master.bfloat16().float() if bf16 else master.clone()
        inputs, labels = tokens(step, padded)
        logits = model(inputs).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=-1)
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        print(f"    {{{loss.item():.7f}, {norm.item():.7f}}},")
    print("}};")


def main() -> None:
    guard = "TIDEGATE_TESTS_TRAINING_GPT2_RECORDED_H_"
    versions = f"PyTorch {version('torch')} and transformers {version('transformers')}"
    print(f"// Printed by record.py, with {versions}.\n")
    print(f"#ifndef {guard}\n#define {guard}\n\n#include <array>\n\nnamespace tidegate::test {{\n")
    print("struct RecordedStep {\n  double loss;\n  double gradient_norm;\n};\n")
    print("using Recording = std::array<RecordedStep, 10>;")
    record("kPlainRun")
    record("kRunAtDepthThree", depth=3)
    record("kPaddedRun", padded=True)
    record("kBf16Run", bf16=True)
    print(f"\n}}  // namespace tidegate::test\n\n#endif  // {guard}")


if __name__ == "__main__":
    main()
