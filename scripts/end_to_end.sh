#!/usr/bin/env bash
# Runs every stage, from curation to export, on a directory of text. Run it again to resume.
#
#   scripts/end_to_end.sh TEXT_DIRECTORY OUT [smallest|cpu|gpu]
#
# It needs `pip install ".[curate]"`. The default size is gpu if there is one, and otherwise cpu;
# smallest is a smoke test. The chats, preference pairs and questions are derived from the text. To
# use your own, set CHATS, PAIRS and QUESTIONS to their files. A question has a `prompt` and a
# numeric `answer`.
set -euo pipefail

if [ $# -lt 2 ] || [ $# -gt 3 ]; then
  sed -n '2,9s/^# \{0,1\}//p' "$0" >&2
  exit 2
fi
text_directory=$1
out=$2
size=${3:-$(nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)}

case $size in
  smallest)
    vocab_size=512
    example_count=100
    base_settings=(quickstart 'model={hidden_size: 32, intermediate_size: 64, num_layers: 1}')
    base_settings+=(train.steps=10)
    sft_settings=(train.steps=5)
    dpo_settings=(train.steps=5)
    grpo_settings=(train.steps=2 train.batch_size=2)
    ;;
  cpu)
    vocab_size=4096
    example_count=4000
    base_settings=(10m-fast)
    base_settings+=('model={hidden_size: 128, intermediate_size: 384, num_layers: 3, num_heads: 4}')
    base_settings+=(data.seq_len=128 train.batch_size=16 train.tokens=2e6)
    sft_settings=(train.epochs=2 optimizer.lr=2e-3)
    dpo_settings=(train.steps=50 optimizer.lr=2e-5)
    grpo_settings=(train.steps=150 train.batch_size=8 optimizer.lr=2e-4)
    ;;
  gpu)
    vocab_size=50304
    example_count=50000
    base_settings=(124m-fast train.epochs=1)
    sft_settings=(train.epochs=1 optimizer.lr=2e-4)
    dpo_settings=(train.steps=200)
    grpo_settings=(train.steps=300 optimizer.lr=1e-5)
    ;;
  *)
    echo "error: The size is smallest, cpu or gpu, not $size." >&2
    exit 2
    ;;
esac

print_stage() { printf '\n== %s\n' "$1" >&2; }

print_stage Curation
jaxllm curate "$text_directory" --out "$out/clean"
if [ ! -d "$out/data" ]; then
  python "$(dirname "$0")/make_examples.py" "$out/clean/kept" "$out/data" --count $example_count
fi

print_stage Tokenizer
if [ ! -e "$out/tokenizer/tokenizer_config.json" ]; then
  jaxllm tokenizer train "$out/data/train.jsonl.gz" --out "$out/tokenizer" --vocab-size $vocab_size
fi

print_stage Pretraining
jaxllm train "${base_settings[@]}" "out=$out/base" "tokenizer.path=$out/tokenizer" \
  model.context_length=1024 "data.train=$out/data/train.jsonl.gz" \
  "data.eval=$out/data/held_out.jsonl.gz"

print_stage SFT
jaxllm train objective=sft "init=$out/base" "out=$out/sft" \
  "data.train=${CHATS:-$out/data/chats.jsonl}" data.overlong=drop "${sft_settings[@]}"

print_stage DPO
jaxllm train objective=dpo "init=$out/sft" "out=$out/dpo" \
  "data.train=${PAIRS:-$out/data/pairs.jsonl}" data.overlong=drop "${dpo_settings[@]}"

print_stage GRPO
if [ -n "${QUESTIONS:-}" ]; then
  max_tokens=256
else
  max_tokens=4
fi
jaxllm train objective=grpo "init=$out/dpo" "out=$out/grpo" \
  "data.train=${QUESTIONS:-$out/data/questions.jsonl}" data.overlong=drop data.eval_fraction=0.05 \
  grpo.rewards=final_number grpo.max_tokens=$max_tokens "${grpo_settings[@]}"

print_stage Evaluation
for run in base grpo; do
  jaxllm eval "$out/$run" --data "$out/data/held_out.jsonl.gz" --context 128 --json |
    tee "$out/$run-eval.json"
done

print_stage Export
if [ ! -e "$out/model" ]; then
  jaxllm export "$out/grpo" "$out/model" --dtype bfloat16
fi
jaxllm generate "$out/model" --chat --prompt "Largest of 3 8 1 5?" --temperature 0 --max-tokens 16
