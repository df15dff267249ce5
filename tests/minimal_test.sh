#!/usr/bin/env bash
# Runs examples/minimal.cpp, given as $1, and requires that its loss is a number that falls.
set -euo pipefail

"$1" | awk '{ print }
  /^step/ { if ($3 !~ /^[0-9]/) bad = 1; last = $3; if (!first) first = $3 }
  END { exit bad || !(last > 0 && last < 0.7 * first) }'
