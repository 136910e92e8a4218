#!/usr/bin/env bash
# The `run` of dist/gpu-check/: runs the checks in order, within their time limits, and reports.
# shellcheck disable=SC2016 # A dollar sign in single quotes is one of jq's variables.
set -uo pipefail

# Each check, its limit in seconds, and what it does. The most valuable come first.
CHECKS="\
conformance  40  The backend's test suite
torch       170  PyTorch on the pool, against the results on its own allocator: statistics,
                 out of memory, streams, graphs, torch.compile, sharing and a late install
runtime      30  Graph capture, foreign streams, fork and exit, through the whole library
shared       60  PyTorch, CuPy and Numba in one process, and RMM if it is there: kernels on each
                 other's arrays, reuse across streams, frees in a capture, and one budget
peers        60  The pool's time and reserved memory on four traces, beside PyTorch's allocator
                 with and without expandable segments, RMM and cudaMallocAsync. Needs CUDA 13
empty        60  The time of torch.empty, beside PyTorch's allocator in those two forms
model        90  The same for training a Llama and generating, with peak reserved memory
replay       15  Checks a pattern in every block of a trace that crosses streams
optimizer    20  Compares the bits of the AdamW and norm kernels with the host's
stream       30  Streams a generated checkpoint, and compares every CRC with the host's
thrust       15  Runs a Thrust scan with its memory in the pool
train        60  Trains ten linear layers, resident and offloaded, and compares their bits. Needs
                 libcublas.so.13, which may be pip's, 3 GiB on the device and 6 GiB on the host
offload     150  Compares offloaded transformers models with resident ones. With --stand-in,
                 PyTorch computes on the CPU, here and in the next
speed       400  Times decoding, forward passes, LoRA and QLoRA beside the resident model,
                 Accelerate and diffusers' group offloading. A run of all checks has no time for it
total       500  Times the training of a 1B model under a total, beside the plain run, FSDP's CPU
                 offload and save_on_cpu. Needs 64 GiB on the host. A run of all has no time for it
kernels      30  Times the norm, AdamW and cast kernels beside a copy in the device's memory
bench        45  The benchmarks that reach the driver; BENCHMARK_FILTER chooses others"
# With the time to stop a check and write the report, a plain run stays under eight minutes.
DEADLINE=460
SECONDS_TO_STOP=5
CANNOT_RUN=77

usage() {
  cat <<END
Usage: run [--stand-in] [--sanitizer[=TOOL]] [--slower=N] [--deadline=SECONDS] [CHECK...]

Runs the named checks on cuda:0, or all of them in under eight minutes. With no GPU it fails.
The results and figures go to gpu-check.json, in the folder OUT or else the current one.

CHECK     LIMIT
$CHECKS

--stand-in          Use the bundled stand-ins for the driver and cuBLAS. Nothing runs on a GPU
--sanitizer[=TOOL]  Run under compute-sanitizer from PATH; TOOL is memcheck by default
--slower=N          Multiply the limits and the default deadline by N (1, or 20 with --sanitizer)
--deadline=SECONDS  Report what is left after that as not run ($DEADLINE; none for named checks)

PYTHON names the interpreter that has PyTorch for CUDA (python3). A check that cannot run says why.
On a GPU that is a failure only if you named the check. Scratch files go under TMPDIR (/var/tmp).
END
}

refuse() {
  echo "run: $1" >&2
  exit 2
}

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
declare -A limits
all=()
while read -r name limit _; do
  all+=("$name")
  limits[$name]=$limit
done < <(grep '^[a-z]' <<<"$CHECKS")

checks=()
wrapper=()
stand_in=false
slower=
deadline=
for argument; do
  case $argument in
    --stand-in) stand_in=true ;;
    --sanitizer) wrapper=(compute-sanitizer --error-exitcode 1) ;;
    --sanitizer=*) wrapper=(compute-sanitizer --error-exitcode 1 --tool "${argument#*=}") ;;
    --slower=* | --deadline=*)
      [[ ${argument#*=} =~ ^[1-9][0-9]{0,5}$ ]] ||
        refuse "${argument%%=*} needs a whole number from 1 up, not \"${argument#*=}\""
      declare "${argument#--}"
      ;;
    -h | --help) usage && exit ;;
    *)
      [[ -n $argument && -n ${limits[$argument]:-} ]] ||
        refuse "there is no check or option \"$argument\". --help lists them"
      checks+=("$argument")
      ;;
  esac
done
if ((${#wrapper[@]} > 0)); then
  command -v compute-sanitizer >/dev/null ||
    refuse "--sanitizer needs the CUDA Toolkit's compute-sanitizer on PATH"
  slower=${slower:-20}
fi
slower=${slower:-1}
named=${#checks[@]}
if ((named == 0)); then
  checks=("${all[@]}")
  deadline=${deadline:-$((DEADLINE * slower))}
fi
where=cuda:0
if $stand_in; then where="the stand-in driver, not a GPU"; fi

report=${OUT:-$PWD}/gpu-check.json
{ mkdir -p "${report%/*}" && : >"$report"; } ||
  refuse "cannot write $report. Set OUT to another folder"
scratch=$(mktemp -d "${TMPDIR:-/var/tmp}/tidegate-gpu-check.XXXXXX") || exit
trap 'rm -rf "$scratch"' EXIT

# Changes the report with a jq filter. It is whole after every change, however the run ends.
update() {
  "$here/bin/jq" "$@" "$report" >"$report.new" && mv "$report.new" "$report"
}

# Prints what a quick command says, or nothing if it fails.
ask() {
  timeout --signal=KILL 10 "$@" 2>/dev/null || true
}

start_report() {
  local gpus="" packages
  $stand_in ||
    gpus=$(ask nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader)
  packages=$(ask "${PYTHON:-python3}" -c '
import importlib.metadata, json, platform
wanted = "torch", "transformers", "accelerate", "triton", "numba-cuda"
wanted += "cupy-cuda12x", "cupy-cuda13x", "rmm-cu12", "rmm-cu13"
found = {p.name: p.version for name in wanted for p in importlib.metadata.distributions(name=name)}
print(json.dumps({"python": platform.python_version(), **found}))')
  "$here/bin/jq" --null-input --arg on "$where" --arg gpus "$gpus" --arg wrapper "${wrapper[*]}" \
    --arg tidegate "$(ask "$here/bin/tidegate" --version | cut -d " " -f 2)" \
    --argjson packages "${packages:-null}" '{
      $on,
      gpus: ($gpus | split("\n") | map(split(", ") | {name: .[0], memory: .[1], driver: .[2]})),
      versions: ({$tidegate} + $packages),
      sanitizer: ($wrapper != ""),
      checks: ($ARGS.positional | map({(.): {status: "not run"}}) | add)
    }' --args "${checks[@]}" >"$report"
}

# Reports the check $1, with the status $2, $3 seconds, and what it left in the folder $4.
add_result() {
  local figures output=
  figures=$("$here/bin/jq" --compact-output . "$4/figures" 2>/dev/null)
  [[ $2 == passed ]] || output=$(tail --lines=20 "$4/log" | tail --bytes=1500)
  update --arg check "$1" --arg status "$2" --argjson seconds "$3" --arg output "$output" \
    --argjson figures "${figures:-null}" --argjson total "$SECONDS" '
    .seconds = $total | .checks[$check] = (
      {$status, $seconds, $figures, $output} | del(.[] | select(. == null or . == "")) |
      walk(if type == "number" then . * 1000 | round / 1000 end))'
}

# Runs the check $1 for up to $2 seconds in the folder $3, and returns the status of `timeout`.
run_limited() {
  local status
  # timeout makes a process group. It runs in the background so that a signal ends the wait.
  timeout --kill-after="$SECONDS_TO_STOP" "$2" \
    "$here/bin/check" "$1" "$3" "$stand_in" "$slower" "${wrapper[@]}" </dev/null &
  wait $!
  status=$?
  # Nothing that the check started may keep the GPU from the next.
  { kill -KILL -- -$! && wait $!; } 2>/dev/null
  return "$status"
}

run_check() {
  local folder=$scratch/$1 own_limit=$((limits[$1] * slower)) start=$SECONDS limit status
  limit=$own_limit
  if [[ -n $deadline ]] && ((deadline - start < limit)); then limit=$((deadline - start)); fi
  ((limit > 0)) || return
  echo "=== $1"
  mkdir "$folder" && touch "$folder/log"
  run_limited "$1" "$limit" "$folder"
  status=$?
  if ((status == 0)); then
    status=passed
  elif $interrupted; then
    status=interrupted
  elif ((SECONDS - start >= limit)); then
    if ((limit == own_limit)); then status="timed out"; else status="cut short"; fi
  elif ((status == CANNOT_RUN)) && { $stand_in || ((named == 0)); }; then
    status="could not run"
  else
    status=failed
  fi
  echo "=== $1: $status, in $((SECONDS - start)) s"
  add_result "$1" "$status" $((SECONDS - start)) "$folder"
  rm -rf "$folder"
}

interrupted=false
trap 'interrupted=true' INT TERM HUP
start_report

if ! run_limited device $((60 * slower)) "$scratch" && ! $interrupted; then
  update --rawfile log "$scratch/log" '.error = "cannot use cuda:0: " + $log'
  echo "run: cannot use cuda:0. Use a machine with a GPU and its driver, or --stand-in." >&2
  exit 1
fi

for check in "${checks[@]}"; do
  $interrupted || run_check "$check"
done

"$here/bin/jq" --raw-output '"", (.checks | to_entries | group_by(.value.status)[] |
  "\(length) \(.[0].value.status): \(map(.key) | join(", "))")' "$report"
echo "That was on $where. The results and figures are in $report."
if $interrupted; then exit 130; fi
"$here/bin/jq" --exit-status '[.checks[].status] | all(. != "failed" and . != "timed out")' \
  "$report" >/dev/null
