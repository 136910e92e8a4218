#!/usr/bin/env bash
# The `run` of dist/gpu-check/: checks Tidegate's CUDA backend on this machine's GPU.
set -uo pipefail

usage() {
  cat <<'END'
Usage: run [--stand-in] [--sanitizer[=TOOL]] [CHECK...]

Runs the named checks on cuda:0, or all of them. With no GPU it fails.

  conformance         The backend's test suite
  runtime             Graph capture, foreign streams, fork and exit, through the whole library
  stream              Streams a generated checkpoint, and compares every CRC with the host's
  replay              Checks a pattern in every block of a trace that crosses streams
  optimizer           Compares the bits of the AdamW and norm kernels with the host's
  train               Trains ten linear layers, resident and offloaded, and compares their bits.
                      It needs libcublas.so.13, about 3 GiB of device memory and 6 GiB on the host
  torch               Makes the pool PyTorch's allocator. It needs a PyTorch for CUDA in python3,
                      or in the interpreter that PYTHON names
  offload             Compares offloaded transformers models with resident ones, and times one
                      beside Accelerate. It needs that PyTorch, transformers and accelerate.
                      With --stand-in, PyTorch computes on the CPU
  thrust              Runs a Thrust scan with its memory in the pool
  bench               The benchmarks; BENCHMARK_FILTER and the like are passed on
  peers               The pool beside PyTorch's allocator, with and without expandable segments,
                      RMM's pool and cudaMallocAsync. It needs a driver for CUDA 13. It prints the
                      aims that are missed and does not fail for them; peers/peers takes options
  --stand-in          Use the bundled stand-ins for the driver and cuBLAS. Nothing runs on a GPU
  --sanitizer[=TOOL]  Run under compute-sanitizer from PATH; TOOL is memcheck by default

A check that cannot run says why. On a GPU that is a failure only if you named the check.
The checkpoint, a few hundred MiB, is written under TMPDIR (/var/tmp) and removed.
END
}

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
where="the GPU"
wrapper=()
checks=()
train_sizes=()
stand_in=false
CANNOT_RUN=77
for argument; do
  case $argument in
    conformance | runtime | stream | replay | optimizer | train | torch | offload | thrust | bench | \
      peers)
      checks+=("$argument")
      ;;
    --stand-in)
      export LD_LIBRARY_PATH=$here/stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
      where="the stand-in driver, not a GPU"
      stand_in=true
      train_sizes=(--width 512 --batch 4)
      ;;
    --sanitizer) wrapper=(compute-sanitizer --error-exitcode 1) ;;
    --sanitizer=*) wrapper=(compute-sanitizer --error-exitcode 1 --tool "${argument#*=}") ;;
    -h | --help) usage && exit ;;
    *) echo "run: unknown argument \"$argument\"" >&2 && usage >&2 && exit 2 ;;
  esac
done
named=${#checks[@]}
((named > 0)) ||
  checks=(conformance runtime stream replay optimizer train torch offload thrust bench peers)
if ((${#wrapper[@]} > 0)) && ! command -v compute-sanitizer >/dev/null; then
  echo "run: --sanitizer needs the CUDA Toolkit's compute-sanitizer on PATH" >&2
  exit 2
fi

scratch=$(mktemp -d "${TMPDIR:-/var/tmp}/tidegate-gpu-check.XXXXXX") || exit
trap 'rm -rf "$scratch"' EXIT

# Runs a bundled program on the GPU. Its output is shown, and kept in $scratch/output.
on_gpu() {
  "${wrapper[@]}" "$here/bin/$1" "${@:2}" | tee "$scratch/output"
}

# Prints the entries of "tensors", one a line, from a report on standard input.
checksums() {
  tr -d ' \n' | grep -o '"tensors":{[^}]\+}' | cut -d '{' -f 2 | tr ',}' '\n' | sort
}

run_suite() {
  on_gpu "$1" || return
  # A suite that skips everything still exits with 0.
  grep -q '^\[  PASSED  \] [1-9]' "$scratch/output" && return
  echo "run: every $1 test was skipped" >&2
  return 1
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
  checksums <"$scratch/output" | diff "$scratch/host" - || return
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

check_train() {
  on_gpu train_linear "${train_sizes[@]}"
}

# Runs a bundled script with the bundled package.
in_python() {
  local python=${PYTHON:-python3}
  if ! command -v "$python" >/dev/null; then
    echo "run: there is no $python. Set PYTHON to an interpreter that has PyTorch." >&2
    return "$CANNOT_RUN"
  fi
  PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} TIDEGATE_LIBRARY=$here/bin/libtidegate.so \
    TMPDIR=$scratch "${wrapper[@]}" "$python" -B "$here/python/$1" "${@:2}"
}

check_torch() {
  in_python torch_check.py "$here/bin/libtidegate.so"
}

check_offload() {
  if ! $stand_in; then
    in_python offload_check.py cuda:0
    return
  fi
  in_python offload_check.py cpu || return
  echo "run: it passes on the CPU, but PyTorch's CUDA kernels need NVIDIA's own driver" >&2
  return "$CANNOT_RUN"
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
  export TIDEGATE_BENCH_DEVICE=cuda:0 TIDEGATE_BENCH_TRACES=${TIDEGATE_BENCH_TRACES:-$here/peers/traces}
  # A benchmark that fails leaves the exit status at 0.
  on_gpu bench && grep -q '^BM_' "$scratch/output" && ! grep -q 'ERROR OCCURRED' "$scratch/output"
}

check_peers() {
  if $stand_in; then
    on_gpu ../peers/peers --stand-in --rounds=1
  else
    # Each turn starts a CUDA context, which is slow, and the search for a budget takes hundreds.
    on_gpu ../peers/peers --rounds=3 --rows=traces,live,random,threads,streams,reserved
  fi
}

# Test suites skip what they cannot open, so first make sure that there is a device.
printf 'id,lower,upper,size\n0,0,1,256\n' >"$scratch/probe.csv"
if ! "$here/bin/tidegate" replay "$scratch/probe.csv" --device cuda:0 >/dev/null; then
  echo "run: cannot use cuda:0. Use a machine with a GPU and its driver, or --stand-in." >&2
  exit 1
fi

failed=0
not_run=0
for check in "${checks[@]}"; do
  echo "=== $check"
  "check_$check"
  status=$?
  if ((status == 0)); then
    echo "=== $check passed"
  elif ((status == CANNOT_RUN)) && { $stand_in || ((named == 0)); }; then
    echo "=== $check COULD NOT RUN"
    not_run=$((not_run + 1))
  else
    echo "=== $check FAILED"
    failed=$((failed + 1))
  fi
done
echo "$((${#checks[@]} - failed - not_run)) passed, $failed failed, $not_run could not run, on $where"
((failed == 0))
