# shellcheck shell=bash
# The PyPI packages that the tests add to a PyTorch's environment, each set in a folder of its own.

# dill, with which datasets hashes, tells libraries from user code by "site-packages" in their path.
MODEL_LIBRARIES=$CACHE/model-site-packages

# Keeps the folder $2 equal to third_party/$1.txt.
ensure_packages() {
  local pins=$ROOT/third_party/$1.txt
  ensure_environment wheel
  (
    flock 9
    if cmp --silent "$pins" "$2/pins.txt"; then exit; fi
    echo "dev: installing third_party/$1.txt in $2 with pip"
    rm -rf "$2"
    "$CACHE/wheel/bin/python" -I -m pip install --quiet --root-user-action=ignore --no-deps \
      --only-binary=:all: --target="$2" --requirement="$pins" ||
      die "pip could not install $pins. Its own message is above."
    cp "$pins" "$2/pins.txt"
  ) 9>"$2.lock" >&2
}

# Installs them if need be, and makes them importable.
use_model_libraries() {
  ensure_packages model-libraries "$MODEL_LIBRARIES"
  export PYTHONPATH=$MODEL_LIBRARIES${PYTHONPATH:+:$PYTHONPATH}
}

# Installs CuPy, Numba and RMM if need be. They are left off the path, because other libraries
# import them where they can.
ensure_array_libraries() {
  export TIDEGATE_ARRAY_LIBRARIES=$CACHE/array-site-packages
  ensure_packages array-libraries "$TIDEGATE_ARRAY_LIBRARIES"
}
