# shellcheck shell=bash
# The emulated GPU, and ./dev emulate. See docs/emulated-gpu.md.

# A virtual environment with PyPI's PyTorch for CUDA.
CUDA_PYTORCH=$CACHE/pytorch-cuda

# Keeps $CUDA_PYTORCH equal to third_party/pytorch-cuda.txt.
ensure_cuda_pytorch() {
  local pins=$ROOT/third_party/pytorch-cuda.txt wanted
  # Exists from before the folder does, which marks that as ours, and is empty until all is there.
  local stamp=$CUDA_PYTORCH.installed
  # The interpreter is that environment's.
  ensure_environment wheel
  wanted=$("$CACHE/wheel/bin/python" --version && grep -v '^#' "$pins")
  (
    trap 'exit 130' INT TERM
    flock --nonblock 9 || { echo "dev: waiting for another install to finish" && flock 9; }
    if [[ -d $CUDA_PYTORCH && -f $stamp && $(<"$stamp") == "$wanted" ]]; then exit; fi
    [[ -e $stamp || ! -e $CUDA_PYTORCH ]] ||
      die "$CUDA_PYTORCH exists and is not ours. Move it, or set TIDEGATE_CACHE to another folder."
    : >"$stamp"
    rm -rf "$CUDA_PYTORCH"
    echo "dev: installing third_party/pytorch-cuda.txt (about 4 GB) in $CUDA_PYTORCH with pip"
    "$CACHE/wheel/bin/python" -I -m venv "$CUDA_PYTORCH" || die "cannot create $CUDA_PYTORCH."
    "$CUDA_PYTORCH/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-deps \
      --only-binary=:all: --requirement="$pins" ||
      die "pip could not install $pins. Its own message is above."
    echo "$wanted" >"$stamp"
  ) 9>"$CUDA_PYTORCH.lock" >&2
}
