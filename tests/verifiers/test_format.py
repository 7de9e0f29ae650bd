import csv
import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvr_lab import FormatVerifier, InputError, Task, grade, trl_reward

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"format": "date"}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name"],
    "$defs": {"age": {"type": "number", "minimum": 0}},
}


def statuses(verifier, completions, task=None):
    return [score.status for score in verifier.batch(completions, [task or Task()] * len(completions))]


def assert_pays(verifier, good, bad, task=None):
    given = dict(zip(good + bad, statuses(verifier, good + bad, task), strict=True))
    assert given == dict.fromkeys(good, "pass") | dict.fromkeys(bad, "fail")


def test_think_and_answer_tags():
    good = [
        "<think>2 + 2</think><answer>4</answer>",
        "\n<think>\n2 < 3\n</think>\nSo:\n<answer>\n+\n</answer>\n",
        "2 + 2\n</think>\n<answer>4</answer>",
    ]
    bad = [
        *(f"<think>{nothing}</think><answer>4</answer>" for nothing in ("", " \n", "\u200b", "...", "<br>")),
        "<think>reasoning process here</think><answer>4</answer>",
        "<think>x</think><answer> </answer>",
        "<think>x</think><answer>your answer here</answer>",
        "</think><answer>4</answer>",
        "<think>x</think></think><answer>4</answer>",
        "<think><think>x</think><answer>4</answer>",
        "<think>x</think><think>y</think><answer>4</answer>",
        "<think>x</think><answer>4</answer><answer>5</answer>",
        "<think>x</think><answer>4</answer><ANSWER>5</ANSWER>",
        "<think>x<answer>4</answer></think>",
        "<think>x</answer><answer>4</think>",
        "<think>x</thinking><answer>4</answer>",
        "<answer>4</answer><think>x</think>",
        "<think>x</think><answer>4",
        "<think>x</think>4",
        "<answer>4</answer>",
        "Well <think>x</think><answer>4</answer>",
        "<think>x</think><answer>4</answer> or 5",
        "<think>" * 50_000,
        "x" * 1_000_001,
    ]
    assert_pays(FormatVerifier(tags=("think", "answer")), good, bad)
    assert_pays(FormatVerifier(tags="think"), ["<think>x</think> 4"], ["<think>x</think>", "4"])
    own = FormatVerifier(tags=["reasoning", "solution"])
    assert_pays(
        own, ["<reasoning>x</reasoning><solution>4</solution>"], ["x</reasoning><solution>4</solution>"]
    )


def test_a_tag_that_the_template_opened():
    whole, continued = ["<think>x</think> 4"], ["x</think> 4"]
    assert_pays(FormatVerifier(tags="think", opened=True), continued, whole)
    assert_pays(FormatVerifier(tags="think", opened=False), whole, continued)
    for prompt in ("Add.\n<think>\n", [{"role": "assistant", "content": "<think>"}]):
        assert_pays(FormatVerifier(tags="think"), continued, whole, Task(prompt=prompt))
    mention = Task(prompt=[{"role": "user", "content": "Start with <think>"}])
    assert_pays(FormatVerifier(tags="think"), whole + continued, [], mention)


BOXES = [r"So $\boxed{\frac{1}{2}}$.", r"<think>\boxed{3}? No.</think> \boxed{4}"]
BAD_BOXES = [r"\boxed{}", r"\boxed{\text{ }}", r"\boxed{4", r"\boxed{4} \boxed{4}", r"\boxed{\boxed{4}}", "4"]
BAD_BOXES += [
    r"<think>\boxed{4}</think> So.",
    r"<think>\boxed{4}",
    r"<think></think>\boxed{4}",
    "\\boxed{\u200b}",
]


def test_a_box():
    assert_pays(FormatVerifier(box=True), BOXES, [*BAD_BOXES, "<answer>4</answer>"])


def test_with_no_options_either_mark_will_do():
    good = [*BOXES, "So <answer>4</answer>", r"x</think><answer>\boxed{4}</answer>"]
    assert_pays(FormatVerifier(), good, [*BAD_BOXES, r"<answer></answer>\boxed{4}", "<answer>4</answer>" * 2])
    assert statuses(FormatVerifier(), ["", " \n"]) == ["no_answer"] * 2


def test_a_pattern_matches_the_whole_text():
    assert_pays(FormatVerifier(pattern=r"\d{4}"), ["2024\n", "<think>Hm.</think>2024"], ["in 2024", "20245"])
    assert_pays(FormatVerifier(pattern=r"<think>.+</think>\d"), ["<think>x</think>4"], ["4"])
    inside = FormatVerifier(tags="answer", pattern="[A-D]")
    assert_pays(inside, ["It is <answer> B </answer>"], ["B", "<answer>E</answer>"])
    assert statuses(FormatVerifier(pattern=".*"), [""]) == ["no_answer"]


def test_a_schema():
    good = [
        '{"name": "Ada"}',
        '```json\n{"name": "Ada", "age": 36}\n```',
        '<think>Hm.</think>{"name": "Ada"}',
    ]
    bad = [
        *(
            "{}",
            "[]",
            '{"name": 1}',
            "{'name': 'Ada'}",
            '{"name": "Ada"} {"name": "Bo"}',
            'Here: {"name": "Ada"}',
        ),
        *(f'{{"name": "Ada", "age": {age}}}' for age in ("-1", "true", "NaN", "Infinity", "9" * 5000)),
        '{"name": "Ada", "born": "last May"}',
        '{"name": 1, "name": "Ada"}',
        "[" * 100_000 + "]" * 100_000,
    ]
    verifier = pickle.loads(pickle.dumps(FormatVerifier(schema=PERSON)))
    assert_pays(verifier, [*good, '{"name": "</think>"}'], bad)
    assert "$.age" in verifier('{"name": "Ada", "age": -1}', Task()).detail
    assert json.loads(json.dumps(verifier.settings()))["schema"] == PERSON
    assert trl_reward("format")(completions=[good[0], bad[0]], schema=[PERSON] * 2) == [1, 0]
    nested = FormatVerifier(schema={"type": "array", "items": {"$ref": "#"}})
    assert_pays(nested, ["[[[]]]"], ["[" * 900 + "]" * 900])
    draft_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}
    assert_pays(FormatVerifier(schema=draft_4), ["2"], ["1"])


def test_each_row_of_a_spreadsheet_brings_its_own_rule(tmp_path):
    rows = [
        ('{"name": "Ada"}', json.dumps(PERSON, indent=2), "", "pass"),
        ("{}", json.dumps(PERSON), "", "fail"),
        ("2024", "", r"\d+", "pass"),
        (r"\boxed{4}", " ", r"\d+", "fail"),
        (r"\boxed{4}", "", "", "pass"),
        ("x", "", "(", "error"),
        ("{}", "{'type': 'object'}", "", "error"),
    ]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("completion", "Schema", "Pattern", "wanted"), *rows])
    assert [score["status"] for score in grade(tmp_path / "rows.csv", "format")] == [row[-1] for row in rows]


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": "text"}, "not valid at $.type"),
        ({"pattern": "("}, "not valid at $.pattern"),
        ({"name": "string"}, "no keyword that checks"),
        ([1], "not a JSON object"),
        ({"$ref": "#"}, "refers to itself"),
        ({"properties": {"rare": {"$ref": "#/$defs/missing"}}}, "not inside it"),
    ],
)
def test_a_bad_schema_is_an_error_whatever_the_completion(schema, why):
    for score in FormatVerifier().batch(["{}", "junk", ""], [Task(schema=schema)] * 3):
        assert score.status == "error"
        assert why in score.detail


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (
            f"http://127.0.0.1:{listener.getsockname()[1]}/any.json",
            (tmp_path / "any.json").as_uri(),
        ):
            assert "never fetched" in FormatVerifier()("{}", Task(schema={"$ref": url})).detail
        with pytest.raises(BlockingIOError):
            listener.accept()
        with socket.create_connection(listener.getsockname()):  # The control: a visit would have been seen.
            listener.settimeout(60)
            listener.accept()[0].close()


def test_no_completion_hangs_a_check_even_off_the_main_thread():
    stall, tree = "a" * 60 + "!", {"items": {"$ref": "#"}, "minItems": 1}
    cases = [
        (Task(meta={"pattern": "(a+)+"}), stall),
        (Task(schema={"pattern": "^(a+)+$"}), json.dumps(stall)),
        (Task(schema={"patternProperties": {"^(a+)+$": {}}}), json.dumps({stall: 1})),
        (Task(schema={"uniqueItems": True}), json.dumps([{"a": n} for n in range(30_000)])),
        (Task(schema={"anyOf": [tree, tree]}), "[" * 60 + "]" * 60),
    ]
    tasks, completions = zip(*cases, strict=True)
    with ThreadPoolExecutor() as pool:
        scores = pool.submit(FormatVerifier(timeout=0.3).batch, completions, tasks).result()
    assert [(score.reward, score.status) for score in scores] == [(0, "timeout")] * len(cases)
    assert FormatVerifier()("aaa", tasks[0]).passed


@pytest.mark.parametrize(
    "options",
    [
        {"tags": ["<think>"]},
        {"tags": ["answer", "think"]},
        {"pattern": "("},
        {"pattern": ""},
        {"schema": "{"},
        {"timeout": 0},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        FormatVerifier(**options)


def test_text_around_the_json_is_named_as_the_cause():
    verifier, ada = FormatVerifier(schema=PERSON), '{"name": "Ada"}'
    around = [f"Here:\n```json\n{ada}\n```", f"```json\n{ada}\n```\nDone!", f"{ada} Done!", f"<a>{ada}</a>"]
    scores = verifier.batch([*around, '{"name": Ada}', "Ada"], [Task()] * 6)
    assert [score.status for score in scores] == ["fail"] * 6
    assert ["must stand alone" in score.detail for score in scores] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("key", "rest"),
    [("json_schema", {"type": "json_schema"}), ("schema", {"type": "object"}), ("parameters", {"name": "f"})],
)
def test_a_schema_wrapped_for_an_api_is_an_error_that_says_so(key, rest):
    score = FormatVerifier()("{}", Task(schema=rest | {key: PERSON}))
    assert (score.status, f"under {key!r}" in score.detail) == ("error", True)
    assert FormatVerifier()('{"name": "Ada"}', Task(schema=PERSON | {key: {}})).passed
