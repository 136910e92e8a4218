"""What changes from step to step: the learning rate, and the depth of a recurrent model."""

import operator

import torch

from tidegate._c import api


def count(name: str, value: int, least: int = 0, bits: int = 64) -> int:
    """A whole number for C, which ctypes would otherwise cut down to its bits."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value < 1 << (bits - 1):
        raise ValueError(f"{name} is {value}, but must be at least {least} and below 2^{bits - 1}")
    return operator.index(value)


class WarmupCosine(torch.optim.lr_scheduler.LRScheduler):
    """Rises in a line to each group's rate, then falls along half a cosine to `min_lr_ratio` of it.

    The top is at the last step of the warm-up, and the bottom at `lr_decay_steps`, by default
    `max_steps`. Call `step()` after each of the optimizer's.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        max_steps: int,
        warmup_steps: int = 0,
        *,
        min_lr_ratio: float = 0.0,
        lr_decay_steps: int | None = None,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= min_lr_ratio <= 1:
            raise ValueError(f"min_lr_ratio is {min_lr_ratio}, but must be from 0 to 1")
        self.max_steps = count("max_steps", max_steps, 1)
        self.warmup_steps = count("warmup_steps", warmup_steps)
        self.lr_decay_steps = count("lr_decay_steps", lr_decay_steps or 0)
        self.min_lr_ratio = float(min_lr_ratio)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        steps = self.last_epoch, self.max_steps, self.warmup_steps, self.lr_decay_steps
        factor: float = api.tg_learning_rate_factor(*steps, self.min_lr_ratio)
        return [base * factor for base in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        """Also sets the optimizer's rates, so the two may be built and loaded in any order."""
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def recurrent_depth(step: int, target: int, *, start: int | None = None, ramp: int = 0) -> int:
    """Goes in a line from `start` at step 0 to `target` at step `ramp`, and stays there.

    Halves round to even. It is always the target if there is no start below it.
    """
    target = count("target", target, 1)
    first = target if start is None else count("start", start, 1)
    return int(api.tg_recurrent_depth(count("step", step), target, first, count("ramp", ramp)))
