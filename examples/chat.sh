#!/usr/bin/env bash
# Distils SmolLM2-135M-Instruct into three students, in the current folder, on answers that it
# writes itself. It is small enough for a CPU, and too small for a useful student.
# fusel-prepare and fusel-distill must be on the PATH.
set -euo pipefail

for topic in rain snow wind thunder rivers oceans deserts forests mountains volcanoes stars planets \
  comets cats dogs horses bees whales owls frogs wolves apples bread rice cheese tea coffee honey \
  soup trains ships bicycles rockets bridges castles libraries schools hospitals markets farms \
  music poetry chess football painting dancing sleep memory friendship money maps clocks cameras \
  computers lemons tigers islands museums tennis radios; do
  for question in "Describe $topic" "Give me a fact about $topic" "Say why people like $topic" \
    "Explain $topic to a child" "Define $topic" "Name a problem with $topic" \
    "Tell me the history of $topic" "Give me a tip about $topic"; do
    echo "{\"messages\": [{\"role\": \"user\", \"content\": \"$question, in one short sentence.\"}]}"
  done
done >questions.jsonl

fusel-prepare --model HuggingFaceTB/SmolLM2-135M-Instruct --save-model teacher \
  --data questions.jsonl --out questions.docs
fusel-distill generate --model teacher --tokens questions.docs \
  --max-new-tokens 128 --temperature 0.7 --top-p 0.9 --out answers.jsonl
fusel-prepare --model teacher --data answers.jsonl --out train.docs --held-out held.docs --show

# distil NAME FLAGS...
distil() {
  fusel-distill train --teacher teacher --tokens train.docs --eval-tokens held.docs \
    --epochs 3 --resume --out "$@"
  fusel-distill eval --model "$1" --teacher teacher --tokens held.docs --json "$1.json"
}
distil kept --student teacher --layers 6
distil on-policy --student teacher --layers 6 --on-policy 0.25
distil scratch --student teacher/config.json --layers 6
