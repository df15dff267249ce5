#!/usr/bin/env bash
# Runs fusel-compare, given as $1, on small texts as people save them, and on bad ones.
set -euo pipefail
compare=$1
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

fail() { echo "FAILED: $*" >&2; exit 1; }
run() { "$compare" --steps 4 --batch 16 --width 8 --device cpu "$@"; }
# Of the table, the columns that do not depend on the clock.
results() { run --text "$1" 2>/dev/null | awk '/words to train/ {$1 = ""; print} /^(dense|chunked) +[0-9]/ {print $1, $2, $3, $4}'; }
refuses() {
  local cause=$1; shift
  if run "$@" >/dev/null 2>error; then fail "accepted: $*"; fi
  [[ $(wc -l <error) == 1 && $(cat error) == *"$cause"* ]] || fail "$*: $(cat error)"
}

for i in $(seq 30); do echo "Naïve café $((i % 7)): it’s déjà vu — again"; done >clean
expected=$(results clean)
[[ $expected == *"297 words to train on, 33 held out, vocabulary 18"*chunked* ]] || fail "clean: $expected"
sed 's/$/\r/' clean >crlf
{ printf '\xef\xbb\xbf'; cat crlf; } >bom
iconv -f UTF-8 -t UTF-16 crlf >utf16
iconv -f UTF-8 -t UTF-16BE clean >utf16be
iconv -f UTF-8 -t WINDOWS-1252 crlf >windows
for file in crlf bom utf16 utf16be windows; do
  [[ $(results $file) == "$expected" ]] || fail "$file reads differently"
done

cp clean 'a "quoted" name'
run --text 'a "quoted" name' --json out.json --dtype bf16 --divergence jsd >/dev/null 2>&1
for key in methods first_loss final_loss heldout_perplexity ms_per_step peak_bytes losses topk_chunked 'a \"quoted\" name'; do
  grep -qF "\"$key\"" out.json || fail "the JSON lacks $key"
done

: >empty
echo "too few words" >short
truncate -s 300M huge
refuses "No such file" --text missing
refuses "directory" --text .
refuses "is empty" --text empty
refuses "too short" --text short
refuses "binary" --text "$compare"
refuses "256 MiB" --text huge
refuses "overwrite" --text clean --json clean
refuses "cannot write" --text clean --json missing/out.json
refuses "temperature" --text clean --temperature 0
refuses "drop" --text clean --divergence reverse_kl --tail drop
