"""Options in tokenizer_config.json are applied. The expected ids are those of transformers 4."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers

from jaxllm import UserError
from jaxllm.runs import migration
from jaxllm.text.tokenizer.pretrained import load_tokenizer
from jaxllm.text.tokenizer.tokenizer import set_bos_token


def save_tokenizer(directory, bos=None, **settings):
    """Saves a SentencePiece-style tokenizer with 354 tokens, in which "a" is [259, 324]."""
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
    ]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {token: index for index, token in enumerate(tokens)}, [], byte_fallback=True
        )
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(tokens[:3])
    set_bos_token(backend, bos)
    backend.save(str(directory / "tokenizer.json"))
    default_settings = {
        "tokenizer_class": "LlamaTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(default_settings | settings))
    return str(directory)


@pytest.mark.parametrize(
    ("settings", "text", "expected_ids"),
    [
        ({"add_bos_token": True}, "a", [1, 259, 324]),
        ({}, "a", [1, 259, 324]),
        ({"add_bos_token": False, "bos": 1}, "a", [259, 324]),
        (
            {"add_bos_token": False, "bos": 1, "tokenizer_class": "PreTrainedTokenizerFast"},
            "a",
            [1, 259, 324],
        ),
        ({"add_prefix_space": False}, "a", [1, 324]),
        (
            {
                "added_tokens_decoder": {
                    "354": {"content": "<x>", "special": True, "normalized": False}
                }
            },
            "<x>",
            [1, 354],
        ),
    ],
)
def test_config_options_are_applied_in_an_export(tmp_path, settings, text, expected_ids):
    load_tokenizer(save_tokenizer(tmp_path, **settings)).save(tmp_path / "out")
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == expected_ids
    )


def test_an_export_preserves_special_tokens_and_padding_side(tmp_path):
    source = save_tokenizer(
        tmp_path,
        padding_side="left",
        sep_token={"content": "<s>"},
        additional_special_tokens=["<unk>"],
    )
    load_tokenizer(source).save(tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.padding_side == "left"
    assert exported.sep_token_id == 1
    assert 0 in exported.all_special_ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "code of its own"),
        ({"auto_map": ["own.Tokenizer", None]}, "code of its own"),
        ({"added_tokens_decoder": {"400": {"content": "<x>"}}}, "the id 400"),
    ],
)
def test_a_config_that_would_change_ids_is_rejected(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(save_tokenizer(tmp_path, **settings))


def test_the_fingerprint_from_before_config_options_were_applied_is_recognized(tmp_path):
    original = load_tokenizer(save_tokenizer(tmp_path, tokenizer_class="PreTrainedTokenizerFast"))
    assert original.bos_id is None
    assert original.fingerprint in migration.iter_tokenizer_fingerprints(
        save_tokenizer(tmp_path, add_bos_token=True)
    )
