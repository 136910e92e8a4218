"""The device of this run of the tests. `./dev pytest` makes one run for each."""

import os

import torch

EMULATED = "TIDEGATE_EMULATED_GPU" in os.environ
DEVICE = torch.device("cuda:0" if EMULATED else "cpu")
