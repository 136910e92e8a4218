# shellcheck shell=bash
# ./dev pytest: runs tests/python on the CPU and on the emulated GPU, on the checkout's package or
# with --wheel on the installed wheel.

# shellcheck source=scripts/wheel.sh
source "$ROOT/scripts/wheel.sh"
# shellcheck source=scripts/emulated_gpu.sh
source "$ROOT/scripts/emulated_gpu.sh"

# pytest's exit statuses.
PYTEST_INTERRUPTED=2
PYTEST_NO_TESTS=5

# Runs Python with these arguments, and with PyTorch for the CPU or the user's own.
cpu_python() {
  if [[ -n ${PYTHON:-} ]]; then
    "$PYTHON" "$@"
  else
    PYTHONNOUSERSITE=1 "$CACHE/pytorch/bin/python" "$@"
  fi
}

prepare_device() {
  local python
  if [[ $1 == emulated ]]; then
    ensure_emulated_gpu
    ensure_array_libraries
  elif [[ $1 != cpu ]]; then
    die "--device is \"$1\"; it must be cpu or emulated."
  elif [[ -n ${PYTHON:-} ]]; then
    python=$(type -P "$PYTHON") || die "PYTHON is \"$PYTHON\", which is no program."
    # A virtual environment's interpreter is a link that must not be followed.
    PYTHON=$(realpath --no-symlinks "$python")
  else
    ensure_environment pytorch
  fi
}

# Installs the wheel in the folder $2 with the Python of the device $1, and makes it importable.
use_wheel() {
  wheel >&2
  "$1_python" -m pip install --quiet --root-user-action=ignore --no-index --no-deps \
    --target="$2" "$WHEEL"
  unset TIDEGATE_LIBRARY
  export PYTHONPATH=$2${PYTHONPATH:+:$PYTHONPATH}
}

run_pytest() {
  local devices=(cpu emulated) device installed='' arguments=() status overall=$PYTEST_NO_TESTS
  if [[ -n ${PYTHON:-} ]]; then devices=(cpu); fi
  while (($# > 0)); do
    case $1 in
      --wheel) installed=1 ;;
      --device=*) devices=("${1#*=}") ;;
      --device) devices=("${2:-}") && shift $(($# > 1)) ;;
      *) arguments+=("$1") ;;
    esac
    shift
  done
  for device in "${devices[@]}"; do prepare_device "$device"; done
  [[ -n ${PYTHON:-} ]] || use_model_libraries
  scratch=$(mktemp -d "$CACHE/pytest.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  if [[ -n $installed ]]; then
    use_wheel "${devices[0]}" "$scratch"
  else
    build //tools:tidegate
    use_checkout_package "$scratch"
  fi
  cd "$ROOT" || return
  for device in "${devices[@]}"; do
    status=0
    # The package's extension and torch.compile call $CXX.
    CXX=$TOOLCHAIN/bin/g++ PYTHONDONTWRITEBYTECODE=1 "${device}_python" -m pytest \
      "${arguments[@]}" || status=$?
    if ((status == PYTEST_INTERRUPTED)); then return "$status"; fi
    # It is no failure that all the selected tests are for the other device.
    if ((status != PYTEST_NO_TESTS && (overall == 0 || overall == PYTEST_NO_TESTS))); then
      overall=$status
    fi
  done
  return "$overall"
}
