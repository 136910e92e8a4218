"""Keeps the step of any optimizer from holding all of a large model's weights in memory.

What is written to a home normally stays in memory until the weight is next used, and a step writes
every weight. If those would not fit, the homes write through to the spill file during the step.
"""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tidegate._c import api
from tidegate.torch._adamw import AdamW
from tidegate.torch._homes import available_memory, home_of


def bound_optimizer_steps(streamed_bytes: int) -> None:
    """The hook runs for every optimizer in the process, so a small model does not install it."""
    if 4 * streamed_bytes > available_memory():
        _install()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if isinstance(optimizer, AdamW):
        return  # It puts each weight away as soon as that is updated.
    sizes = {
        home: parameter.untyped_storage().nbytes()
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None and (home := home_of(parameter)) and home.take_writes
    }
    if sizes and 2 * sum(sizes.values()) > available_memory():
        for home in sizes:
            api.tg_home_expect_writes(home)
