"""A policy that needs no model, and small suites for it."""

import json
import random
import re

from rlvr_lab import Task, evaluate
from rlvr_lab.policy import Completion

SUMS = [Task(f"s{n}", f"What is {n} + 100?", str(n + 100)) for n in range(30)]


def right_answer(text):
    return "Answer: " + str(sum(map(int, re.findall(r"(\d+) \+ (\d+)", text)[-1])))


class Guesser:
    """Right with chance `skill`. Like the local sampler, its draws depend on the seed and the whole batch."""

    def __init__(self, skill=0.5, truncated=0.0):
        self.skill, self.truncated, self.calls = skill, truncated, []

    def sample(self, prompts, *, n, max_tokens, temperature, seed):
        self.calls.append((prompts, n, seed))
        rng = random.Random(seed)

        def complete(prompt):
            text = right_answer(prompt[-1]["content"]) if rng.random() < self.skill else "Answer: 0"
            return Completion(f"({rng.random()})\n{text}", 5, rng.random() < self.truncated)

        return [[complete(prompt) for _ in range(n)] for prompt in prompts]


def quick(out, **options):
    return evaluate(out, **{"tasks": SUMS, "model": Guesser(), "watch": lambda *_: None} | options)


def stop_after(attempts):
    def watch(done, total):
        if done >= attempts:
            raise KeyboardInterrupt

    return watch


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_lines(file, change):
    file.write_text("".join(change(file.read_text().splitlines(keepends=True))))
