#!/usr/bin/env bash
# Runs examples/own_student.cpp, given as $1. Its loss must fall, and a run in two parts must end in
# the same file as one that was never stopped.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

bash "$(dirname "$0")/minimal_test.sh" "$1" "$scratch/whole" 101
"$1" "$scratch/parts" 30 >/dev/null
[[ $("$1" "$scratch/parts" 101) == "step 50:"* ]]
cmp "$scratch/whole" "$scratch/parts"
