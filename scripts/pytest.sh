# shellcheck shell=bash
# ./dev pytest: runs tests/python on the checkout's package, or with --wheel on the installed wheel.

# shellcheck source=scripts/wheel.sh
source "$ROOT/scripts/wheel.sh"

run_pytest() {
  local python package
  if [[ -n ${PYTHON:-} ]]; then
    python=$(type -P "$PYTHON") || die "PYTHON is \"$PYTHON\", which is no program."
    # A virtual environment's interpreter is a link that must not be followed.
    python=$(realpath --no-symlinks "$python")
  else
    ensure_environment pytorch
    python=$CACHE/pytorch/bin/python
    export PYTHONNOUSERSITE=1
  fi
  scratch=$(mktemp -d "$CACHE/pytest.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  if [[ ${1:-} == --wheel ]]; then
    shift
    wheel >&2
    package=$scratch
    "$python" -m pip install --quiet --root-user-action=ignore --no-index --no-deps \
      --target="$package" "$WHEEL"
    unset TIDEGATE_LIBRARY
  else
    build //embed:libtidegate.so //tools:tidegate
    package=$ROOT/embed/python
    # A copy, so that a build meanwhile does not change it under the tests' child processes.
    export TIDEGATE_LIBRARY=$scratch/libtidegate.so
    cp "$(built //embed:libtidegate.so)" "$TIDEGATE_LIBRARY"
  fi
  cd "$ROOT" || return
  # torch.compile calls $CXX.
  CXX=$TOOLCHAIN/bin/g++ PYTHONPATH=$package${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1 \
    "$python" -m pytest "$@"
}
