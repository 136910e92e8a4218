#!/usr/bin/env bash
# The program of docs/backend.md gets the right sum with no race, and is caught without its wait.
set -euxo pipefail

values=$((1 << 17))
sum=$((64 * values * (values - 1) / 2))
output=$("$1")
[[ $output == "The sum is $sum. 64 MiB of tensors went through a budget of 4 MiB. Races: 0" ]]

# The race is a real one, which ThreadSanitizer would report too.
status=0
output=$(TSAN_OPTIONS=report_bugs=0 "$1" --forget-wait 2>&1) || status=$?
((status == 1))
[[ $output == *'write of "iota"'*'"producer"'*'read of "sum"'*'"consumer"'*"Races: 1" ]]
