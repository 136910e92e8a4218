#!/usr/bin/env bash
# Runs the cuBLAS example over the stand-in driver and the stand-in cuBLAS, with the race checker on.
set -euo pipefail

export LD_LIBRARY_PATH=$PWD/tests/fake_cuda TIDEGATE_CHECK=1
examples/cublas/train_linear --width 512 --batch 4 | grep 'All 2621440 weights have the same bits'
