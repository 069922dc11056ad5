from collections import deque
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm import UserError
from jaxllm.config import MeshConfig
from jaxllm.hub.load import open_model
from jaxllm.infer import sampler
from jaxllm.infer.decode_batch import admit_prompts
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.model import Model, load
from jaxllm.infer.sampler import sample, stream_samples
from jaxllm.infer.sampling_params import SamplingParams
from jaxllm.kernels.attention import cudnn, decode_attention
from jaxllm.kernels.attention.blockwise_attention import ScoreOptions
from jaxllm.model.execution import Execution
from jaxllm.model.spec import ModelSpec
from jaxllm.parallel.mesh import make_mesh
from tests.gpus import mock_cudnn
from tests.hub.support import FAMILIES, make_hf_model

PROMPTS = [np.random.default_rng(n).integers(5, 300, n).tolist() for n in (1, 45, 7)]
GREEDY = SamplingParams(temperature=0)


def generate_greedily(reference, prompts, max_tokens, **options):
    """Returns the new tokens that transformers generates for each prompt."""
    token_limits = np.broadcast_to(max_tokens, len(prompts)).tolist()
    completions = []
    for prompt, token_limit in zip(prompts, token_limits, strict=True):
        ids = torch.tensor([prompt])
        output = reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=token_limit,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            **options,
        )
        completions.append(output[0, len(prompt) :].tolist())
    return completions


def get_tokens(samples):
    return [result.tokens for result in samples]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(model_directory):
    return make_hf_model(model_directory)


@pytest.fixture(scope="module")
def model(model_directory, reference):
    mesh = make_mesh(MeshConfig(), jax.devices()[:1])
    return DeviceModel.from_saved(open_model(model_directory), mesh=mesh)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_of_unequal_lengths_get_the_64_greedy_tokens_of_transformers(tmp_path, family):
    reference = make_hf_model(tmp_path, family)
    samples = sample(load(tmp_path).on_devices, PROMPTS, 64, GREEDY)
    assert get_tokens(samples) == generate_greedily(reference, PROMPTS, 64)


def test_equal_prompts_share_a_prefill_and_get_the_same_tokens(model, reference):
    prompts = [PROMPTS[1], PROMPTS[2], [0, *PROMPTS[2]]] * 4 + [PROMPTS[1]]
    admission = admit_prompts(deque([0, 3, 6, 1, 4, 2]), prompts, np.ones(16, bool), 1)
    assert list(admission.prompt_indices.values()) == [0, 3, 6, 1, 4]
    assert admission.prefill_indices.tolist() == [0, 3]
    samples = sample(model, prompts, 9, GREEDY)
    assert get_tokens(samples) == generate_greedily(reference, prompts, 9)


def test_a_finished_sequence_takes_the_next_prompt_and_the_batch_size_changes_no_sample(
    model, reference
):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(5, 300, rng.integers(1, 80)).tolist() for _ in range(14)]
    token_limits = [70] + [3, 9] * 6 + [1]
    samples = sample(model, prompts, token_limits, GREEDY, rows=4)
    assert get_tokens(samples) == generate_greedily(reference, prompts, token_limits)

    steps = stream_samples(
        model, [[9]] * 14, token_limits, GREEDY, (), 0, range(14), batch_size=4, yield_interval=1
    )
    assert len(list(steps)) == 70  # meanwhile, the other three sequences serve all other prompts

    sample_randomly = partial(
        sample, model, prompts, token_limits, SamplingParams(0.8), stop_ids=range(5, 20), seed=3
    )
    assert get_tokens(sample_randomly(rows=4)) == get_tokens(sample_randomly(rows=16))


def test_a_cpu_shrinks_the_batch_for_a_long_tail_without_changing_the_tokens(
    model, reference, monkeypatch
):
    batch_sizes = []
    select_caches = sampler.select_caches

    def record_batch_size(caches, batch_indices):
        batch_sizes.append(len(batch_indices))
        return select_caches(caches, batch_indices)

    monkeypatch.setattr(sampler, "select_caches", record_batch_size)
    prompts = [[5 + index] * (1 + index % 5) for index in range(18)]
    token_limits = [3, 5, 80, 2, 9, 7] * 3
    samples = sample(model, prompts, token_limits, GREEDY, rows=16)
    assert get_tokens(samples) == generate_greedily(reference, prompts, token_limits)
    assert batch_sizes == [8]


@pytest.mark.parametrize(
    ("window", "softcap", "sinks"), [(None, None, None), (70, 3.0, np.float32([0, 1, -1, 2]))]
)
def test_decode_attention_reads_no_block_that_is_empty_or_outside_the_window(
    window, softcap, sinks
):
    rng = np.random.default_rng(0)
    positions = np.array([[0, 1], [63, 64], [190, 191]])
    q = rng.normal(size=(3, 2, 4, 8)).astype(np.float32)
    cache = rng.normal(size=(2, 2, 3, 2, 256, 8)).astype(np.float32)

    def run_kernel(kernel):
        options = ScoreOptions(window, softcap, sinks)
        attend = jax.jit(
            lambda q, cache, layer, positions: kernel(q, cache, layer, positions, options)
        )
        return attend(q, cache.copy(), 1, positions)

    expected = run_kernel(decode_attention.attend_reference)
    cache[:, 0] = np.nan  # the other layer
    cache[:, 1, 0, :, 64:] = np.nan
    cache[:, 1, :, :, 192:] = np.nan
    if window:
        cache[:, 1, 2, :, :64] = np.nan
    actual = run_kernel(decode_attention.attend_filled_blocks)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("overrun", [0, 1])
def test_a_gpu_samples_through_cudnn_unless_it_reads_past_the_end_of_a_sequence(
    model, reference, monkeypatch, capsys, overrun
):
    mock_cudnn(monkeypatch)
    attend_key_prefix = cudnn.attend_key_prefix
    query_dtypes = []

    def attend_with_overrun(q, keys, values, lengths):
        query_dtypes.append(q.dtype)
        return attend_key_prefix(q, keys, values, lengths + overrun)

    monkeypatch.setattr(decode_attention, "list_decode_kernels", lambda *_: ["cudnn", "reference"])
    monkeypatch.setattr(cudnn, "attend_key_prefix", attend_with_overrun)
    samples = sample(model, PROMPTS, 9, GREEDY)
    assert get_tokens(samples) == generate_greedily(reference, PROMPTS, 9)
    # The kernel's verification runs in bfloat16, and this model in float32.
    assert (np.float32 in query_dtypes) == (overrun == 0)
    assert ("kernel is skipped" in capsys.readouterr().err) == (overrun > 0)


def test_the_repetition_penalty_matches_transformers_when_streamed(model, reference):
    sampling_params = SamplingParams(0, repetition_penalty=1.5)
    *_, final_samples = stream_samples(
        model, PROMPTS, 30, sampling_params, (), 0, range(3), yield_interval=7
    )
    expected = generate_greedily(reference, PROMPTS, 30, repetition_penalty=1.5)
    assert [final_samples[index].tokens for index in range(3)] == expected


@given(
    st.integers(0, 999),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 9]),
    st.floats(0.05, 0.99),
)
def test_the_filters_keep_the_tokens_that_transformers_keeps(seed, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).normal(0, 2, (3, 50)).astype(np.float32)
    warpers = [transformers.TopKLogitsWarper(top_k or 50), transformers.TopPLogitsWarper(top_p)]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits) / temperature)
    with jax.disable_jit():
        actual = SamplingParams(temperature, top_k, top_p).filter_logits(logits, None)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_logprobs_match_a_forward_pass_and_include_the_stop_token(model, reference):
    stop_ids = range(5, 40)
    samples = sample(model, PROMPTS, 100, SamplingParams(0.6), stop_ids)
    assert len({len(actual.tokens) for actual in samples}) > 1
    for prompt, actual in zip(PROMPTS, samples, strict=True):
        assert actual.finish == "stop"
        first_stop_index = [token in stop_ids for token in actual.tokens].index(True)
        assert first_stop_index == len(actual.tokens) - 1
        logits = reference(torch.tensor([prompt + actual.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.6).log_softmax(-1)[range(len(actual.tokens)), actual.tokens]
        np.testing.assert_allclose(actual.logprobs, expected, atol=1e-4)


def test_token_frequencies_match_the_probabilities_of_the_model(model, reference):
    tokens = [
        result.tokens[0]
        for seed in range(500)
        for result in sample(model, [[7]] * 4, 1, SamplingParams(0.6), seed=seed)
    ]
    probabilities = (reference(torch.tensor([[7]])).logits[0, 0] / 0.6).softmax(-1).numpy()
    expected_counts = 2000 * probabilities
    actual_counts = np.bincount(tokens, minlength=len(probabilities))
    assert (np.abs(actual_counts - expected_counts) < 5 * np.sqrt(expected_counts) + 3).all()


@given(st.integers(0, 999), st.integers(2, 700))
@settings(max_examples=5)
def test_blockwise_sampling_follows_the_softmax_and_never_takes_a_filtered_token(seed, vocab_size):
    rng = np.random.default_rng(seed)
    sample_count = 20_000
    is_allowed = rng.random(vocab_size) < 0.5
    logits = np.where(is_allowed, rng.normal(0, 2, vocab_size), -np.inf).astype(np.float32)
    logits[128:256] = -np.inf
    logits[-1] = 1
    keys = jax.random.split(jax.random.key(seed), sample_count)
    tokens = SamplingParams().sample_tokens(np.tile(logits, (sample_count, 1)), keys)
    expected_counts = sample_count * torch.tensor(logits).softmax(0).numpy()
    actual_counts = np.bincount(tokens, minlength=vocab_size)
    tolerance = 5 * np.sqrt(expected_counts) + np.where(expected_counts > 0, 3, 0)
    assert (np.abs(actual_counts - expected_counts) <= tolerance).all()


def test_lengths_seeds_and_temperatures_cause_no_compilation_and_sequences_are_independent(model):
    def count_compilations():
        return sampler.run_decode._cache_size(), sampler.run_prefill._cache_size()

    original = sample(model, PROMPTS, 20, SamplingParams(0.6), seed=1)[0]
    expected_compilations = count_compilations()
    other_prompts = [PROMPTS[0], [9] * 90, [3], [4]]
    in_other_batch = sample(model, other_prompts, 31, SamplingParams(0.6), seed=1)[0]
    assert in_other_batch.tokens[:20] == original.tokens
    with_other_seed = sample(model, PROMPTS, 20, SamplingParams(0.9), [0], seed=2)[0]
    assert with_other_seed.tokens != original.tokens
    assert count_compilations() == expected_compilations


def test_a_sample_ends_at_the_context_length_and_a_longer_prompt_is_rejected(model):
    samples = sample(model, [[9] * 150, [9], [9]], 30, SamplingParams(0.6))
    assert [len(result.tokens) for result in samples[:2]] == [10, 30]
    assert [result.finish for result in samples[:2]] == ["length", "length"]
    with pytest.raises(UserError, match="Prompt 2 has 160 tokens"):
        sample(model, [[9], [9] * 160], 30)
    with pytest.raises(UserError, match="outside the vocabulary"):
        sample(model, [[9999]], 30)


def test_ids_beyond_the_tokenizers_vocabulary_are_never_sampled(tmp_path):
    make_hf_model(tmp_path, spare_rows=400)
    model = load(tmp_path).on_devices
    (result,) = sample(model, [[9]], 150, SamplingParams(5.0))
    assert max(result.tokens) < model.tokenizer.vocab_size


def test_scanned_and_sharded_parameters_give_the_text_of_one_device(tmp_path, use_devices):
    def complete_prompts(model):
        completions = model.complete(["the cat", "a", ""], max_tokens=64, seed=0)
        return [completion.text for completion in completions]

    make_hf_model(tmp_path)
    expected = complete_prompts(load(tmp_path))
    use_devices(8)
    saved = open_model(tmp_path)
    mesh = make_mesh(MeshConfig(data=2, fsdp=2, tensor=2))
    spec = ModelSpec(saved.config, Execution(scan=True))
    params = saved.load_weights(spec, mesh)
    model = Model(DeviceModel(spec, saved.tokenizer, 160, params, mesh))
    assert complete_prompts(model) == expected
    assert all(expected)
    assert not any(param.is_deleted() for param in params.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_models_give_the_64_greedy_tokens_of_transformers(name):
    model = load(name).on_devices
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [model.tokenizer.encode("The history of the printing press begins")]
    samples = sample(model, prompts, 64, GREEDY)
    assert get_tokens(samples) == generate_greedily(reference, prompts, 64)
