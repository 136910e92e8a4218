# shellcheck shell=bash
# The emulated GPU, and ./dev emulate. See docs/emulated-gpu.md.

# shellcheck source=scripts/model_libraries.sh
source "$ROOT/scripts/model_libraries.sh"

# A virtual environment with PyPI's PyTorch for CUDA.
CUDA_PYTORCH=$CACHE/pytorch-cuda
EMULATED_BUILDS=$CACHE/emulated-gpu
EMULATED_FLAGS=(-std=c++20 -O1 -DNDEBUG -Wall -Werror -fPIC -fvisibility=hidden)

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
    # pip changes versions in place. Any other change starts afresh.
    if [[ ! -d $CUDA_PYTORCH || $(cut -d= -f1 "$stamp") != "$(cut -d= -f1 <<<"$wanted")" ]]; then
      : >"$stamp"
      rm -rf "$CUDA_PYTORCH"
      "$CACHE/wheel/bin/python" -I -m venv "$CUDA_PYTORCH" || die "cannot create $CUDA_PYTORCH."
    fi
    : >"$stamp"
    echo "dev: installing third_party/pytorch-cuda.txt (about 4 GB) in $CUDA_PYTORCH with pip"
    "$CUDA_PYTORCH/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-deps \
      --only-binary=:all: --requirement="$pins" ||
      die "pip could not install $pins. Its own message is above."
    echo "$wanted" >"$stamp"
  ) 9>"$CUDA_PYTORCH.lock" >&2
}

# Prints a short hash of the files, of the compiler's flags and of the pins.
emulated_inputs() {
  cat "$@" <(echo "${EMULATED_FLAGS[*]}") "$ROOT"/third_party/{pytorch-cuda,toolchain}.txt |
    sha256sum | cut -c -16
}

# Links the operators against the runtime in the folder $1, and leaves them there. They need
# PyTorch's headers, which Bazel does not have. Objects are kept, named after their inputs.
build_emulated_operators() {
  local source object objects=() compilers=() compiler include=$1/include
  local folder=$ROOT/tests/emulated_gpu torch=("$CUDA_PYTORCH"/lib/python3.*/site-packages/torch)
  mkdir "$include"
  ln -s "$ROOT" "$include/tidegate"
  for source in "$folder"/operators/*.cc; do
    object=$EMULATED_BUILDS/$(emulated_inputs "$source" "$folder"/{launcher.h,operators/*.h} \
      "$ROOT/tests/fake_cuda/observer.h").o
    objects+=("$object")
    [[ -f $object ]] && continue
    echo "dev: compiling ${source#"$ROOT"/}"
    {
      "$TOOLCHAIN/bin/g++" "${EMULATED_FLAGS[@]}" -I"$include" -isystem "${torch[0]}/include" \
        -isystem "$TOOLCHAIN/targets/x86_64-linux/include" -c "$source" -o "$object.new" &&
        mv "$object.new" "$object"
    } &
    compilers+=($!)
  done
  for compiler in "${compilers[@]}"; do wait "$compiler" || true; done
  rm -r "$include"
  touch --no-create "${objects[@]}"
  "$TOOLCHAIN/bin/g++" -shared -Wl,-z,defs "${objects[@]}" -o "$1/operators.so" \
    "$1/libcudart.so.13" -L"${torch[0]}/lib" -l:libgomp.so.1 -lc10 -lc10_cuda -ltorch_cpu \
    -ltorch_cuda -Wl,--allow-shlib-undefined ||
    die "cannot build the emulated GPU's operators. The compiler's message is above."
}

# Installs and builds what is missing, and sets $EMULATED_GPU to the folder with the libraries. That
# is named after its inputs, so a build meanwhile does not change it under a run.
ensure_emulated_gpu() {
  local runtime=$ROOT/bazel-bin/tests/emulated_gpu/libcudart.so.13
  ensure_cuda_pytorch
  build //tests/emulated_gpu:libcudart.so.13
  EMULATED_GPU=$EMULATED_BUILDS/$(emulated_inputs "$runtime" "$ROOT"/tests/emulated_gpu/operators/*)
  mkdir -p "$EMULATED_BUILDS"
  (
    flock 9
    if [[ -d $EMULATED_GPU ]]; then exec touch "$EMULATED_GPU"; fi
    find "$EMULATED_BUILDS" -mindepth 1 -maxdepth 1 \( -mtime +7 -o -name new \) -exec rm -r {} +
    install -D --target-directory="$EMULATED_BUILDS/new" "$runtime"
    ln -s libcudart.so.13 "$EMULATED_BUILDS/new/libcuda.so.1"
    ln -s libcudart.so.13 "$EMULATED_BUILDS/new/libnvidia-ml.so.1"
    build_emulated_operators "$EMULATED_BUILDS/new"
    mv "$EMULATED_BUILDS/new" "$EMULATED_GPU"
  ) 9>"$EMULATED_BUILDS.lock" >&2
}

# Runs Python with these arguments on the emulated GPU. Call ensure_emulated_gpu first.
emulated_python() {
  TIDEGATE_EMULATED_GPU=$EMULATED_GPU PYTHONDONTWRITEBYTECODE=1 PATH=$CUDA_PYTORCH/bin:$PATH \
    PYTHONPATH=$ROOT/tests/emulated_gpu/python${PYTHONPATH:+:$PYTHONPATH} \
    LD_LIBRARY_PATH=$EMULATED_GPU${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    "$CUDA_PYTORCH/bin/python" "$@"
}

# Makes the checkout's Python package importable, with its library in the folder $1. That is a copy,
# so that a build meanwhile does not change it under child processes.
use_checkout_package() {
  build //embed:libtidegate.so
  export TIDEGATE_LIBRARY=$1/libtidegate.so
  cp "$ROOT/bazel-bin/embed/libtidegate.so" "$TIDEGATE_LIBRARY"
  export PYTHONPATH=$ROOT/embed/python${PYTHONPATH:+:$PYTHONPATH}
}

emulate() {
  local array_libraries=false
  if [[ ${1:-} == --array-libraries ]]; then array_libraries=true && shift; fi
  (($# > 0)) || die "name a program: ./dev emulate SCRIPT [ARGS...], or -m MODULE [ARGS...]"
  ensure_emulated_gpu
  if $array_libraries; then
    ensure_array_libraries
    export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$TIDEGATE_ARRAY_LIBRARIES
  fi
  scratch=$(mktemp -d "$CACHE/emulate.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  use_checkout_package "$scratch"
  # The package's extension and torch.compile call $CXX.
  CXX=$TOOLCHAIN/bin/g++ emulated_python "$@"
}
