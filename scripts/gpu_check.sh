# shellcheck shell=bash
# ./dev gpu-check: a folder that runs the GPU checks on a machine with no toolchain.

# shellcheck source=scripts/peers.sh
source "$ROOT/scripts/peers.sh"

# From a place in the bundle to its target.
declare -A GPU_CHECK_FILES=(
  [bin/bench]=//bench:bench
  [bin/conformance]=//tests/device:cuda_driver_test
  [bin/libtidegate.so]=//embed:libtidegate.so
  [bin/make_checkpoint]=//examples:make_checkpoint
  [bin/optimizer]=//tests/training:optimizer_test
  [bin/runtime]=//tests/cuda:runtime_test
  [bin/thrust_scan]=//examples/embed:thrust_scan
  [bin/tidegate]=//tools:tidegate
  [bin/train_linear]=//examples/cublas:train_linear
  [stand-in/libcublas.so.13]=//tests/fake_cuda:libcublas.so.13
  [stand-in/libcuda.so.1]=//tests/fake_cuda:libcuda.so.1
)
GPU_CHECK_LIMIT_MIB=50

# PyTorch needs a newer C++ runtime than the other checks may have, so the peers get their own lib/.
bundle_peers() {
  gather_peers "$1"
  mkdir "$1/lib"
  mv "$1"/lib*.so* "$1/lib"
  bundle_libraries "$1/lib" "$1"/{peers,*.so}
  check_stands_alone "$1" "$1"/{peers,*.so}
}

bundle_gpu_check() {
  local bundle=$ROOT/dist/gpu-check draft=$ROOT/dist/gpu-check.draft place size
  build "${GPU_CHECK_FILES[@]}"
  rm -rf "$bundle" "$draft"
  mkdir -p "$draft"/{bin,stand-in}

  for place in "${!GPU_CHECK_FILES[@]}"; do
    install "$(built "${GPU_CHECK_FILES[$place]}")" "$draft/$place"
  done
  bundle_libraries "$draft/lib" "$draft"/*/*
  check_stands_alone "$draft" "$draft"/{bin,stand-in}/*
  bundle_peers "$draft/peers"
  install "$ROOT/scripts/gpu_check_run.sh" "$draft/run"
  install -D --mode=644 --target-directory="$draft/python" \
    "$ROOT"/tests/{embed/adapters/torch_check.py,cuda/offload_check.py}
  (cd "$ROOT/embed/python" && find tidegate -name '*.py' -exec cp --parents -t "$draft/python" {} +)

  size=$(du --summarize --apparent-size --block-size=1M "$draft" | cut -f1)
  ((size < GPU_CHECK_LIMIT_MIB)) || die "$draft has $size MiB; the limit is $GPU_CHECK_LIMIT_MIB."
  mv "$draft" "$bundle"
  echo "$bundle has $size MiB. Copy it to a machine with a GPU, and start its \`run\` there."
}
