"""Models that score a reply: a reward model, and a language model as a judge."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import UserError
from jaxllm.infer.classifier import score_token_ids
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.prompts import PromptCodec
from jaxllm.infer.scoring import Window, score_windows
from jaxllm.text.chat.conversations import Conversation
from jaxllm.text.chat.transcripts import ChatTemplate

# The error messages of this module are clauses, which the caller prefixes with the model's name.


class RewardModel:
    """A classifier with one output. Its tokenizer and template may differ from the policy's."""

    def __init__(self, model: DeviceModel) -> None:
        if len(model.config.labels or ()) != 1:
            raise UserError(
                "it is not a classifier with one label. Train one with objective=reward"
            )
        self._model = model
        self._chat_template = ChatTemplate(model.tokenizer)

    def __call__(self, conversations: Sequence[Conversation]) -> NDArray:
        """Returns the reward for the last message of each conversation."""
        transcripts = []
        for conversation in conversations:
            last_reply = conversation._replace(trained_indices=[len(conversation.messages) - 1])
            transcripts.append(self._chat_template.render_transcripts(last_reply, sampled=True)[0])
        encodings = self._chat_template.markers.encode(transcripts)
        token_ids = [encoding.ids.tolist() for encoding in encodings]
        _check_context_length(self._model, token_ids)
        return score_token_ids(self._model, token_ids)[:, 0]


class Judge:
    """A chat model that answers a yes-or-no question about a conversation.

    The reward is computed from log-probabilities, so nothing is sampled or parsed.
    """

    def __init__(self, model: DeviceModel, question: str) -> None:
        if model.config.labels:
            raise UserError("it is a classifier, and a judge is a chat model. Pass it as `model`")
        self._model = model
        self._question = question
        self._prompter = PromptCodec(model.tokenizer)
        self._prompter.chat.render_sample()  # fails early without a valid chat template

    def __call__(self, conversations: Sequence[Conversation]) -> NDArray:
        """Returns p(Yes) / (p(Yes) + p(No)) for each conversation."""
        answers = [self._model.tokenizer.encode(word) for word in ("Yes", "No")]
        windows = []
        for conversation in conversations:
            prompt_ids = self._encode_question(conversation)
            windows += [Window(prompt_ids + answer_ids, len(answer_ids)) for answer_ids in answers]
        _check_context_length(self._model, [window.tokens for window in windows])
        logprobs = [score.logprob for score in score_windows(self._model, windows)]
        yes_logprobs, no_logprobs = np.reshape(logprobs, (-1, 2)).T
        return np.exp(yes_logprobs - np.logaddexp(yes_logprobs, no_logprobs))

    def _encode_question(self, conversation: Conversation) -> list[int]:
        transcript = "".join(
            f"{message['role'].title()}: {message['content']}\n\n"
            for message in conversation.messages
        )
        prompt = f"Read this conversation.\n\n{transcript}{self._question} Answer Yes or No."
        return self._prompter.encode([{"role": "user", "content": prompt}])


def _check_context_length(model: DeviceModel, sequences: Sequence[Sequence[int]]) -> None:
    max_length = max(map(len, sequences))
    if max_length > model.context_length:
        raise UserError(
            f"{max_length:,} tokens do not fit in its context of {model.context_length:,}"
        )
