#!/usr/bin/env bash
# Runs an example, given with its arguments, and requires that its loss is a number that falls.
set -euo pipefail

"$@" | awk '{ print }
  /^step/ { if ($3 !~ /^[0-9]/) bad = 1; last = $3; if (!first) first = $3 }
  END { exit bad || !(last > 0 && last < 0.7 * first) }'
