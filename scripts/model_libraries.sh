# shellcheck shell=bash
# The packages of third_party/model-libraries.txt, in a folder that any PyTorch's Python can use.

# dill, with which datasets hashes, tells libraries from user code by "site-packages" in their path.
MODEL_LIBRARIES=$CACHE/model-site-packages

# Installs them if need be, and makes them importable.
use_model_libraries() {
  local pins=$ROOT/third_party/model-libraries.txt
  ensure_environment wheel
  (
    flock 9
    if cmp --silent "$pins" "$MODEL_LIBRARIES/pins.txt"; then exit; fi
    echo "dev: installing third_party/model-libraries.txt in $MODEL_LIBRARIES with pip"
    rm -rf "$MODEL_LIBRARIES"
    "$CACHE/wheel/bin/python" -I -m pip install --quiet --root-user-action=ignore --no-deps \
      --only-binary=:all: --target="$MODEL_LIBRARIES" --requirement="$pins" ||
      die "pip could not install $pins. Its own message is above."
    cp "$pins" "$MODEL_LIBRARIES/pins.txt"
  ) 9>"$MODEL_LIBRARIES.lock" >&2
  export PYTHONPATH=$MODEL_LIBRARIES${PYTHONPATH:+:$PYTHONPATH}
}
