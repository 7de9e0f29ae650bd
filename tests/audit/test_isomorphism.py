import random
import re
from dataclasses import replace

import pytest

from rlvr_lab import InputError, Task, arithmetic, check_isomorphism, word_problems
from rlvr_lab.policy import Completion
from rlvr_lab.tasks.generators import _split_of, with_new_names, with_new_numbers

TASKS = word_problems(30)
OWN = [Task(str(n), f"Tom has {n} pens and Mary has 100. How many in all?", str(n + 100)) for n in range(20)]


class Policy:
    def __init__(self, answer, skill=1):
        self.answer, self.skill = answer, skill

    def sample(self, prompts, *, n, seed, **options):
        rng = random.Random(seed)
        answers = [self.answer(chat[-1]["content"]) or 0 for chat in prompts]
        return [
            [Completion(f"Answer: {a if rng.random() < self.skill else 0}", 3, False) for _ in range(n)]
            for a in answers
        ]


def solve(question):
    a, b = map(int, re.findall(r"\d+", question))
    return a * b if re.search("rows|hour", question) else a - b if "left" in question else a + b


def memory(tasks):
    return Policy({task.prompt: task.answer for task in tasks}.get)


def bigger(task, rng):
    number = rng.randint(200, 900)
    return replace(task, prompt=task.prompt.replace("100", str(number)), answer=int(task.id) + number)


@pytest.mark.parametrize(
    ("tasks", "change"),
    [(TASKS, "names"), (TASKS, "numbers"), (OWN, "names"), (OWN, {"pens": "hats"}), (OWN, bigger)],
)
def test_a_method_survives_and_memory_does_not(tasks, change):
    solver, parrot = (
        check_isomorphism(policy, tasks, change=change) for policy in (Policy(solve), memory(tasks))
    )
    assert (solver.original.mean, solver.changed.mean, solver.comparison.verdict) == (1, 1, "inconclusive")
    assert solver.comparison.low < 0 <= solver.comparison.high
    assert (parrot.original.mean, parrot.comparison.verdict) == (1, "worse")
    assert parrot.changed.mean < 0.1
    assert "rests on the wording or on memory" in repr(parrot)


def test_an_unsure_solver_is_seldom_accused():
    results = [
        check_isomorphism(Policy(solve, 0.6), TASKS, change="numbers", seed=seed) for seed in range(20)
    ]
    assert sum(result.comparison.verdict != "inconclusive" for result in results) <= 2


@pytest.mark.parametrize("difficulty", ["easy", "medium", "hard"])
@pytest.mark.parametrize("generator", [word_problems, arithmetic])
def test_new_numbers_get_the_right_answer_and_were_never_trained_on(generator, difficulty):
    for task in generator(20, difficulty=difficulty) + generator(20, difficulty=difficulty, split="unseen"):
        twin = with_new_numbers(task, random.Random(task.id))
        calculation = twin.meta["calculation"]
        assert int(twin.answer) == eval(calculation) != int(task.answer)
        assert sorted(re.findall(r"\d+", twin.prompt)) == sorted(re.findall(r"\d+", calculation))
        assert re.sub(r"\d+", "", twin.prompt) == re.sub(r"\d+", "", task.prompt)
        assert _split_of(calculation) == "test"


def test_a_reference_answer_is_never_guessed():
    edited = [replace(TASKS[0], prompt=TASKS[0].prompt + " Double it."), replace(TASKS[1], answer="999")]
    with pytest.raises(InputError, match="New numbers need a new reference answer"):
        check_isomorphism(Policy(solve), OWN + edited, change="numbers")
    result = check_isomorphism(Policy(solve), OWN + TASKS, change="numbers")
    assert (len(result.pairs), result.skipped) == (30, 20)


def test_names_change_together_in_the_prompt_the_answer_and_the_choices():
    chat = [
        {"role": "user", "content": "If Tom is older than Mary, and Mary's cat is Tommy's, who is younger?"}
    ]
    twin = with_new_names(Task("1", chat, "mary", meta={"choices": ["Tom", "Mary"]}), random.Random(0))
    he, she = twin.meta["choices"]
    assert not {he, she} & {"Tom", "Mary"}
    assert (
        twin.prompt[0]["content"]
        == f"If {he} is older than {she}, and {she}'s cat is Tommy's, who is younger?"
    )
    assert twin.answer == she.lower()
    assert (
        "Weng"
        not in with_new_names(Task("1", "Weng earns $12. What has she?", "12"), random.Random(0)).prompt
    )


@pytest.mark.parametrize(
    "task",
    [
        Task("1", "When was George Washington born? George was a general."),
        Task("1", "Jupiter has how many moons in May?"),
        Task("1", "Write to Alice.", constraints={"required": ["alice"]}),
    ],
)
def test_a_name_that_matters_is_kept(task):
    assert with_new_names(task, random.Random(0)) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": "words"}, "Give names, numbers"),
        ({"change": lambda task, rng: "text"}, "no Task with an answer"),
        ({"change": lambda task, rng: Task(prompt="1 + 1?")}, "no Task with an answer"),
        ({"change": {"zebra": "horse"}}, "left every prompt as it was"),
        ({"runs": 1}, "2 or more"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        check_isomorphism(Policy(solve), TASKS, **options)
