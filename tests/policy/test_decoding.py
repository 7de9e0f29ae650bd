import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rlvr_lab.policy import matmul, scoring
from rlvr_lab.policy.decoding import is_plain_llama
from rlvr_lab.policy.sampling import sample_tokens
from rlvr_lab.policy.scoring import ActivationCache, add_gradient
from tests.tiny import save_tiny_model

ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "biases everywhere": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide heads, tied embeddings": ("llama", {"head_dim": 16, "tie_word_embeddings": True}),
    "Llama 3's positions": (
        "llama",
        {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "Qwen2 with YaRN": ("qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "a large vocabulary": ("llama", {"vocab_size": 9000}),
}


@pytest.fixture(params=["torch", "both", "onednn"] if matmul._X86 else ["torch"])
def every_library(request, monkeypatch):
    monkeypatch.setattr(matmul, "_X86", request.param != "torch")
    monkeypatch.setattr(matmul, "_AVOID_MKL", request.param == "onednn")


def shaken(folder, kind="llama", **options):
    """A new model's norms are all 1 and its biases all 0, which would hide a slip in either."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(kind, folder, **options))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.1 * torch.randn(weights.shape, generator=generator)
    return model


def logprobs_alone(model, prompt, completion):
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=-1)[range(len(completion)), completion]


def assert_samples_as_transformers_would(model, rows):
    prompts = [[1, 5, 6, *range(10, 11 + row % 3)] for row in range(rows)]
    generator = torch.Generator().manual_seed(0)
    samples = sample_tokens(model, prompts, max_tokens=6, temperature=1, stop=set(), generator=generator)
    for prompt, sample in zip(prompts, samples, strict=True):
        truth = logprobs_alone(model, prompt, sample.tokens)
        assert sample.logprobs == pytest.approx(truth.tolist(), abs=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fused_step_is_the_models_own(variant, tmp_path, every_library):
    kind, options = VARIANTS[variant]
    model = shaken(tmp_path, kind, **options)
    assert is_plain_llama(model)
    for rows in (1, 3, 20):  # Each has its own memory order and padding.
        assert_samples_as_transformers_would(model, rows)


@pytest.mark.parametrize("change", ["activation", "hook", "lora"])
def test_a_model_that_is_not_plain_runs_its_own_code(change, tmp_path):
    model = shaken(tmp_path, hidden_act="gelu" if change == "activation" else "silu")
    if change == "hook":
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    if change == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    assert not is_plain_llama(model)
    assert_samples_as_transformers_would(model, 5)


def test_gradients_added_in_place_are_autograds(tmp_path, every_library):
    model = shaken(tmp_path, attention_bias=True, tie_word_embeddings=True)
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    prompt, completion, weights = (1, 5, 6), (7, 8, 9), torch.tensor([[1.0, -2.0, 0.5]])
    (2 * weights[0] * logprobs_alone(model, prompt, list(completion))).sum().backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    for _ in range(2):  # The first call makes each gradient, and the second adds to it.
        add_gradient(model, [(prompt, completion)], weights, temperature=1)
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("capacity", "cached"), [(1000, "all"), (36, "some"), (3, "none")])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gradient_from_cached_activations_is_autograds(variant, capacity, cached, tmp_path):
    kind, options = VARIANTS[variant]
    model = shaken(tmp_path, kind, **options)
    prompts = [(1, 5, 6, *range(10, 11 + row % 3)) for row in range(18)]
    generator, kept = torch.Generator().manual_seed(0), ActivationCache(model, capacity)
    stop = set(range(0, 9000, 4))
    samples = sample_tokens(
        model, prompts, max_tokens=9, temperature=0.7, stop=stop, generator=generator, activations=kept
    )
    pairs = [(prompt, tuple(sample.tokens)) for prompt, sample in zip(prompts, samples, strict=True)]
    found = {prompt + completion[:-1] in kept for prompt, completion in pairs}
    assert found == {"all": {True}, "some": {True, False}, "none": {False}}[cached]

    weights = torch.zeros(len(pairs), 9)
    for row, (prompt, completion) in enumerate(pairs[1:], start=1):  # The first teaches nothing.
        weights[row, : len(completion)] = torch.randn(len(completion), generator=generator)
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / 0.7
        (
            weights[row, : len(completion)] * logits.log_softmax(dim=-1)[range(len(completion)), completion]
        ).sum().backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    add_gradient(model, pairs, weights, temperature=0.7, activations=kept)
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-3)


def test_an_activation_cache_never_passes_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "ACTIVATION_BYTES", 100_000)
    assert (
        50_000
        < sum(layer.nbytes for layer in ActivationCache(shaken(tmp_path), 10**6).layers[:-1])
        <= 100_000
    )
