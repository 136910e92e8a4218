"""Operators that PyTorch uses on a GPU and that no CPU kernel can stand in for.

Each is written here in terms of others, which are then queued as usual.
"""

import torch


def _dropout(x, p, train):
    """The CPU's kernel takes no generator, so it could not follow the device's."""
    if train is not None and not train:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


def _rms_norm_backward(*arguments):
    return torch._decomp.decompositions._fused_rms_norm_backward(*arguments)


def _histogram(x, bins=100, min=0, max=0):
    """CUDA's kernel takes integers too, as transformers' mixtures of experts give it."""
    real = x if x.is_floating_point() else x.double()
    return torch.histc(real, bins, min, max, out=real.new_empty(bins)).to(x.dtype)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _sigmoid_slope(y):
    return y * (1 - y)


def _lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    """The third result is a workspace, which only the backward function below reads."""
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    i, f, g, o = gates.chunk(4, dim=1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], dim=1)


def _lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, dim=1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    squashed = cy.tanh()
    grad_c = grad_hy * o * (1 - squashed * squashed)
    if grad_cy is not None:
        grad_c = grad_c + grad_cy
    grad_i, grad_f = grad_c * g * _sigmoid_slope(i), grad_c * cx * _sigmoid_slope(f)
    grad_g, grad_o = grad_c * i * (1 - g * g), grad_hy * squashed * _sigmoid_slope(o)
    grad_gates = torch.cat([grad_i, grad_f, grad_g, grad_o], dim=1)
    return grad_gates, grad_c * f, grad_gates.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], dim=1)


def _gru_cell_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hidden_n = workspace.chunk(5, dim=1)
    grad_n = grad_hy * (1 - z) * (1 - n * n)
    grad_r, grad_z = grad_n * hidden_n * _sigmoid_slope(r), grad_hy * (hx - n) * _sigmoid_slope(z)
    grad_input = torch.cat([grad_r, grad_z, grad_n], dim=1)
    grad_hidden = torch.cat([grad_r, grad_z, grad_n * r], dim=1)
    biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_input, grad_hidden, grad_hy * z, *biases


KERNELS = {
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "histc": _histogram,
    "native_dropout": _dropout,
}
