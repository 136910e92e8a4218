"""The library's AdamW as a PyTorch optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import torch

from tidegate._abi import tg_adamw_update
from tidegate.torch import _adamw_pass
from tidegate.torch._early_norms import EarlyNorms
from tidegate.torch._host_memory import FreedMemory
from tidegate.torch._pager import is_paged, zeros_beside

_MOMENTS = "exp_avg", "exp_avg_sq"
#: The fp32 weights of a 16-bit parameter, which would round most updates away.
_MASTER = "master"
_ARRAYS = *_MOMENTS, _MASTER


def _check_parameter(name: str, parameter: torch.Tensor) -> None:
    if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        what = f"is {parameter.dtype}"
    elif parameter.device.type not in ("cpu", "cuda"):
        what = f"is on {parameter.device}"
    elif type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"is a {type(parameter).__name__}"
    elif any(t is not None and t.layout != torch.strided for t in (parameter, parameter.grad)):
        what = "or its gradient is sparse"
    else:
        return
    raise TypeError(
        f"{name} {what}. This AdamW takes plain, dense fp32, bf16 and fp16 tensors on the CPU or "
        "CUDA: give this one to an optimizer of torch.optim."
    )


def _check_state(name: str, parameter: torch.Tensor, state: dict[str, Any]) -> None:
    if missing := [key for key in ("step", *_MOMENTS) if key not in state]:
        raise ValueError(f"the state of {name} is not AdamW's: it has no {missing[0]}")
    if not 0 <= float(state["step"]) < 1 << 62:
        raise ValueError(f"the step of {name} cannot be {float(state['step'])}")
    for key in _ARRAYS:
        if key in state and state[key].shape != parameter.shape:
            raise ValueError(
                f"{name} has the shape {tuple(parameter.shape)}, but its {key} has "
                f"{tuple(state[key].shape)}"
            )


def _is_beside(parameter: torch.Tensor, array: torch.Tensor) -> bool:
    at_home_alike = is_paged(array) == is_paged(parameter)
    return array.device == parameter.device and array.dtype == torch.float32 and at_home_alike


def _copy_beside(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return zeros_beside(parameter, torch.float32).copy_(values.detach())


def _in_memory_order(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if the tensor is laid out like the parameter."""
    return tensor.permute(sorted(range(parameter.dim()), key=lambda d: -parameter.stride(d)))


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    return _in_memory_order(parameter.grad, parameter)


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.float().contiguous()


def _sum_of_squares(parameter: torch.Tensor) -> float:
    with torch.no_grad():
        return _adamw_pass.sums_of_squares([_gradient(parameter)], _dense)[0]


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` in one pass over memory, with clipping inside it.

    With `max_grad_norm`, gradients count as `clip_grad_norm_` would leave them, but `.grad` is not
    changed. The state of an offloaded parameter lives where that parameter does.
    """

    #: The norm of all gradients at the last step, before clipping.
    grad_norm: float | None = None
    _early_norms: EarlyNorms | None = None

    def __init__(
        self,
        params: Iterable[torch.Tensor]
        | Iterable[dict[str, Any]]
        | Iterable[tuple[str, torch.Tensor]],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._settings({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates the parameters that have a gradient.

        If one of those is not finite, it raises FloatingPointError and changes nothing.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        settings = [self._settings(group) for group in self.param_groups]
        work = [(name, p, settings[group]) for name, p, group in self._all() if p.grad is not None]
        for name, parameter, _ in work:
            _check_parameter(name, parameter)
            if state := self.state.get(parameter):
                _check_state(name, parameter, state)
        freed = FreedMemory()
        with torch.no_grad():
            self._measure([(name, parameter) for name, parameter, _ in work])
            # Before any update, so that running out of memory for the state loses nothing.
            for _, parameter, _ in work:
                self._prepare(parameter)
            in_place = []
            for _, parameter, setting in work:
                setting.gradient_norm = self.grad_norm
                update = self._update_of(parameter, setting)
                if all(t.is_contiguous() and t.dtype == parameter.dtype for t in update.tensors):
                    in_place.append(update)
                    continue
                self._update_through_copies(parameter, update)
                if parameter.is_cpu and is_paged(parameter):
                    freed.add(parameter.nbytes)
            _adamw_pass.update(in_place, may_defer=True)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or `torch.optim.AdamW`'s. If it does not fit, nothing changes."""
        loaded: dict[torch.Tensor, dict[str, Any]] = {}

        # PyTorch would cast the state to the parameter's type, and keep it in ordinary memory.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups = given["param_groups"]
            for group in groups:
                self._settings(group)
            # Otherwise PyTorch is about to refuse it.
            if [len(g["params"]) for g in groups] == [len(g["params"]) for g in self.param_groups]:
                keys = (key for group in groups for key in group["params"])
                for key, (name, parameter, _) in zip(keys, self._all(), strict=True):
                    if state := given["state"].get(key):
                        _check_state(name, parameter, state)
                        arrays = {
                            k: _copy_beside(parameter, state[k]) for k in _ARRAYS if k in state
                        }
                        loaded[parameter] = {"step": _step_count(state["step"]), **arrays}
            return {**given, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def _all(self) -> Iterator[tuple[str, torch.Tensor, int]]:
        """Each parameter, after a name for errors and before the place of its group."""
        for g, group in enumerate(self.param_groups):
            names = group.get("param_names")
            for i, parameter in enumerate(group["params"]):
                yield f"parameter {repr(names[i]) if names else f'{i} of group {g}'}", parameter, g

    def _settings(self, group: dict[str, Any]) -> tg_adamw_update:
        for option in "amsgrad", "maximize", "differentiable":
            if group.get(option):
                raise ValueError(f"a group asks for {option}, which this AdamW does not have")
        if missing := [key for key in ("lr", "betas", "eps", "weight_decay") if key not in group]:
            raise ValueError(f"a group is not AdamW's: it has no {missing[0]}")
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            raise ValueError("a group is Adam's, whose weight decay is not AdamW's")
        if self.max_grad_norm is not None and not self.max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm is {self.max_grad_norm}, but must be at least 0")
        beta1, beta2 = group["betas"]
        settings = tg_adamw_update(
            learning_rate=float(group["lr"]),
            beta1=float(beta1),
            beta2=float(beta2),
            epsilon=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            step=1,
            max_gradient_norm=0 if self.max_grad_norm in (None, math.inf) else self.max_grad_norm,
        )
        _adamw_pass.check(settings)
        return settings

    def _measure(self, parameters: list[tuple[str, torch.Tensor]]) -> None:
        if self._early_norms is None:
            self._early_norms = EarlyNorms(self, _sum_of_squares)
        by_id = self._early_norms.take([parameter for _, parameter in parameters])
        others = [parameter for _, parameter in parameters if id(parameter) not in by_id]
        late = _adamw_pass.sums_of_squares(list(map(_gradient, others)), _dense)
        by_id.update(zip(map(id, others), late, strict=True))
        sums = [by_id[id(parameter)] for _, parameter in parameters]
        self.grad_norm = math.sqrt(math.fsum(sums))
        for (name, _), value in zip(parameters, sums, strict=True):
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"the gradient of {name} is not finite, so nothing was updated"
                )

    def _prepare(self, parameter: torch.Tensor) -> None:
        """Makes its state, or brings that along if it has been moved, offloaded or cast."""
        state = self.state.get(parameter) or {
            "step": _step_count(0),
            **{key: zeros_beside(parameter, torch.float32) for key in _MOMENTS},
        }
        self.state[parameter] = state
        step = state["step"]
        if not (isinstance(step, torch.Tensor) and step.is_cpu and step.dtype == torch.float32):
            state["step"] = _step_count(step)
        if parameter.dtype == torch.float32:
            state.pop(_MASTER, None)
        elif _MASTER not in state:
            # The update fills it in, as it does after any other change to the parameter.
            state[_MASTER] = zeros_beside(parameter, torch.float32)
        for key in _ARRAYS:
            if key in state and not _is_beside(parameter, state[key]):
                state[key] = _copy_beside(parameter, state[key])

    def _update_of(self, parameter: torch.Tensor, settings: tg_adamw_update) -> _adamw_pass.Update:
        """Its tensors count as changed from here on."""
        state = self.state[parameter]
        kept = [state.get(_MASTER, parameter), *(state[key] for key in _MOMENTS)]
        torch.autograd.graph.increment_version(kept)
        weights, *moments = (_in_memory_order(tensor, parameter) for tensor in kept)
        return _adamw_pass.Update(
            settings, state["step"], (weights, _gradient(parameter), *moments)
        )

    def _update_through_copies(self, parameter: torch.Tensor, update: _adamw_pass.Update) -> None:
        """For a 16-bit parameter, or one that is laid out unlike its gradient or its state."""
        master = self.state[parameter].get(_MASTER)
        if master is not None:
            # What was written to the parameter since the last step wins.
            torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
        gradient = update.tensors[1]
        dense = tuple(map(_dense, update.tensors))
        _adamw_pass.update([update._replace(tensors=dense)], may_defer=False)
        for view, result in zip(update.tensors, dense, strict=True):
            if result is not view and view is not gradient:
                view.copy_(result)
        if master is not None:
            parameter.copy_(master)


def _step_count(step: float | torch.Tensor) -> torch.Tensor:
    """As PyTorch keeps it."""
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
