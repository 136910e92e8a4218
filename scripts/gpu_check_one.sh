#!/usr/bin/env bash
# The bin/check of dist/gpu-check/: one check, which `run` starts under a time limit.
#
# Usage: check NAME SCRATCH STAND_IN SLOWER [WRAPPER...]
#
# It leaves its output in SCRATCH/log, and any figures in SCRATCH/figures, as JSON. STAND_IN is true
# or false. SLOWER multiplies time limits. WRAPPER is a command to run the programs under.
set -uo pipefail

here=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
scratch=$2
stand_in=$3
slower=$4
wrapper=("${@:5}")
python=${PYTHON:-python3}
figures=$scratch/figures
CANNOT_RUN=77
export PYTHONDONTWRITEBYTECODE=1

jq() {
  "$here/bin/jq" "$@"
}

# Runs a bundled program on the GPU. Its output is shown, and kept in $scratch/output.
on_gpu() {
  local -x LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}
  # Python does not get this, since NVIDIA's libraries in PyTorch cannot start on the stand-in.
  if $stand_in; then LD_LIBRARY_PATH=$here/stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}; fi
  "${wrapper[@]}" "$here/bin/$1" "${@:2}" | tee "$scratch/output"
}

# Prints the JSON in that output, to which compute-sanitizer adds lines of its own.
report() {
  grep -v '^=====' "$scratch/output"
}

# Prints the CRC of each tensor, one a line, from a report on standard input.
checksums() {
  jq --exit-status --raw-output '.tensors | to_entries[] | "\(.key) \(.value)"' | sort
}

run_suite() {
  on_gpu "$1" || return
  # A suite that skips everything still exits with 0.
  grep -q '^\[  PASSED  \] [1-9]' "$scratch/output" && return
  echo "run: every $1 test was skipped" >&2
  return 1
}

# Test suites skip what they cannot open, so `run` first asks this whether there is a device.
check_device() {
  printf 'id,lower,upper,size\n0,0,1,256\n' >"$scratch/probe.csv"
  on_gpu tidegate replay "$scratch/probe.csv" --device cuda:0 >/dev/null
}

check_conformance() {
  run_suite conformance
}

check_runtime() {
  TIDEGATE_TEST_DRIVER=libcuda.so.1 run_suite runtime
}

check_stream() {
  local budget stream
  "$here/bin/make_checkpoint" "$scratch" || return
  budget=$(($(stat --format=%s "$scratch/model.safetensors") / 4))
  stream=(stream "$scratch" --budget "$budget" --json)
  "$here/bin/tidegate" "${stream[@]}" --device host | checksums >"$scratch/host" || return
  if ! on_gpu tidegate "${stream[@]}" --device cuda:0 >/dev/null; then
    cat "$scratch/output"
    return 1
  fi
  report | checksums | diff "$scratch/host" - || return
  report | jq 'del(.tensors, .verdict)' >"$figures"
  echo "All $(grep -c . "$scratch/host") CRCs on cuda:0 equal the host's."
}

check_replay() {
  local i
  {
    echo id,lower,upper,size,stream,used_on
    for ((i = 0; i < 1000; ++i)); do
      echo "$i,$i,$((i + 1 + i % 7)),$((i * 7919 % 1000000)),$((i % 3)),$((i % 4))"
    done
  } >"$scratch/streams.csv"
  on_gpu tidegate replay "$scratch/streams.csv" --verify --budget 8MiB --device cuda:0
}

check_optimizer() {
  TIDEGATE_TEST_DRIVER=libcuda.so.1 GTEST_FILTER='*/Cuda' run_suite optimizer
}

# Prints the folders in which pip has put NVIDIA's libraries for the interpreter, as a search path.
pip_libraries() {
  "$python" -c '
import glob, sys
print(*(found for root in sys.path for found in glob.glob(f"{root}/nvidia/*/lib")), sep=":")'
}

check_train() {
  local folders
  if $stand_in; then
    on_gpu train_linear --width 512 --batch 4
    return
  fi
  if folders=$(pip_libraries 2>/dev/null) && [[ -n $folders ]]; then
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folders
  fi
  # This asks the loader itself, so it searches wherever the program will.
  if [[ $(LD_PRELOAD=libcublas.so.13 env true 2>&1) == *"cannot be preloaded"* ]]; then
    echo "run: there is no libcublas.so.13. Set PYTHON to one that has PyTorch for CUDA 13." >&2
    return "$CANNOT_RUN"
  fi
  on_gpu train_linear
}

# Runs a bundled script with the bundled package.
in_python() {
  PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} TMPDIR=$scratch \
    env -u TIDEGATE_LIBRARY "${wrapper[@]}" "$python" -u "$here/python/$1" "${@:2}"
}

# Fails with $CANNOT_RUN unless the interpreter has these modules.
need_modules() {
  local module
  for module; do
    "$python" -c "import importlib.util as u; exit(not u.find_spec('$module'))" && continue
    echo "run: $python has no $module. Set PYTHON to an interpreter that has." >&2
    return "$CANNOT_RUN"
  done
}

need_cuda_pytorch() {
  need_modules torch || return
  "$python" -c 'import torch; exit(not torch.cuda.is_available())' && return
  echo "run: the PyTorch of $python finds no GPU. Set PYTHON to one that is built for CUDA." >&2
  return "$CANNOT_RUN"
}

check_torch() {
  need_modules torch || return
  if $stand_in; then export CUDA_VISIBLE_DEVICES=; fi
  in_python torch_check.py --json="$figures" --limit=$((70 * slower))
}

check_shared() {
  need_modules torch cupy numba_cuda || return
  if $stand_in; then
    echo "run: CuPy and Numba need NVIDIA's own driver, or the emulated GPU of a checkout" >&2
    return "$CANNOT_RUN"
  fi
  need_cuda_pytorch || return
  in_python shared_pool_check.py --json="$figures"
}

check_empty() {
  if $stand_in; then
    need_modules torch nvidia.cu13 || return
    # PyTorch starts on the peer benchmark's stand-in, which is the CUDA runtime too.
    export LD_PRELOAD="$here/peers/stand-in/libcudart.so.13 $here/peers/stand-in/libcuda.so.1"
  fi
  need_cuda_pytorch || return
  in_python torch_empty.py --json="$figures" --processes=1 --rounds=9
}

check_model() {
  if $stand_in; then
    echo "run: PyTorch's CUDA kernels need NVIDIA's own driver" >&2
    return "$CANNOT_RUN"
  fi
  need_modules transformers && need_cuda_pytorch || return
  in_python gpu_model.py --json="$figures"
}

check_offload() {
  need_modules torch transformers || return
  in_python offload_check.py "$($stand_in && echo cpu || echo cuda:0)"
}

check_speed() {
  local options=(--device=cuda:0 --rounds=3)
  need_modules torch transformers accelerate peft || return
  if $stand_in; then
    options=(--device=cpu --rounds=1 --layers=8 --heads=2 --vocabulary=512)
  else
    need_cuda_pytorch || return
  fi
  in_python offload_vs_accelerate.py "${options[@]}" --json | tee "$figures"
}

check_total() {
  local options=(--device=cuda:0 --rows=llama-1b)
  need_modules torch transformers || return
  if $stand_in; then
    options=(--device=cpu --rows=tiny --rounds=1)
  else
    need_cuda_pytorch || return
  fi
  in_python total_budget.py "${options[@]}" --json | tee "$figures"
}

check_kernels() {
  if $stand_in; then export TIDEGATE_BENCH_VALUES=$((1 << 18)); fi
  BENCHMARK_FILTER='^BM_Kernel' check_bench
}

check_thrust() {
  if ! $stand_in; then
    on_gpu thrust_scan
    return
  fi
  # The program runs until Thrust starts the CUDA runtime, which the stand-in turns away.
  (ulimit -c 0 && on_gpu thrust_scan) 2>"$scratch/errors" && return
  if ! grep -q 'misuse in cuGetProcAddress' "$scratch/errors"; then
    cat "$scratch/errors" >&2
    return 1
  fi
  echo "run: the program starts, but Thrust's kernels need NVIDIA's own driver" >&2
  return "$CANNOT_RUN"
}

check_bench() {
  export TIDEGATE_BENCH_DEVICE=cuda:0
  export TIDEGATE_BENCH_TRACES=${TIDEGATE_BENCH_TRACES:-$here/peers/traces}
  # These are the benchmarks that reach the driver, and are quick.
  local quick='^BM_(MutexPair|Mark|WaitElided|DeferredRelease|AllocateFree|ReleaseLatency/default/)'
  BENCHMARK_FILTER=${BENCHMARK_FILTER:-$quick} on_gpu bench --benchmark_out="$scratch/bench.json" ||
    return
  # This leaves each benchmark's time and its counters.
  jq '.benchmarks | INDEX(.name) | map_values(
        del(.family_index, .per_family_instance_index, .repetitions, .repetition_index, .threads,
            .iterations, .cpu_time, .name, .run_name, .run_type))' "$scratch/bench.json" >"$figures"
  # A benchmark that fails leaves the exit status at 0.
  jq --exit-status 'length > 0 and all(.[]; .error_occurred | not)' "$figures" >/dev/null
}

check_peers() {
  local options=(--rows="traces,reserved,streams" --rounds=3 --json)
  if $stand_in; then options+=(--stand-in --keep-processes); fi
  on_gpu ../peers/peers "${options[@]}" >/dev/null || return
  report | jq '{versions, processor} +
    ([.tables[] | {(.title): (.rows | INDEX(.name) | map_values(.figures + .ratios))}] | add)' \
    >"$figures" || return
  jq --raw-output 'to_entries[] | select(.value | objects) | .key, (.value | to_entries[] |
    "  \(.key): \(.value | map_values(. * 100 | round / 100))")' "$figures"
}

"check_$1" 2>&1 | tee "$scratch/log"
