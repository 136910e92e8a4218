"""Prints adamw_recorded.h, from PyTorch. Pass the output through clang-format."""

import torch

COUNT = 19
STEPS = 5
# beta1, beta2, epsilon, weight decay, the most that the norm may be
SETTINGS = [
    (0.9, 0.95, 1e-8, 0.1, 1.0),
    (0.3, 0.999, 1e-3, 0.0, 0.0),
    (0.0, 0.0, 1e-6, 0.5, 5.0),
]


def braces(items):
    return "{" + ", ".join(items) + "}"


def floats(tensor):
    return braces(f"{value:.8e}f" for value in tensor.tolist())


def wave(turn):
    """As Wave() in adamw_test.cc."""
    return ((torch.arange(COUNT) * 37 + turn * 11) % 41 - 20) * (turn + 1) / 64


def record(beta1, beta2, epsilon, decay, max_norm):
    weights = torch.nn.Parameter(wave(0))
    optimizer = torch.optim.AdamW([weights], betas=(beta1, beta2), eps=epsilon, weight_decay=decay)
    norms = []
    for step in range(1, STEPS + 1):
        weights.grad = wave(step)
        norms.append(torch.nn.utils.clip_grad_norm_([weights], max_norm or torch.inf))
        optimizer.param_groups[0]["lr"] = 0.01 * step
        optimizer.step()
    state = optimizer.state[weights]
    results = torch.stack(norms), weights, state["exp_avg"], state["exp_avg_sq"]
    return braces([*map(str, (beta1, beta2, epsilon, decay, max_norm)), *map(floats, results)])


print(f"""// Written by record_adamw.py, with PyTorch {torch.__version__}.

#ifndef TIDEGATE_TESTS_TRAINING_ADAMW_RECORDED_H_
#define TIDEGATE_TESTS_TRAINING_ADAMW_RECORDED_H_

#include <array>

namespace tidegate::test {{

struct RecordedAdamW {{
  double beta1, beta2, epsilon, weight_decay, max_norm;
  std::array<float, {STEPS}> norms;
  std::array<float, {COUNT}> weights, first_moment, second_moment;
}};

inline constexpr RecordedAdamW kRecordedAdamW[] = {braces(record(*row) for row in SETTINGS)};

}}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TRAINING_ADAMW_RECORDED_H_""")
