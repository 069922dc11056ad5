"""Checks SFT batches of real files against transformers, and reports each layout's padding.

    python scripts/check_sft.py data/*.json*.gz

Every example of an epoch must have the ids of `apply_chat_template`, and the tokens in the loss
mask must contain every reply and tool call. If jaxllm rejects the model's chat template for a
file, that file is checked with ChatML.
"""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from jaxllm import Config, Trainer, UserError
from jaxllm.data.batching.batches import Batches
from jaxllm.data.layouts.example_layouts import compute_padding_fraction

Message = dict[str, Any]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}


def convert_sharegpt_turn(turn: dict[str, str]) -> Message:
    if turn["from"] == "function_call":
        tool_call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "tool_calls": [tool_call]}
    return {"role": SHAREGPT_ROLES[turn["from"]], "content": turn["value"]}


def iter_conversations(path: str) -> Iterator[tuple[list[Message], list[Any] | None]]:
    """Yields the messages and tools of each record, converted independently of jaxllm."""
    open_file = gzip.open if path.endswith(".gz") else open
    with open_file(path, "rt", encoding="utf-8") as file:
        records = list(map(json.loads, file)) if ".jsonl" in path else json.load(file)
    for record in records:
        messages = record.get("messages")
        tools = record.get("tools")
        if "conversations" in record:
            messages = [convert_sharegpt_turn(turn) for turn in record["conversations"]]
            tools = [{"type": "function", "function": tool} for tool in json.loads(tools or "[]")]
        elif "instruction" in record:
            context = record.get("input") or record.get("context")
            question = "\n\n".join(filter(None, [record["instruction"], context]))
            reply = record.get("output", record.get("response"))
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": reply},
            ]
        yield messages, tools or None


def iter_examples(batches: Batches) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Yields, for each example of an epoch, all of its ids and the ids in its loss mask."""
    for step in range(1, batches.steps_per_epoch + 1):
        batch = batches.get_batch(step)
        for sequence_index, segment_ids in enumerate(batch["segments"]):
            for segment_id in range(1, segment_ids.max() + 1):
                selection = (sequence_index, segment_ids == segment_id)
                first_id = int(batch["tokens"][selection][0])
                targets = batch["targets"][selection]
                loss_mask = batch["weights"][selection] > 0
                yield (first_id, *targets.tolist()), targets[loss_mask].tolist()


def parse_tool_calls(reply: Message) -> list[dict[str, Any]]:
    calls = []
    for tool_call in reply.get("tool_calls", ()):
        call = tool_call["function"]
        if isinstance(call["arguments"], str):
            call = call | {"arguments": json.loads(call["arguments"])}
        calls.append(call)
    return calls


def check_trained_text(trained_text: str, replies: list[Message]) -> None:
    """Checks that the text of the loss mask is exactly the replies, in ChatML."""
    *reply_texts, remainder = trained_text.split("<|im_end|>")
    assert not remainder, remainder
    for text, reply in zip(reply_texts, replies, strict=True):
        content, *call_texts = text.split("<tool_call>")
        assert content.strip() == (reply.get("content") or "").strip(), (content, reply)
        actual_calls = [json.loads(call.partition("</tool_call>")[0]) for call in call_texts]
        assert actual_calls == parse_tool_calls(reply), (call_texts, reply)


def check_examples(batches: Batches, path: str, reference_tokenizer: Any) -> None:
    """Checks that an epoch has exactly the file's examples, each with the correct loss mask.

    Args:
        batches: jaxllm's training batches of the file.
        path: The file of conversations.
        reference_tokenizer: The transformers tokenizer, with the same chat template.
    """
    examples = list(iter_examples(batches))
    trained_ids = dict(examples)
    expected_counts: Counter[tuple[int, ...]] = Counter()
    for messages, tools in iter_conversations(path):
        replies = [message for message in messages if message["role"] == "assistant"]
        if not any(reply.get("tool_calls") or reply["content"].strip() for reply in replies):
            continue
        ids = tuple(reference_tokenizer.apply_chat_template(messages, tools=tools)["input_ids"])
        assert ids in trained_ids, f"no example has the ids of transformers for {messages}"
        expected_counts[ids] += 1
        check_trained_text(reference_tokenizer.decode(trained_ids[ids]), replies)
    assert Counter(ids for ids, _ in examples) == expected_counts
    print(
        f"  {expected_counts.total():,} examples have the ids of transformers, "
        "with every reply and tool call in the loss mask"
    )


def check_file(path: str, model: str) -> None:
    config = Config.load(
        None, "objective=sft", "data.eval_fraction=0", init=model, data={"train": path}
    )
    try:
        setup = Trainer(config).setup
    except UserError as error:
        print(f"  rejected: {error}")
        config = config.replace({"data.chat_template": "chatml"})
        setup = Trainer(config).setup
    layouts = {"packed": setup.train}
    for layout in ("grouped", "padded"):
        layouts[layout] = Trainer(config.replace({"data.layout": layout})).setup.train
    padding = ", ".join(
        f"{layout} {compute_padding_fraction(batches):.1%}" for layout, batches in layouts.items()
    )
    seq_len = setup.config.data.seq_len
    print(f"  sequences of {seq_len}; padding: {padding}; skipped: {dict(setup.skipped)}")
    if any("example over" in reason for reason in setup.skipped):
        setup = Trainer(config.replace({"data.seq_len": 1 << 14})).setup

    with tempfile.TemporaryDirectory() as directory:
        setup.corpus.tokenizer.save(Path(directory))
        # The generic class reads tokenizer.json unchanged. In transformers 5, SmolLM2's tokenizer
        # class drops the split at digits.
        tokenizer_source = directory if config.data.chat_template else model
        reference_tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_source)
    check_examples(setup.train, path, reference_tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="must use a ChatML template"
    )
    arguments = parser.parse_args()
    for path in arguments.files:
        print(path, flush=True)
        check_file(path, arguments.model)


if __name__ == "__main__":
    main()
