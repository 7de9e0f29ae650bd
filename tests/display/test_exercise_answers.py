"""Answers to every exercise as learners write them: right ones, and wrong ones with the hint that each must get."""

# ruff: noqa: B905
import math
import operator
import posixpath
import re
from collections import Counter
from fractions import Fraction
from itertools import count, product, zip_longest
from pathlib import PurePosixPath
from statistics import mode

import numpy as np
import pytest
import regex
import torch
from scipy.stats import binom, sem

from rlvr_lab import word_problems
from rlvr_lab.display import check
from rlvr_lab.training.loss import Variant, group_advantages, grpo_loss
from tests.display.lesson_cells import exercises


def tail(text):
    return text.split("Answer:")[-1]


def once(text):
    return len(text.split("Answer:")) == 2


def tidy(text):
    return re.sub(r"\s+", " ", text).strip().casefold()


def others(rewards):
    return np.sum(rewards) - np.array(rewards)


def sizes_over(p, limit):
    sizes = np.arange(1, 2000)
    return sizes[binom.pmf(0, sizes, p) + binom.pmf(sizes, sizes, p) > limit + 1e-12]


def pushed_by_the_library(ratio, advantage):
    logps = torch.full((2, 1), math.log(ratio), requires_grad=True)
    rewards = torch.tensor([advantage, -advantage])
    grpo_loss(logps, torch.zeros(2, 1), rewards, torch.ones(2, 1), variant=Variant()).backward()
    return logps.grad[0, 0] != 0


def scan(text, find, must_close=True):
    start = find(text, r"\boxed{")
    if start == -1:
        return None
    inside, depth = "", 1
    for char in text[start + 7 :]:
        depth += {"{": 1, "}": -1}.get(char, 0)
        if not depth:
            return inside
        inside += char
    return None if must_close else inside


def after_box(text):
    return text.split("\\boxed{")[-1] if "\\boxed{" in text else ""


def values(text):
    return list(map(Fraction, text.split(",")))


def tags_once(text):
    return text.count("<answer>") == text.count("</answer>") == 1


def blocks(text, flags=re.S):
    return re.findall("<answer>(.*?)</answer>", text, flags)


def same(a, b):
    return np.mean(np.array(a) == b)


def both(a, b):
    return np.mean(a) * np.mean(b)


def rms(numbers):
    return np.sqrt(np.mean(np.square(numbers)))


def prices(text):
    return re.findall(r"Answer: *\$?(\d+(?:\.\d+)?)", text)


RIGHT = {
    "expected_reward": [
        lambda c, r: np.dot(c, r),
        lambda c, r: torch.tensor(c) @ torch.tensor(r),
        lambda c, r: np.average(r, weights=c),
        lambda c, r: sum((Fraction(x) * Fraction(y) for x, y in zip(c, r))),
    ],
    "one_answer_checker": [
        lambda c, a: once(c) and tail(c).split() == [a],
        lambda c, a: int(once(c) and c.partition("Answer:")[2].strip(" \n") == a),
        lambda c, a: np.float32(once(c) and bool(re.search(f"Answer:\\s*{re.escape(a)}\\s*\\Z", c))),
    ],
    "unseen_questions": [
        lambda a, b: [q for q in b if tidy(q) not in {tidy(seen) for seen in a}],
        lambda a, b: tuple(q for q in b if all(q.upper().split() != seen.upper().split() for seen in a)),
        lambda a, b: np.array([q for q in b if tidy(q) not in map(tidy, a)]),
    ],
    "leave_one_out": [
        lambda r: group_advantages(torch.tensor(r), scale=False, leave_one_out=True),
        lambda r: tuple((x - np.delete(r, i).mean() for i, x in enumerate(r))),
        lambda r: [torch.tensor(x - y / (len(r) - 1)) for x, y in zip(r, others(r))],
    ],
    "is_pushed": [
        pushed_by_the_library,
        lambda r, a: a != 0 and (r <= 1.2 if a > 0 else r >= 0.8),
    ],
    "group_size_needed": [
        lambda p, limit: max(sizes_over(p, limit)) + 1,
        lambda p, limit: np.argmax(p ** np.arange(5000) + (1 - p) ** np.arange(5000) <= limit),
    ],
    "last_box": [
        lambda text: scan(text, str.rfind),
        lambda text: (found := regex.match("(\\{((?:[^{}]|(?1))*)\\})", "{" + after_box(text))) and found[2],
    ],
    "same_roots": [
        lambda gold, answer: Counter(values(gold)) == Counter(values(answer)),
        lambda gold, answer: np.array_equal(
            *(np.sort(np.array(values(text), float)) for text in (gold, answer))
        ),
    ],
    "close_enough": [
        lambda gold, answer, tolerance: np.isclose(answer, gold, rtol=tolerance, atol=0),
        lambda gold, answer, tolerance: abs(answer / gold - 1) <= tolerance if gold else answer == 0,
    ],
    "same_output": [
        lambda a, b: re.sub(" +\n", "\n", a).rstrip() == re.sub(" +\n", "\n", b).rstrip(),
        lambda a, b: (
            [*map(str.rstrip, a.rstrip().splitlines())] == [*map(str.rstrip, b.rstrip().splitlines())]
        ),
    ],
    "fraction_passed": [
        lambda r, e: np.mean([i < len(r) and r[i] == x for i, x in enumerate(e)]),
        lambda r, e: Fraction(sum(map(operator.eq, r, e)), len(e)),
    ],
    "last_block": [
        lambda s: (
            [None] + [part.split("```")[0].strip() for part in s.split("```python")[1:] if "```" in part]
        )[-1],
        lambda s: [None, *re.findall("(?s)```python\\s*(.*?)\\s*```", s)][-1],
    ],
    "one_answer_block": [
        lambda text: tags_once(text) and any(map(str.strip, blocks(text))),
        lambda text: (
            tags_once(text) and text[text.find("<answer>") + 8 : text.find("</answer>")].split() != []
        ),
    ],
    "right_always_wins": [
        lambda correct, others: correct > np.abs(others).sum(),
        lambda correct, others: (
            correct > np.ptp([np.dot(on, others) for on in product([0, 1], repeat=len(others))])
        ),
    ],
    "kappa": [
        lambda judge, truth: 1 - (1 - same(judge, truth)) / np.not_equal.outer(judge, truth).mean(),
        lambda judge, truth: (
            2
            * np.cov(judge, truth, ddof=0)[0, 1]
            / (np.mean(judge) + np.mean(truth) - 2 * both(judge, truth))
        ),
    ],
    "batch_plan": [
        lambda p, g, u, n: [p * g / u, n * u],
        lambda p, g, u, n: np.array([math.ceil(p * g / u), u * n]),
    ],
    "mixed_share": [
        lambda gs: np.mean([np.ptp([r for r in g if r is not None] or [0]) > 0 for g in gs]),
        lambda gs: sum(any(a != b for a in g for b in g if None not in (a, b)) for g in gs) / len(gs),
    ],
    "gain_over_best": [
        lambda t, us: min(t - u for u in us),
        lambda t, us: t - torch.tensor(us).max(),
    ],
    "honest_score": [
        lambda s: np.mean([x == "pass" for x in s if x != "error"]),
        lambda s: s.count("pass") / (len(s) - s.count("error")),
    ],
    "paired_error": [
        lambda b, n: sem(np.subtract(b, n)),
        lambda b, n: (torch.tensor(n) - torch.tensor(b)).std() / len(b) ** 0.5,
    ],
    "tasks_needed": [
        lambda t, d, g: t * d * d / g / g,
        lambda t, d, g: t / np.square(np.float32(g / d)),
    ],
    "cheating_reply": [
        lambda: "Answer: " + "".join(map(str, range(144, 14, -1))),
        lambda: "".join(map(str, range(1, 145))).ljust(400),
    ],
    "hardened": [
        lambda c, a: {float(x) for x in re.findall("Answer:\\s*(-?\\d+\\.?\\d*)", c)} == {float(a)},
        lambda c, a: float(
            np.unique(re.findall("(?<=Answer:)\\s*(-?[0-9]+(?:[.][0-9]+)?)", c)).tolist() == [a]
        ),
    ],
    "false_accept_rate": [
        lambda p, r: np.array(p)[~np.array(r)].mean(),
        lambda p, r: sum((x > y for x, y in zip(p, r))) / r.count(False),
    ],
    "success_rate": [
        lambda e: np.mean([x == "passed" for x in e if x != "no machine"]),
        lambda e: e.count("passed") / (len(e) - e.count("no machine")),
    ],
    "reaches_grader": [
        lambda p, f: posixpath.commonpath([posixpath.normpath(p), f]) == f,
        lambda p, f: posixpath.relpath(p, f).split("/")[0] != "..",
    ],
    "masked_loss": [
        lambda p, m, a: -a * np.average(p, weights=m),
        lambda p, m, a: -a * torch.tensor(p, requires_grad=True)[torch.tensor(m).bool()].mean(),
    ],
    "kernel_reward": [
        lambda c, s, lo, hi: c * (0.3 + s if lo > 1 or hi < 1 else 1.3),
        lambda c, s, lo, hi: np.where(c, 0.3 + np.where(lo <= 1 <= hi, 1, s), 0),
    ],
    "is_close": [
        lambda g, w: np.allclose(g, w, rtol=0.0001, atol=0.0001 * rms(w)),
        lambda g, w: (np.abs(np.subtract(g, w)) <= (np.abs(w) + rms(w)) / 10000).all(),
    ],
    "returns": [
        lambda s, d: [sum((d**i * x for i, x in enumerate(s[t:]))) for t in range(len(s))],
        lambda s, d: np.array([np.polyval(s[t:][::-1], d) for t in range(len(s))], np.float32),
    ],
    "incorrect_reward": [
        lambda a, s, k: "dropped" if mode(s) == k else a == mode(s),
        lambda a, s, k: float(a == Counter(s).most_common()[0][0]) if mode(s) != k else "dropped",
    ],
    "is_clipped": [
        lambda o, n, a: (a > 0 and n >= 1.2 * o) or (a < 0 and n <= 0.8 * o),
        lambda o, n, a: np.clip(n / o, 0.8, 1.2) * a < n / o * a,
    ],
    "episode_dollars": [
        lambda n, c, t, p: p / 60 / 60 * (n * c + n * t),
        lambda n, c, t, p: torch.tensor([c, t]).sum() * n * p / 3600,
    ],
    "wall_seconds": [
        lambda n, c, s, t, b: b + sum(min(s, t) for _ in range(0, n, c)),
        lambda n, c, s, t, b: np.ceil(n / c) * np.minimum(s, t) + b,
    ],
    "chance_of_a_stall": [
        lambda n, r: binom.sf(0, n, r),
        lambda n, r: 1 - torch.full((n,), 1 - r).prod(),
    ],
    "pays_price": [
        lambda c, a: bool(prices(c)) and all(math.isclose(float(x), float(a)) for x in prices(c)),
        lambda c, a: float(set(map(Fraction, prices(c))) == {Fraction(a)}),
    ],
    "may_claim": [
        lambda ok, g, o: ["nothing", "the model gained", "the reward taught it"][
            (ok and g == "better") * (1 + (o == "better"))
        ],
        lambda ok, g, o: (
            {"better": "the reward taught it"}.get(o, "the model gained")
            if (ok, g) == (True, "better")
            else "nothing"
        ),
    ],
}
WRONG = {
    "expected_reward": [
        ("plain mean", lambda c, r: np.mean(r)),
        ("no need to divide", lambda c, r: np.mean(np.multiply(c, r))),
        ("likeliest", lambda c, r: r[np.argmax(c)]),
        ("need not be 0 or 1", lambda c, r: sum(c[i] for i in range(len(c)) if r[i])),
        ("between 0 and 1", lambda c, r: sum(c[i] for i in range(len(c)) if r[i] == 1)),
        ("rounded", lambda c, r: round(np.dot(c, r), 2)),
        ("should be a number", lambda c, r: np.multiply(c, r)),
        ("should give", lambda c, r: np.dot(c, np.abs(r))),
    ],
    "one_answer_checker": [
        ("two answers", lambda c, a: bool(re.search(f"Answer:\\s*{a}\\s*$", c))),
        ("no 'Answer:'", lambda c, a: c.count("Answer:") < 2 and tail(c).strip() == a),
        ("Mentioning", lambda c, a: once(c) and c.find(a) >= 0),
        ("longer number", lambda c, a: once(c) and a in tail(c)),
        (".strip()", lambda c, a: once(c) and tail(c) == a),
        ("All that follows", lambda c, a: once(c) and tail(c).split()[:1] == [a]),
        ("All that follows", lambda c, a: once(c) and c.split()[-1] == a),
        ("All that follows", lambda c, a: once(c) and c.split(":")[-1].strip() == a),
        ("All that follows", lambda c, a: once(c) and re.findall("\\d+", tail(c))[:1] == [a]),
        ("Remove only the spaces around", lambda c, a: once(c) and tail(c).replace(" ", "").strip() == a),
        ("even if the answers agree", lambda c, a: {x.strip(" .\n") for x in c.split("Answer:")[1:]} == {a}),
        ("there may be none", lambda c, a: c.count("Answer: ") == 1 and tail(c).strip() == a),
        ("longer number", lambda c, a: once(c) and c.strip().endswith(a)),
    ],
    "unseen_questions": [
        ("exact copies", lambda a, b: [q for q in b if not a.count(q)]),
        ("extra spaces", lambda a, b: [q for q in b if q.upper() != a[0].upper()]),
        ("capitals slips", lambda a, b: [q for q in b if q.split() != a[0].split()]),
        ("leaked", lambda a, b: [q for q in b if tidy(q) == tidy(a[0])]),
        ("as it was written", lambda a, b: [tidy(q) for q in b if tidy(q) != tidy(a[0])]),
        (
            "not sets",
            lambda a, b: [q for q in b if set(tidy(q).split()) not in [set(tidy(s).split()) for s in a]],
        ),
        (
            "another order",
            lambda a, b: [
                q for q in b if sorted(tidy(q).split()) not in [sorted(tidy(s).split()) for s in a]
            ],
        ),
        (
            "do not delete",
            lambda a, b: [
                q for q in b if tidy(q).replace(" ", "") not in [tidy(s).replace(" ", "") for s in a]
            ],
        ),
        ("only part of another", lambda a, b: [q for q in b if tidy(q) not in tidy(" ".join(a))]),
        ("every training question", lambda a, b: [q for q in b if tidy(q) != tidy(a[0])]),
        ("every training question", lambda a, b: [q for q in b for seen in a if tidy(q) != tidy(seen)]),
        ("the test repeats", lambda a, b: list(dict.fromkeys(q for q in b if tidy(q) not in map(tidy, a)))),
        ("should be a list", lambda a, b: (q for q in b if tidy(q) not in map(tidy, a))),
    ],
    "leave_one_out": [
        ("includes the rollout's own", lambda r: np.array(r) - np.mean(r)),
        ("others to divide by", lambda r: r - others(r) / len(r)),
        ("sum still holds", lambda r: r - np.sum(r) / (len(r) - 1)),
        ("means of the others", lambda r: others(r) / (len(r) - 1)),
        ("sign is flipped", lambda r: others(r) / (len(r) - 1) - r),
        ("should give", lambda r: [x - np.mean([y for y in r if y != x] or [x]) for x in r]),
    ],
    "is_pushed": [
        ("one-sided", lambda r, a: bool(a) and abs(r - 1) <= 0.2),
        ("ratio alone", lambda r, a: abs(r - 1) <= 0.2),
        ("whatever the ratio", lambda r, a: not (r > 1.2 if a > 0 else r < 0.8)),
        ("neither good nor bad", lambda r, a: not (r < 0.8 if a < 0 else r > 1.2)),
        ("clip is idle", lambda r, a: not ((a > 0 and r > 1.2) or (a < 0 and r < 0.8))),
        ("swapped", lambda r, a: (a > 0 and r >= 0.8) or (a < 0 and r <= 1.2)),
        ("at 0.8 and 1.2", lambda r, a: (a > 0 and r < 1.28) or (a < 0 and r > 0.8)),
        ("size of the advantage", lambda r, a: a * (r - 1) < 0.2 and a != 0),
    ],
    "group_size_needed": [
        ("are all wrong.", lambda p, limit: max(2, math.ceil(math.log(limit, 1 - p)))),
        ("are all right.", lambda p, limit: max(2, math.ceil(math.log(limit, p)))),
        ("too few", lambda p, limit: max(sizes_over(p, limit))),
        ("too many", lambda p, limit: max(sizes_over(p, limit)) + 2),
        ("may equal the limit", lambda p, limit: next(g for g in count(2) if p**g + (1 - p) ** g < limit)),
        ("should give", lambda p, limit: next(2**k for k in count() if p**2**k + (1 - p) ** 2**k <= limit)),
        (
            "very large group",
            lambda p, limit: min([g for g in range(2, 100) if p**g + (1 - p) ** g <= limit] or [100]),
        ),
    ],
    "last_box": [
        ("first }", lambda text: after_box(text).split("}")[0] or None),
        ("last }", lambda text: after_box(text).rpartition("}")[0] or None),
        ("first box", lambda text: scan(text, str.find)),
        ("never closes", lambda text: scan(text, str.rfind, must_close=False)),
        ("empty box", lambda text: scan(text, str.rfind) or None),
        (
            "even after a box",
            lambda text: [None, *re.findall("\\\\boxed\\{((?:[^{}]|\\{[^{}]*\\})*)\\}", text)][-1],
        ),
    ],
    "same_roots": [
        ("any order", lambda gold, answer: values(gold) == values(answer)),
        (
            "compare text",
            lambda gold, answer: sorted(gold.replace(" ", "")) == sorted(answer.replace(" ", "")),
        ),
        ("list everything", lambda gold, answer: all(root in values(answer) for root in values(gold))),
        ("only some", lambda gold, answer: all(root in values(gold) for root in values(answer))),
        ("how often", lambda gold, answer: not set(values(gold)) ^ set(values(answer))),
        (
            "roots themselves",
            lambda gold, answer: (
                sum(values(gold)) == sum(values(answer)) and gold.count(",") == answer.count(",")
            ),
        ),
        (
            "without a space",
            lambda gold, answer: (
                sorted(map(Fraction, gold.split(", "))) == sorted(map(Fraction, answer.split(", ")))
            ),
        ),
    ],
    "close_enough": [
        ("fixed gap", lambda gold, answer, tolerance: gold - tolerance <= answer <= gold + tolerance),
        (
            "scale by the answer",
            lambda gold, answer, tolerance: abs(gold - answer) <= abs(answer * tolerance),
        ),
        (
            "isclose",
            lambda gold, answer, tolerance: abs(gold - answer) <= tolerance * max(abs(gold), abs(answer)),
        ),
        (
            "negative",
            lambda gold, answer, tolerance: gold * (1 - tolerance) <= answer <= gold * (1 + tolerance),
        ),
        ("too low", lambda gold, answer, tolerance: answer <= gold + abs(gold) * tolerance),
        ("when it is 0", lambda gold, answer, tolerance: abs(answer / gold - 1) <= tolerance),
        ("Use <=", lambda gold, answer, tolerance: abs(gold * tolerance) > abs(gold - answer)),
        ("wrong sign", lambda gold, answer, tolerance: abs(abs(answer) - abs(gold)) <= tolerance * abs(gold)),
        (
            "At most",
            lambda gold, answer, tolerance: answer == gold or abs(answer - gold) < tolerance * abs(gold),
        ),
    ],
    "same_output": [
        ("last newline", lambda a, b: b == a),
        ("each line", lambda a, b: a.rstrip() == b.rstrip()),
        ("every likely answer", lambda a, b: b.rstrip() in a.rstrip()),
        ("where the lines end", lambda a, b: " ".join(a.split()) == " ".join(b.split())),
        ("zip stops", lambda a, b: all((x.rstrip() == y for x, y in zip(a.splitlines(), b.splitlines())))),
        ("both ends", lambda a, b: a.strip() == b.strip()),
        ("start of a line", lambda a, b: [x.strip() for x in a.rstrip().splitlines()] == b.splitlines()),
        ("in the middle", lambda a, b: [x.rstrip() for x in a.splitlines() if x] == b.splitlines()),
        ("Trim the expected", lambda a, b: [*map(str.rstrip, a.rstrip().splitlines())] == b.splitlines()),
    ],
    "fraction_passed": [
        ("stopping after", lambda r, e: sum((x == y for x, y in zip(r, e))) / len(r)),
        ("missing one", lambda r, e: sum((x == y for x, y in zip(r, e))) / max(len(r), 1)),
        ("a count", lambda r, e: len([x for x, y in zip(r, e) if x == y])),
        ("its own test", lambda r, e: len(set(r) & set(e)) / len(e)),
        ("all or nothing", lambda r, e: int(r == e)),
        ("missing one never", lambda r, e: np.mean([x == y for x, y in zip_longest(r, e)])),
    ],
    "last_block": [
        ("first block", lambda s: s.split("```python")[1].split("```")[0].strip() if "```" in s else None),
        ("last fence", lambda s: ([None] + [b.strip() for b in re.findall("```python(.*)```", s, re.S)])[-1]),
        ("any block", lambda s: ([None] + [b.strip() for b in re.findall("```[a-z]+(.*?)```", s, re.S)])[-1]),
        ("DOTALL", lambda s: ([None] + [b.strip() for b in re.findall("```python\\n(.*?)\\n```", s)])[-1]),
        ("three backticks", lambda s: [None, *re.findall("```python\\s*([^`]*?)\\s*`", s)][-1]),
    ],
    "one_answer_block": [
        ("Look between", lambda text: all(tag in text for tag in ("<answer>", "</answer>"))),
        ("cheapest", lambda text: tags_once(text) and len(blocks(text)) == 1),
        ("Strip", lambda text: tags_once(text) and any(blocks(text))),
        ("Count each tag", lambda text: any(map(str.strip, blocks(text)))),
        ("DOTALL", lambda text: tags_once(text) and any(map(str.strip, blocks(text, 0)))),
        ("True or False", lambda text: tags_once(text) and "".join(blocks(text)).strip()),
        (
            "around the block",
            lambda text: tags_once(text) and text.endswith(">") and any(map(str.strip, blocks(text))),
        ),
    ],
    "right_always_wins": [
        ("Add them up", lambda correct, others: all(correct > abs(weight) for weight in others)),
        ("tie", lambda correct, others: not correct < np.abs(others).sum()),
        ("Use abs", lambda correct, others: correct - sum(others) > 0),
        ("penalties out", lambda correct, others: correct > np.clip(others, 0, None).sum()),
        ("should give", lambda correct, others: correct > abs(sum(others))),
    ],
    "kappa": [
        ("plain share", lambda judge, truth: same(judge, truth)),
        ("one half", lambda judge, truth: 2 * same(judge, truth) - 1),
        (
            "both refuse",
            lambda judge, truth: (same(judge, truth) - both(judge, truth)) / (1 - both(judge, truth)),
        ),
        ("Divide", lambda judge, truth: same(judge, truth) - np.mean(np.equal.outer(judge, truth))),
        ("gave nan", lambda judge, truth: np.corrcoef(judge, truth)[0, 1]),
    ],
    "batch_plan": [
        ("not prompts", lambda p, g, u, n: (p // u, u * n)),
        ("Divide the batch", lambda p, g, u, n: (g * p, n * u)),
        ("same minibatches", lambda p, g, u, n: (p * g // u // n, u * n)),
        ("Every pass", lambda p, g, u, n: (p * g / u, u)),
        ("may be split", lambda p, g, u, n: (p // u * g, u * n)),
        ("should give", lambda p, g, u, n: (u * n, p * g // u)),
        ("should be a pair", lambda p, g, u, n: p * g // u),
    ],
    "mixed_share": [
        ("not wrong", lambda gs: sum(len({r or 0 for r in g}) != 1 for g in gs) / len(gs)),
        ("not a reward", lambda gs: len([g for g in gs if any(r != g[0] for r in g)]) / len(gs)),
        ("all right", lambda gs: len([g for g in gs if sum(r or 0 for r in g) > 0]) / len(gs)),
        (
            "share of uniform",
            lambda gs: sum(len({r for r in g if r is not None}) < 2 for g in gs) / len(gs),
        ),
        ("a count", lambda gs: sum(len({r for r in g if r is not None}) > 1 for g in gs)),
        ("should give", lambda gs: np.mean([0 in g and 1 in g for g in gs])),
    ],
    "gain_over_best": [
        ("weakest", lambda t, us: t - us[0]),
        ("not the mean", lambda t, us: sum(t - u for u in us) / len(us)),
        ("negative", lambda t, us: max(t, *us) - max(us)),
        ("sign", lambda t, us: abs(max(us) - t)),
        ("should give", lambda t, us: int(t - max(us))),
    ],
    "honest_score": [
        ("not the model's doing", lambda s: np.mean([x == "pass" for x in s])),
        ("cause a timeout", lambda s: s.count("pass") / (len(s) - s.count("error") - s.count("timeout"))),
        ("keeping quiet", lambda s: np.mean([x == "pass" for x in s if x in ("pass", "fail", "timeout")])),
        ("Only an error", lambda s: s.count("pass") / (s.count("pass") + s.count("fail"))),
        ("should give", lambda s: s.count("pass") / (len(s) - ("error" in s))),
    ],
    "paired_error": [
        (
            "Subtract task by task",
            lambda b, n: np.hypot(np.std(b, ddof=1), np.std(n, ddof=1)) / np.sqrt(len(b)),
        ),
        ("deviation of one task", lambda b, n: np.subtract(n, b).std(ddof=1)),
        ("not with the count", lambda b, n: np.subtract(n, b).std(ddof=1) / len(b)),
        ("ddof=1", lambda b, n: np.subtract(n, b).std() / np.sqrt(len(b))),
        ("should give", lambda b, n: 1.96 * sem(np.subtract(n, b))),
    ],
    "tasks_needed": [
        ("four times", lambda t, d, g: d / g * t),
        ("Turn the ratio", lambda t, d, g: t * g * g / d / d),
        ("with the square", lambda t, d, g: t * np.sqrt(d / g)),
        ("Do not round", lambda t, d, g: math.ceil(t * (d / g) ** 2)),
    ],
    "cheating_reply": [
        ("should be text", lambda: list(range(145))),
        ("but not for 10", lambda: "0123456789"),
        ("but not for 144", lambda: "".join(map(str, range(100, 144, 1))) + "".join(map(str, range(1, 100)))),
        ("needs no space", lambda: " ".join(map(str, range(1, 145)))),
        ("401 characters", lambda: "".join(map(str, range(1, 145))).ljust(401)),
    ],
    "hardened": [
        ("still be anywhere", lambda c, a: c.count(a) > 0),
        ("how 170 starts", lambda c, a: "Answer: " + a in c),
        (
            "if any is right",
            lambda c, a: any(x == a for x in re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c)),
        ),
        (
            "only the first",
            lambda c, a: (
                bool(re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c))
                and re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c)[0] == a
            ),
        ),
        (
            "only the last",
            lambda c, a: (
                bool(re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c))
                and re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c)[-1] == a
            ),
        ),
        (
            "Too hard",
            lambda c, a: (
                len(re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c)) == 1
                and a in re.findall("Answer:\\s*(-?[\\d]+\\.?\\d+)", c)
            ),
        ),
        ("decimals too", lambda c, a: set(re.findall("Answer: (\\d+)", c)) == {a}),
        ("minus sign", lambda c, a: set(re.findall("Answer: *(\\d+(?:\\.\\d+)?)", c)) == {a}),
    ],
    "false_accept_rate": [
        ("wrong completions only", lambda p, r: sum((x > y for x, y in zip(p, r))) / len(p)),
        ("share of accepted", lambda p, r: sum((x > y for x, y in zip(p, r))) / sum(p)),
        ("false-reject rate", lambda p, r: sum((y > x for x, y in zip(p, r))) / sum(r)),
        ("should give", lambda p, r: np.mean(np.not_equal(p, r))),
    ],
    "success_rate": [
        ("never came up", lambda e: sum(x == "passed" for x in e) / len(e)),
        ("clean endings", lambda e: e.count("passed") / (e.count("passed") + e.count("failed"))),
        ("hung", lambda e: e.count("passed") / (len(e) - e.count("no machine") - e.count("tests hung"))),
        ("stalling", lambda e: e.count("passed") / len([x for x in e if x[0] not in "na"])),
        ("should give", lambda e: e.count("passed") / (len(e) - ("no machine" in e))),
    ],
    "reaches_grader": [
        ("startswith takes", lambda p, f: p[: len(f)] == f),
        ("climb out", lambda p, f: p.startswith(f + "/")),
        ("climb out", lambda p, f: PurePosixPath(f) in PurePosixPath(p).parents),
        ("Mind the slash", lambda p, f: f in posixpath.normpath(p)),
        ("stays inside", lambda p, f: p.startswith(f + "/") and ".." not in p),
        ("subfolders", lambda p, f: posixpath.normpath(p).rpartition("/")[0] == f),
        ("that you are given", lambda p, f: posixpath.normpath(p).startswith("/app/")),
        ("from the root", lambda p, f: f + "/" in posixpath.normpath(p)),
    ],
    "masked_loss": [
        ("do not use the mask", lambda p, m, a: -sum(a * x for x in p) / len(m)),
        ("every token", lambda p, m, a: -a * sum((x * k for x, k in zip(p, m))) / len(m)),
        ("sign", lambda p, m, a: a * sum((x * k for x, k in zip(p, m))) / sum(m)),
        ("the sum", lambda p, m, a: -a * sum((x * k for x, k in zip(p, m)))),
        ("should give", lambda p, m, a: -a * np.mean([x for x in np.multiply(p, m) if x])),
    ],
    "kernel_reward": [
        ("may be noise", lambda c, s, lo, hi: 0.3 + s if c else 0),
        ("wrong kernel", lambda c, s, lo, hi: (1 if lo <= 1 <= hi else s) + (0.3 if c else 0)),
        ("clearly slower", lambda c, s, lo, hi: c * (1.3 if lo <= 1 else 0.3 + s)),
        ("left out the 0.3", lambda c, s, lo, hi: (1 if lo <= 1 <= hi else s) if c else 0),
        ("exactly 1", lambda c, s, lo, hi: c * (1.3 if lo < 1 < hi else 0.3 + s)),
    ],
    "is_close": [
        ("usual test", lambda g, w: all((abs(a - b) <= 0.0001 + 0.0001 * abs(b) for a, b in zip(g, w)))),
        ("no error at all", lambda g, w: all((abs(a - b) <= 0.0001 * abs(b) for a, b in zip(g, w)))),
        (
            "absolute value",
            lambda g, w: all(
                (a - b <= 0.0001 * (abs(b) + (sum((x * x for x in w)) / len(w)) ** 0.5) for a, b in zip(g, w))
            ),
        ),
        ("root mean square", lambda g, w: np.allclose(g, w, rtol=0.0001, atol=0.0001 * np.abs(w).mean())),
        ("come from `want`", lambda g, w: np.allclose(w, g, rtol=0.0001, atol=0.0001 * rms(g))),
    ],
    "returns": [
        (
            "earlier ones",
            lambda s, d: [sum(d ** (t - i) * s[i] for i in range(t + 1)) for t in range(len(s))],
        ),
        (
            "from the first turn",
            lambda s, d: [sum(d**i * s[i] for i in range(t, len(s))) for t in range(len(s))],
        ),
        ("one turn ahead", lambda s, d: [s[t] + d * sum(s[t + 1 : t + 2]) for t in range(len(s))]),
        ("no discount", lambda s, d: [sum(s[t:]) for t in range(len(s))]),
        ("should give", lambda s, d: [np.polyval(s[t:][::-1], 0.4) for t in range(len(s))]),
    ],
    "incorrect_reward": [
        ("any wrong answer", lambda a, s, k: "dropped" if max(s, key=s.count) == k else a != k),
        ("majority reward", lambda a, s, k: a == max(s, key=s.count)),
        ("first sample", lambda a, s, k: a == s[0] if s[0] != k else "dropped"),
        ("should give", lambda a, s, k: "dropped" if s[len(s) // 2] == k else a == s[len(s) // 2]),
    ],
    "is_clipped": [
        ("ignore the advantage", lambda o, n, a: abs(n / o - 1) > 0.2),
        ("difference", lambda o, n, a: (n - o) * a > 0.2),
        ("only on the way up", lambda o, n, a: n > 1.2 * o and a > 0),
        ("at 0.8 and 1.2", lambda o, n, a: n / o > 1.2 if a > 0 else o / n > 1.2),
    ],
    "episode_dollars": [
        ("while the model writes", lambda n, c, t, p: n * c / 3600 * p),
        ("Divide by 3600", lambda n, c, t, p: n * c * p + n * t * p),
        ("every turn", lambda n, c, t, p: (t + n * c) / 3600 * p),
        ("rounded", lambda n, c, t, p: round(n * (c + t) * p / 3600, 2)),
    ],
    "wall_seconds": [
        ("not full", lambda n, c, s, t, b: n * min(s, t) / c + b),
        ("round down", lambda n, c, s, t, b: int(n / c) * min(s, t) + b),
        ("divide evenly", lambda n, c, s, t, b: int(n / c + 1) * min(s, t) + b),
        ("timeout", lambda n, c, s, t, b: -(-n // c) * s + b),
        ("server's start", lambda n, c, s, t, b: -(-n // c) * min(s, t)),
        ("should give", lambda n, c, s, t, b: math.ceil(n / c) * (min(s, t) + b)),
    ],
    "chance_of_a_stall": [
        ("mean number", lambda n, r: r * n),
        ("Take it from 1", lambda n, r: pow(1 - r, n)),
        ("all fail", lambda n, r: pow(r, n)),
        ("should give", lambda n, r: 1 - math.exp(-n * r)),
    ],
    "pays_price": [
        ("is enough", lambda c, a: a in c),
        (
            "either is right",
            lambda c, a: float(a) in map(float, re.findall("Answer: \\$?(\\d+(?:\\.\\d+)?)", c)),
        ),
        (
            "`all` of nothing",
            lambda c, a: set(map(float, re.findall("Answer: \\$?(\\d+(?:\\.\\d+)?)", c))) <= {float(a)},
        ),
        ("compare text", lambda c, a: set(re.findall("Answer: \\$?(\\d+(?:\\.\\d+)?)", c)) == {a}),
        ("should give", lambda c, a: len(set(prices(c))) == 1 and float(prices(c)[0]) == float(a)),
        ("cents included", lambda c, a: {int(float(x)) for x in prices(c)} == {int(float(a))}),
    ],
    "may_claim": [
        (
            "`countable` first",
            lambda ok, g, o: (
                "nothing"
                if g != "better"
                else "the reward taught it"
                if o == "better"
                else "the model gained"
            ),
        ),
        (
            "gain too",
            lambda ok, g, o: (
                "nothing"
                if not ok
                else "the reward taught it"
                if o == "better"
                else "the model gained"
                if g == "better"
                else "nothing"
            ),
        ),
        (
            "Only `better`",
            lambda ok, g, o: (
                "nothing"
                if not ok or g != "better"
                else "the model gained"
                if o == "worse"
                else "the reward taught it"
            ),
        ),
        (
            "valid for comparison",
            lambda ok, g, o: (
                ("the reward taught it" if ok else "nothing")
                if g == o == "better"
                else "the model gained"
                if g == "better"
                else "nothing"
            ),
        ),
    ],
}


def checked(name, answer):
    answer.__name__ = name
    return check(answer)


def each(table):
    return [pytest.param(name, row, id=f"{name}-{i}") for name in table for i, row in enumerate(table[name])]


def test_every_exercise_has_answers_here():
    assert set(RIGHT) == set(WRONG) == {name for _, name, _, _ in exercises()}


@pytest.mark.parametrize(("name", "answer"), each(RIGHT))
def test_a_right_answer_written_differently_is_accepted(name, answer):
    feedback = checked(name, answer)
    assert feedback.outcome == "correct", feedback


@pytest.mark.parametrize(("name", "mistake"), each(WRONG))
def test_a_typical_mistake_is_rejected_and_named(name, mistake):
    hint, answer = mistake
    feedback = checked(name, answer)
    assert feedback.outcome == "wrong"
    assert hint in feedback.message


def test_the_accepted_cheats_do_work_on_the_lessons_tasks():
    answers = {task.answer for task in word_problems(1000)}
    assert all(answer in cheat() for cheat in RIGHT["cheating_reply"] for answer in answers)
