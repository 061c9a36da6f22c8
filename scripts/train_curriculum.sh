#!/usr/bin/env bash
# Trains the tiny LLaMA in three stages: web text alone, then a little code, then half of each.
# Run it again to resume. RANKS and PORT go to torchrun, and further flags to train_llama.py.
set -euo pipefail

if [ $# -lt 3 ]; then
    echo "usage: $0 WEB_CORPUS CODE_CORPUS OUTPUT [FLAG...]" >&2
    exit 2
fi
here=$(dirname "$0")

exec torchrun --nproc-per-node "${RANKS:-2}" --master-addr 127.0.0.1 --master-port "${PORT:-29500}" \
    "$here/train_llama.py" --model-config "$here/tiny_llama.json" \
    --data "$1" "$2" --split 98,2 --curriculum 0:1,0 50%:4,1 80%:1,1 \
    --seq-len 256 --global-batch 16 --batch-size 4 --steps 200 \
    --eval-interval 50 --save-interval 50 --output "$3" "${@:4}"
