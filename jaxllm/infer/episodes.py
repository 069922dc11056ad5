"""Multi-turn generation, in which the model calls tools and receives their results."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from jaxllm.infer.model import Completion, Model, Options
from jaxllm.parallel import hosts
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.messages import Message
from jaxllm.text.chat.tools import ToolRegistry


@dataclasses.dataclass
class Episode:
    """The replies and tool results that follow one prompt.

    Attributes:
        tokens: the ids exactly as they were sampled. Re-encoding their text could change them.
        sampled: for each of `tokens`, True if the model sampled it and False for a tool result.
        logprobs: the log-probabilities of the sampled tokens only.
        messages: the assistant and tool messages.
        text: the content of the last reply.
        finish: "stop", or "length" if the episode ended without a final answer.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    sampled_mask: list[bool] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    messages: list[Message] = dataclasses.field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None

    def add_reply(self, completion: Completion, message: Message) -> None:
        self.messages.append(message)
        self.tokens += completion.tokens
        self.sampled_mask += [True] * len(completion.tokens)
        self.logprobs += completion.logprobs
        self.text = message["content"]
        self.finish_reason = completion.finish

    def add_tool_results(self, messages: Sequence[Message], token_ids: Sequence[int]) -> None:
        self.messages += messages
        self.tokens += token_ids
        self.sampled_mask += [False] * len(token_ids)


def run_episodes(
    model: Model,
    prompts: Sequence[tuple[list[int], Conversation]],
    options: Options,
    tools: ToolRegistry | None = None,
    max_tool_turns: int = 0,
) -> list[Episode]:
    """Samples one episode for each prompt. All hosts must call this together.

    Args:
        model: the policy.
        prompts: the token ids of each prompt, with the conversation that they encode.
        options: the sampling options. `max_tokens` limits replies and tool results together.
        tools: the tools to execute. Without them, replies are not parsed for tool calls.
        max_tool_turns: the maximum number of replies per episode whose calls are executed.

    Returns:
        The episodes, in the order of `prompts`.
    """
    prompt_ids = [token_ids for token_ids, _ in prompts]
    conversations = [conversation for _, conversation in prompts]
    episodes = [Episode() for _ in prompts]
    active_indices = list(range(len(prompts)))
    for turn_index in range(max_tool_turns + 1):
        input_ids = [prompt_ids[index] + episodes[index].tokens for index in active_indices]
        token_limits = [
            options.max_tokens - len(episodes[index].tokens) for index in active_indices
        ]
        seed = ((options.seed or 0) + turn_index) % 2**32
        completions = model.complete_ids(
            input_ids,
            continuations=[False] * len(input_ids),
            prompt_indices=active_indices,
            options=dataclasses.replace(options, seed=seed),
            token_limits=token_limits,
        )

        calling_indices = []
        for index, completion in zip(active_indices, completions, strict=True):
            if tools:
                message = model.message(completion, conversations[index].tools or ())
            else:
                message = {"role": "assistant", "content": completion.text}
            episodes[index].add_reply(completion, message)
            if completion.finish == "stop" and "tool_calls" in message:
                episodes[index].finish_reason = "length"  # overwritten if another reply follows
                calling_indices.append(index)
        if not tools or not calling_indices or turn_index == max_tool_turns:
            break

        # Tools may be nondeterministic, so only the primary host executes them.
        replies = [episodes[index].messages[-1] for index in calling_indices]
        tool_results = hosts.run_on_primary_and_broadcast(partial(tools.run_calls, replies))
        active_indices = []
        for index, reply, tool_messages in zip(calling_indices, replies, tool_results, strict=True):
            result_ids = model.prompter.tool_call_parser.encode_tool_results(
                conversations[index], reply, tool_messages
            )
            if len(episodes[index].tokens) + len(result_ids) < options.max_tokens:
                episodes[index].add_tool_results(tool_messages, result_ids)
                active_indices.append(index)
    return episodes
