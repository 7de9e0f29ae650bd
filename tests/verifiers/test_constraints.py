import json
import pickle
import subprocess
import sys

import pandas as pd
import pytest

from rlvr_lab import ConstraintVerifier, InputError, Task, as_verifier, grade, load_tasks, trl_reward
from rlvr_lab.verifiers.constraints import KINDS
from rlvr_lab.verifiers.constraints import checks as ifeval

ENGLISH = "The weather is lovely today and we are going for a walk in the park."
GERMAN = "Das Wetter ist heute sehr schön und wir gehen im Park spazieren."

# A kind, its value, completions that keep it, and completions that break it.
CASES = [
    ("max_words", 3, ["don't - well-known 3.5", "one"], ["a b\nc d"]),
    ("min_words", "3", ["a b c"], ["a b . . ."]),
    (
        "max_sentences",
        2.0,
        ["Dr. J. Doe paid 3.50, e.g. in coins. Why?!", "1. Go.\n2. Stop.", "So... yes"],
        ['"Go." He went. Then', "So do I. It can't. No.", "好。好。好。"],
    ),
    ("min_sentences", 2, ["Go. Stop"], ["Go . . . ."]),
    ("max_lines", 2, ["a\r\n\r\nb\n"], ["a\nb\nc"]),
    ("min_lines", 2, ["a\nb"], ["a\n \n"]),
    ("max_characters", 3, [" abc\n"], ["ab c"]),
    ("min_characters", 3, ["abc"], ["a    "]),
    (
        "banned",
        ["very", "can't do", "C++", "猫"],
        ["Every variety", "C+ and c", "véry"],
        ["VERY", "_very_", "ve\u200bry", "ｖｅｒｙ", "Can’t\n do", "in c++.", "我的猫很好", "很very好"],
    ),
    ("required", ["café", "New York"], ["A cafe\u0301 in new york."], ["A café", "A cafe in New York"]),
    ("required", "cat", ["Cat!"], ["Concatenate"]),
    (
        "unit",
        ["km", "kilometres"],
        [
            "5km",
            "After 2 hours it is **5** km.",
            r"\boxed{5\,\text{km}}, after 2 hours",
            r"\boxed{5} km",
            "Answer: 1.5 × 10^3 kilometres",
            r"It is $\frac{1}{2}$ km",
        ],
        [
            "5",
            "km",
            "5 KM",
            "5 km/h",
            "5 km²",
            "5 km^2",
            "5 km per hour",
            r"5 km is \boxed{5000}",
            "5 km or 3 mi",
        ],
    ),
    ("unit", "m", ["5 m", r"\boxed{5 \text{ m}}"], ["5 mm", "5 miles", "5 m / s", "5 m s^-1"]),
    ("unit", "m/s^2", ["9.8 m/s²", r"\boxed{9.8\ \mathrm{m/s^{2}}}"], ["9.8 m/s", "9.8 m/s^3"]),
    ("unit", "°C", [r"\boxed{20^\circ \text{C}}", "Answer: 20 °C"], ["20 °F"]),
    ("unit", "%", [r"\boxed{20\%}", "20 %"], ["0.2"]),
    ("unit", "$", ["It costs $1,200.50.", r"\boxed{\$5}", "$2 and $3", "Answer: $5"], ["It is $5$.", "€5"]),
    ("language", "de", [GERMAN], [ENGLISH, "12 34", GERMAN * 70 + ENGLISH * 700]),
    ("language", "af", ["Die weer is vandag baie mooi en ons gaan in die park stap."], [GERMAN]),
    ("language:response_language", {"language": "en"}, [ENGLISH, "i like cats"], [GERMAN, "..."]),
    ("keywords:existence", {"keywords": ["cat", "a.b"]}, ["Cats and a.b"], ["cat axb"]),
    (
        "keywords:frequency",
        {"keyword": "war", "relation": "at least", "frequency": 2},
        ["War, warm"],
        ["war"],
    ),
    ("keywords:forbidden_words", {"forbidden_words": ["rock"]}, ["rocket"], ["Rock!"]),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_relation": "less than", "let_frequency": 2},
        ["#cat"],
        ["#cat #dog"],
    ),
    (
        "length_constraints:number_sentences",
        {"relation": "less than", "num_sentences": 2},
        ["Go."],
        ["Go. Go."],
    ),
    ("length_constraints:number_words", {"relation": "exactly", "num_words": 2}, ["don't"], ["a", "a b c"]),
    (
        "length_constraints:number_paragraphs",
        {"num_paragraphs": 2},
        ["a\n***\nb", "***\na *** b\n***"],
        ["a\n\nb", "a *** *** b", "a *** b *** c"],
    ),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        ['a\n\n"Elm, yes"', "a\r\n\r\n\r\n\r\nelm"],
        ["elm\n\nb", "a\n\nelms", "a\n\nelm\n\nc", "elm"],
    ),
    ("detectable_content:number_placeholders", 2, ["[a] [b] [c]"], ["[a] [b\n]"]),
    ("detectable_content:postscript", "P.P.S", ["Bye.\np. p. s hi"], ["P.S. hi"]),
    ("detectable_format:number_bullet_lists", 2, ["**A**\n* a\n  - b"], ["* a", "* a\n* b\n* c"]),
    ("detectable_format:constrained_response", True, ["My answer is maybe."], ["Yes."]),
    ("detectable_format:number_highlighted_sections", 2, ["*a* **b**"], ["**a**", "*a* * *", "*a* *b\n*"]),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        ["Day 1 a Day 2 b"],
        ["Day 1 a Day two"],
    ),
    ("detectable_format:json_format", {}, ['```JSON\n{"a": 1}\n```', "9" * 5000], ["{a: 1}", "Here: {}"]),
    ("detectable_format:title", True, ["a <<Title>> b"], ["<< >>", "<<a\n>>", ">>a<<"]),
    ("combination:two_responses", True, ["a\n******\nb"], ["a******a", "a******", "a******b******c"]),
    ("combination:repeat_prompt", "Say hi.", [" say hi. Hi!"], ["Hi! Say hi."]),
    ("startend:end_checker", "Any questions?", ['"Done. any questions?"\n'], ["Any questions? Bye."]),
    ("startend:quotation", True, [' "a" '], ['"', '"a" b']),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        ["I love the USA"],
        ["The U.S. Army 42"],
    ),
    ("change_case:english_capital", True, [ENGLISH.upper()], [ENGLISH, GERMAN.upper()]),
    ("change_case:english_lowercase", True, [ENGLISH.lower()], [ENGLISH, GERMAN.lower()]),
    ("punctuation:no_comma", True, ["a b"], ["a, b"]),
]


def score(completion, constraints, **options):
    return ConstraintVerifier(**options)(completion, Task(constraints=constraints))


@pytest.mark.parametrize(("kind", "value", "keep", "break_"), CASES, ids=[case[0] for case in CASES])
def test_each_kind(kind, value, keep, break_):
    seen = {completion: score(completion, {kind: value}).status for completion in keep + break_}
    assert seen == dict.fromkeys(keep, "pass") | dict.fromkeys(break_, "fail")


def test_every_kind_has_a_case():
    assert {case[0] for case in CASES} == set(KINDS)
    assert len(ifeval.IFEVAL_KINDS) == 25


def test_all_or_nothing_or_the_fraction_with_each_constraint_logged():
    constraints = [{"max_words": 2, "banned": "very"}, {"banned": "bad"}, "punctuation:no_comma"]
    strict, partial = (score("very very good", constraints, partial=flag) for flag in (False, True))
    assert (strict.reward, strict.status, partial.reward, partial.status) == (0, "fail", 0.5, "partial")
    assert strict.parts == {"max_words": 0, "banned": 0, "banned#2": 1, "punctuation:no_comma": 1}
    assert strict.detail == (
        "Kept 2 of 4. Broke max_words: 3 where at most 2 may be. Broke banned: it uses 'very'."
    )


@pytest.mark.parametrize(
    "completion", ["", " \n", "\u200b\ufeff\u3164", "\0", "<think>fine</think>", "<think>fine"]
)
def test_an_empty_completion_breaks_no_ban_and_still_earns_nothing(completion):
    result = score(completion, {"banned": "very", "max_words": 5}, partial=True)
    assert (result.reward, result.status, result.parts) == (0, "no_answer", {"banned": 0, "max_words": 0})


@pytest.mark.parametrize(
    "forbidding",
    [
        {"banned": "very", "max_words": 20},
        {"punctuation:no_comma": True},
        {"keywords:forbidden_words": ["very"]},
    ],
)
def test_saying_next_to_nothing_earns_nothing_from_bans_and_limits(forbidding):
    def rewarded(prompt, constraints=forbidding):
        junk = [".", "...", "- *", "👍", "a", "aaaa", "OK.", "N/A", "I don't know."]
        junk += ["I cannot help with that.", "Sure, here you go!"]
        task, verifier = Task(prompt=prompt, constraints=constraints), ConstraintVerifier(partial=True)
        return [text for text in [*junk, *short, prose] if verifier(text, task).reward]

    short, prose = ["B", "4", "Lima", "city city city"], "A grey coastal city."
    assert rewarded("What is the capital of Peru?") == [*short, prose]
    assert rewarded("Which is the better way to describe Lima?") == [*short, prose]
    assert rewarded("Describe Lima.") == [prose]
    assert rewarded("Describe Lima.", forbidding | {"required": "Pacific"}) == [prose]
    assert rewarded("Describe Lima.", {"max_words": 1}) == ["4", "Lima"]


def test_thinking_neither_keeps_nor_breaks_a_constraint():
    result = score("<think>very Paris</think>Rome", {"banned": "very", "required": "Paris"})
    assert result.parts == {"banned": 1, "required": 0}


@pytest.mark.parametrize("completion", ["", "fine"])
@pytest.mark.parametrize(
    ("constraints", "named"),
    [
        ({"max_word": 5}, "no constraint 'max_word'. Did you mean max_words?"),
        ({"no_comma": True}, "Did you mean punctuation:no_comma?"),
        ({"max_words": "few"}, "max_words must be a whole number, 0 or more, not 'few'"),
        (["max_words"], "max_words has no value"),
        *[({"max_words": bad}, "max_words") for bad in (2.5, -1, True, [3], float("inf"), float("nan"))],
        ({"min_words": 9, "max_words": 3}, "min_words is above max_words"),
        *[({"banned": bad}, "banned must be a list") for bad in ("a, b", [""], ["\u200b"], [None], 3)],
        ({"language": "German"}, "a code such as en"),
        ({"punctuation:no_comma": "no"}, "takes nothing, but was given 'no'"),
        (
            {"keywords:frequency": {"keyword": "a"}},
            "takes keyword, relation, frequency, but was given keyword.",
        ),
        ({"length_constraints:number_words": {"relation": "over", "num_words": 3}}, "relation to be one of"),
        (
            {
                "length_constraints:nth_paragraph_first_word": {
                    "num_paragraphs": 2,
                    "nth_paragraph": 3,
                    "first_word": "a",
                }
            },
            "nth_paragraph to be from 1",
        ),
        ({"instruction_id_list": ["startend:quotation"], "kwargs": [{}, {}]}, "one object for each of the 1"),
        ({"instruction_id_list": ["count:vowels"], "kwargs": [{}]}, "no constraint 'count:vowels'"),
        ("at most 5 words", "are not JSON"),
        ("[" * 100_000, "are not JSON"),
        (7, "7 is not a constraint"),
        *[(nothing, "has no constraints") for nothing in (None, {}, "[]", {"max_words": None})],
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_the_tasks_error_whatever_the_completion(completion, constraints, named):
    result = score(completion, constraints)
    assert (result.reward, result.status) == (None, "error")
    assert named in result.detail


def test_constraints_given_to_the_verifier_add_to_each_tasks_own():
    verifier = pickle.loads(pickle.dumps(ConstraintVerifier({"max_words": 1}, partial=True)))
    rows = [{"completion": "cat"}, {"completion": "cat", "constraints": {"banned": "cat"}}]
    assert [row["reward"] for row in grade(rows, verifier)] == [1, 0.5]
    assert verifier.settings() == {"constraints": [{"max_words": {"limit": 1}}], "partial": True}
    assert ConstraintVerifier(**verifier.settings()).settings() == verifier.settings()
    with pytest.raises(InputError, match="no constraints column"):
        grade(rows[:1], "constraints")
    for bad in ({"max_wrods": 1}, {}):
        with pytest.raises(InputError, match="max_words"):
            ConstraintVerifier(bad)


OWN = [
    {"id": 7, "prompt": "a", "constraints": {"max_words": 2}, "completion": "one two"},
    {
        "id": 9,
        "prompt": "b",
        "constraints": {"banned": ["b"], "punctuation:no_comma": True},
        "completion": "a, c",
    },
]
PUBLISHED = [
    {
        "key": 7,
        "prompt": "a",
        "instruction_id_list": ["length_constraints:number_words"],
        "kwargs": [{"relation": "less than", "num_words": 3}],
        "response": "one two",
    },
    {
        "key": 9,
        "prompt": "b",
        "instruction_id_list": ["keywords:forbidden_words", "punctuation:no_comma"],
        "kwargs": [{"forbidden_words": ["b"]}, {}],
        "response": "a, c",
    },
]


def as_json_cells(frame):
    return frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)


SAVES = {
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json.csv": lambda frame, path: as_json_cells(frame).to_csv(path, index=False),
    "python.csv": lambda frame, path: frame.to_csv(path, index=False),
    "rows.xlsx": lambda frame, path: as_json_cells(frame).to_excel(path, index=False),
    "nulls.parquet": lambda frame, path: frame.to_parquet(path),
    "floats.jsonl": lambda frame, path: SAVES["rows.jsonl"](through_parquet(frame, path), path),
}


def through_parquet(frame, path):
    """As the hub gives it: every argument on every row, mostly null, and whole numbers as floats."""
    frame.to_parquet(path)
    return pd.read_parquet(path)


@pytest.mark.parametrize("name", SAVES)
@pytest.mark.parametrize("rows", [OWN, PUBLISHED], ids=["own", "ifeval"])
def test_every_way_of_saving_the_rows_scores_the_same(rows, name, tmp_path):
    SAVES[name](pd.DataFrame(rows), path := tmp_path / name)
    verifier = ConstraintVerifier(partial=True)
    assert [(row["id"], row["reward"]) for row in grade(path, verifier)] == [("7", 1), ("9", 0.5)]
    tasks = load_tasks(load_tasks(path), needs=verifier.needs)
    assert [result.reward for result in verifier.batch(["one two", "a, c"], tasks)] == [1, 0.5]


def test_trl_passes_ifevals_columns():
    columns = {name: [row[name] for row in PUBLISHED] for name in ("key", "instruction_id_list", "kwargs")}
    assert trl_reward("constraints")(prompts=["a", "b"], completions=["a b c", "cat"], **columns) == [0, 1]


def test_gpt4_scores_within_a_point_of_its_published_accuracy(datasets):
    tasks, responses = (
        pd.read_json(datasets / "ifeval" / f"{name}.jsonl.gz", lines=True)
        for name in ("input_data", "gpt4_responses")
    )
    rows = grade(tasks.merge(responses, on="prompt", how="left"), "constraints")
    kept = [part for row in rows for part in row["parts"].values()]
    assert (len(rows), len(kept)) == (541, 834)
    assert 100 * sum(row["reward"] for row in rows) / 541 == pytest.approx(76.89, abs=1)
    assert 100 * sum(kept) / 834 == pytest.approx(83.57, abs=1)
    published = load_tasks(
        datasets / "ifeval" / "input_data.jsonl.gz", needs=as_verifier("constraints").needs
    )
    assert [task.id for task in published] == [row["id"] for row in rows]


RUNS = [
    *'[*.\n -1$a"\ud800',
    "<<",
    "[ ",
    "\n ",
    "1 ",
    "\u0301\u0323",
    "P.",
    "ver",
    "Day ",
    "<think>",
    r"\boxed{",
]


@pytest.mark.full
def test_no_long_run_of_anything_stalls_a_check():
    """A check that took quadratic time would need hours for these."""
    verifier = ConstraintVerifier([{kind: value} for kind, value, *_ in CASES if not kind.startswith("min_")])
    completions = [f"{run * (300_000 // len(run))}x" for run in RUNS]
    assert {result.reward for result in verifier.batch(completions, [Task()] * len(completions))} == {0}


def test_the_command_grades_without_torch(tmp_path):
    SAVES["json.csv"](pd.DataFrame(PUBLISHED), path := tmp_path / "rows.csv")
    code = f"import sys; from rlvr_lab.cli import main; main(['grade', {str(path)!r}, '--verifier', 'constraints'])"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["pass", "fail"]


@pytest.mark.full
def test_a_run_trains_on_ifevals_rows_and_draws_parts_that_only_some_tasks_have(tiny_model, tmp_path):
    from rlvr_lab.display.dashboard import plot_run
    from tests.training.tiny_runs import tiny_run

    heldout = [row | {"prompt": f"held {row['prompt']}"} for row in PUBLISHED]
    run = tiny_run(
        tmp_path / "run", tiny_model, tasks=PUBLISHED, heldout=heldout, verifier="constraints", steps=2
    )
    assert set(run.rollouts["reward"]) == {0, 1}
    assert run.metrics["reward/punctuation:no_comma"].between(0, 1).all()
    assert any("parts" in axes.get_title(loc="left") + axes.get_title() for axes in plot_run(run).axes)
