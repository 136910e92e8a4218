# shellcheck shell=bash
# ./dev stress pytorch: the wheel's prebuilt extensions, in the oldest and the newest PyTorch that
# it has one for. Each is installed from PyPI (about 6 GB), and removed afterwards.

# shellcheck source=scripts/wheel.sh
source "$ROOT/scripts/wheel.sh"
# shellcheck source=scripts/emulated_gpu.sh
source "$ROOT/scripts/emulated_gpu.sh"

# Makes the virtual environment $2, with the PyTorch release $1, the tests' packages and the wheel.
install_pytorch_release() {
  local packages
  echo "dev: installing PyTorch $1 in $2" >&2
  mapfile -t packages < <(grep -E '^(accelerate|bitsandbytes|numpy|peft|pytest|transformers)==' \
    "$ROOT/third_party/pytorch-cuda.txt")
  "$CACHE/wheel/bin/python" -I -m venv --without-pip "$2"
  "$CACHE/wheel/bin/python" -I -m pip --python "$2/bin/python" install --quiet --no-cache-dir \
    --no-compile --only-binary=:all: "torch==$1" "${packages[@]}" "$WHEEL"
}

# Runs the tests with the command $1 as Python, and pytest's other arguments. Nothing can be
# compiled, and nothing is cached.
test_without_compiler() (
  cd "$ROOT" || exit
  unset TIDEGATE_LIBRARY PYTHONPATH
  CXX=/nonexistent/c++ TIDEGATE_CACHE=$scratch/no-cache PYTHONDONTWRITEBYTECODE=1 \
    "$1" -m pytest tests/python/test_allocator*.py tests/python/test_{extension,operators,exports,handle}.py \
    "${@:2}"
)

# Runs them on an emulated GPU that is built for the virtual environment $1.
test_on_emulated_gpu() (
  CUDA_PYTORCH=$1 EMULATED_BUILDS=$1/emulated-gpu
  # shellcheck disable=SC2329 # ensure_emulated_gpu calls it, and must not install the usual one.
  ensure_cuda_pytorch() { :; }
  ensure_emulated_gpu
  # In a capture, the newest PyTorch's own allocator asks for what is not emulated.
  test_without_compiler emulated_python -k 'not [native'
)

check_pytorch_releases() {
  local oldest newest
  oldest=$(torch_releases | head -n 1) newest=$(torch_releases | tail -n 1)
  scratch=$(mktemp -d "$CACHE/stress-pytorch.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  wheel
  # With no GPU, the CUDA extension is only loaded, which resolves every symbol.
  install_pytorch_release "$oldest" "$scratch/oldest"
  test_without_compiler "$scratch/oldest/bin/python"
  rm -rf "$scratch/oldest"
  install_pytorch_release "$newest" "$scratch/newest"
  test_without_compiler "$scratch/newest/bin/python"
  # The emulated GPU is a runtime for CUDA 13, which the oldest release cannot use.
  test_on_emulated_gpu "$scratch/newest"
}
