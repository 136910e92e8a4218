# shellcheck shell=bash
# clang-tidy for embed/torch, which Bazel does not build, against the newest pinned PyTorch.

# shellcheck source=scripts/torch_headers.sh
source "$ROOT/scripts/torch_headers.sh"

# Checks the kind $1 against the release $2, as the one translation unit that it is built as.
tidy_extension() (
  local major minor work stamp sources headers
  IFS=. read -r major minor _ <<<"$2"
  cd "$ROOT" || exit
  shopt -s nullglob
  sources=(embed/torch/*.cc embed/torch/"$1"/*.cc)
  headers=(embed/tidegate.h embed/torch/*.h embed/torch/"$1"/*.h)
  if [[ $1 == pager ]]; then
    sources+=(embed/torch/total/*.cc)
    headers+=(embed/torch/total/*.h)
  fi
  stamp=$(cat .clang-tidy scripts/lint_extension.sh "$PINS" "${headers[@]}" "${sources[@]}" |
    sha256sum)
  stamp=$CACHE/extensions/$1-$2-${stamp%% *}.tidy
  [[ ! -e $stamp ]] || exit 0
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  ln -s "$ROOT/embed" "$work/tidegate"
  printf '#include "tidegate/%s"  // NOLINT(bugprone-suspicious-include)\n' \
    "${sources[@]#embed/}" >"$work/unit.cc"
  if ! "$TOOLCHAIN/bin/clang-tidy" --quiet --config-file=.clang-tidy \
    --header-filter="^$work/tidegate/torch/" "$work/unit.cc" -- -std=c++20 \
    --target=x86_64-conda-linux-gnu --gcc-toolchain="$TOOLCHAIN" \
    --sysroot="$TOOLCHAIN/x86_64-conda-linux-gnu/sysroot" -I"$work" \
    -DTG_TORCH_VERSION=$((major * 100 + minor)) -isystem "$TORCH_HEADERS/$2" \
    -isystem "$CUDA_HEADERS" >"$work/log" 2>&1; then
    sed -E -e "s|$work/tidegate/|embed/|" -e '/^[0-9]+ warnings? generated/d' "$work/log" >&2
    exit 1
  fi
  install -D /dev/null "$stamp"
)

lint_extension() {
  local release pager failed=0
  release=$(torch_releases | tail -n 1)
  ensure_torch_headers "$release" || return
  tidy_extension pager "$release" &
  pager=$!
  tidy_extension cpu "$release" || failed=1
  tidy_extension cuda "$release" || failed=1
  wait "$pager" && return "$failed"
}
