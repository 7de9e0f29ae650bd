"""Tokens a second for groups of 8: our sampler beside `model.generate`, in turn. Run it on an idle machine."""

import argparse
import json
import time

import torch

from rlvr_lab import LocalPolicy, word_problems
from rlvr_lab.policy.device import reusing_memory
from rlvr_lab.policy.prompts import as_messages
from rlvr_lab.training.recipes import ANSWER_TEMPLATE, SMALL_MODEL

GROUP = 8


def ours(policy: LocalPolicy, prompts: list[str], max_tokens: int, seed: int) -> int:
    groups = policy.sample(prompts, n=GROUP, max_tokens=max_tokens, seed=seed, template=ANSWER_TEMPLATE)
    return sum(completion.tokens for group in groups for completion in group)


def generate(policy: LocalPolicy, prompts: list[str], max_tokens: int, seed: int) -> int:
    encoded = [
        policy.encode(policy.render(as_messages(prompt, template=ANSWER_TEMPLATE))) for prompt in prompts
    ]
    batch = policy.tokenizer.pad({"input_ids": encoded}, return_tensors="pt")
    torch.manual_seed(seed)
    with torch.inference_mode(), reusing_memory():  # The allocator setting that our sampler uses.
        output = policy.model.generate(
            **batch, do_sample=True, top_k=0, max_new_tokens=max_tokens, num_return_sequences=GROUP
        )
    stopped = torch.isin(
        output[:, batch["input_ids"].shape[1] :], torch.tensor(list(policy.stop_tokens()))
    ).int()
    return int((stopped.cumsum(dim=1) - stopped == 0).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=4, help="groups in a batch")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    policy = LocalPolicy(arguments.model, device="cpu")
    prompts = [task.prompt for task in word_problems(arguments.prompts * arguments.batches)]
    tokens, seconds = {ours: 0, generate: 0}, {ours: 0.0, generate: 0.0}
    for sampler in tokens:
        sampler(policy, prompts[:1], 2, 0)  # Warm up.
    for batch in range(arguments.batches):
        for sampler in tokens:
            start = time.perf_counter()
            tokens[sampler] += sampler(
                policy, prompts[batch :: arguments.batches], arguments.max_tokens, batch
            )
            seconds[sampler] += time.perf_counter() - start
    rates = {sampler.__name__: tokens[sampler] / seconds[sampler] for sampler in tokens}
    speedup = rates["ours"] / rates["generate"]
    text = f"ours {rates['ours']:.0f} tokens/s, model.generate {rates['generate']:.0f} tokens/s: {speedup:.2f} times"
    print(json.dumps({"speedup": speedup, "tokens_per_second": rates}) if arguments.json else text)


if __name__ == "__main__":
    main()
