"""Lesson 01's exercises."""

from itertools import pairwise
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise


def _expected_reward(probabilities: list[float], rewards: list[float]) -> float:
    return sum(probability * reward for probability, reward in zip(probabilities, rewards, strict=True))


def _final(completion: str) -> str:
    return completion.rpartition("Answer:")[2].strip()


def _one_answer_checker(completion: str, answer: str) -> float:
    return float(completion.count("Answer:") == 1 and _final(completion) == answer)


def _plain(question: str) -> str:
    return " ".join(question.lower().split())


def _unseen_questions(train: list[str], test: list[str]) -> list[str]:
    return [question for question in test if _plain(question) not in map(_plain, train)]


def _draw_policy(rng: Random) -> Case:
    cuts = [0, *sorted(rng.sample(range(1, 100), rng.randint(0, 5))), 100]
    probabilities = [(end - start) / 100 for start, end in pairwise(cuts)]
    return probabilities, [rng.randint(-4, 8) / 4 for _ in probabilities]


def _draw_completion(rng: Random) -> Case:
    answer = str(rng.randint(0, 200))
    start = rng.choice(["", "", "So: ", f"It is {answer}.\n", f"Answer: {answer} "])
    final = rng.choice([answer, answer, f"{answer}0", f"1{answer}", f"{answer} or 3"])
    return f"{start}Answer:{' ' * rng.randint(0, 3)}{final}{' ' * rng.randint(0, 2)}", answer


def _draw_questions(rng: Random) -> Case:
    def question() -> str:
        text = f"Add {rng.randint(1, 3)} to {rng.randint(1, 2)}".replace(" ", " " * rng.randint(1, 3))
        return rng.choice([text, text.upper(), text.lower()])

    return [question() for _ in range(rng.randint(1, 4))], [question() for _ in range(rng.randint(1, 5))]


EXERCISES = [
    Exercise(
        name="expected_reward",
        solution=_expected_reward,
        cases=[
            ([0.1, 0.2, 0.6, 0.1], [0.0, 0.0, 1.0, 1.0]),
            ([0.25, 0.25, 0.25, 0.25], [1.0, 0.0, 0.0, 0.0]),
            ([0.7, 0.3], [0.5, 1.0]),
        ],
        mistakes={
            "That is the plain mean. A likely completion should count for more than a rare one.": (
                lambda probabilities, rewards: sum(rewards) / len(rewards)
            ),
            "The probabilities already add up to 1, so there is no need to divide by the number of completions.": (
                lambda probabilities, rewards: _expected_reward(probabilities, rewards) / len(rewards)
            ),
            "That is the reward of the likeliest completion. The policy picks the others too, sometimes.": (
                lambda probabilities, rewards: rewards[probabilities.index(max(probabilities))]
            ),
            "A reward need not be 0 or 1. Multiply each probability by its reward.": (
                lambda probabilities, rewards: _expected_reward(
                    probabilities, [reward > 0 for reward in rewards]
                )
            ),
            "A reward can lie between 0 and 1, and still counts. Multiply each probability by its reward.": (
                lambda probabilities, rewards: _expected_reward(
                    probabilities, [reward == 1 for reward in rewards]
                )
            ),
        },
        praise="This is the number that training pushes up.",
        draw=_draw_policy,
    ),
    Exercise(
        name="one_answer_checker",
        solution=_one_answer_checker,
        cases=[
            ("4 × 3 = 12. Answer: 12", "12"),
            ("Answer: 7. Answer: 12", "12"),
            ("Answer: 12 Answer: 7", "12"),
            ("Answer: 120", "12"),
            ("Answer: 112", "12"),
            ("It is not 12. Answer: 7", "12"),
            ("12", "12"),
            ("Answer:  5\n", "5"),
        ],
        mistakes={
            "A completion with two answers is still rewarded. Count how often 'Answer:' appears.": (
                lambda completion, answer: "Answer:" in completion and _final(completion) == answer
            ),
            "A completion with no 'Answer:' at all is rewarded. Ask for exactly one.": (
                lambda completion, answer: completion.count("Answer:") <= 1 and _final(completion) == answer
            ),
            "Mentioning the reference answer is enough to score 1. Compare it with all that follows 'Answer:'.": (
                lambda completion, answer: completion.count("Answer:") == 1 and answer in completion
            ),
            "The reference answer is found inside a longer number. Compare with ==, not with `in`.": (
                lambda completion, answer: completion.count("Answer:") == 1 and answer in _final(completion)
            ),
            "A longer number can end with the reference answer. Compare with ==, not with .endswith().": (
                lambda completion, answer: (
                    completion.count("Answer:") == 1 and _final(completion).endswith(answer)
                )
            ),
            "The spaces around the final answer get in the way. Use .strip().": (
                lambda completion, answer: completion.split("Answer:")[1:] == [answer]
            ),
        },
        praise="Giving several answers no longer earns a reward.",
        edges={
            "All that follows 'Answer:' must be the reference answer, not only its first or last word or line.": [
                ("Answer: 12 or 7", "12"),
                ("Answer: 7 or 12", "12"),
                ("Answer: not 12", "12"),
                ("Answer: 12\nor 7", "12"),
                ("Answer: 7\n12", "12"),
                ("Answer: maybe: 12", "12"),
            ],
            "'Answer:' must appear exactly once, even if the answers agree.": [
                ("Answer: 12 Answer: 12", "12"),
                ("Answer: Answer: 12", "12"),
                ("Answer: 1 Answer: 2 Answer: 12", "12"),
            ],
            "Spaces around the final answer do not matter, and there may be none.": [
                ("Answer:12", "12"),
                ("Answer:   12  ", "12"),
            ],
            "Compare the whole final answer, as text. Remove only the spaces around it.": [
                ("Answer: 1 2", "12"),
                ("Answer: -12", "12"),
                ("Answer: 12.5", "12"),
                ("Answer: 1", "12"),
                ("Answer: twelve", "12"),
                ("Answer: -3", "-3"),
            ],
            "A completion that gives no answer earns 0.": [
                ("Answer:", "12"),
                ("", "12"),
                ("12 Answer:", "12"),
            ],
            "The marker is exactly 'Answer:', with its capital and its colon.": [
                ("Answer 12", "12"),
                ("answer: 12", "12"),
                ("Answer in full. Sum: 5 + 7. Answer: 12", "12"),
            ],
        },
        draw=_draw_completion,
    ),
    Exercise(
        name="unseen_questions",
        solution=_unseen_questions,
        cases=[
            (["What is 2 + 2?"], ["What is 5 + 1?", "What is 2 + 2?", "What is 3 + 3?"]),
            (["What is 2 + 2?"], ["WHAT IS 2 + 2?", "What is 2 + 3?"]),
            (["What  is 2 + 2? "], ["What is 2 +  2?", "What is 4 + 2?"]),
        ],
        mistakes={
            "Only exact copies are caught. Tidy the capitals and spaces of both lists before comparing.": (
                lambda train, test: [q for q in test if q not in train]
            ),
            "A copy with extra spaces slips through. .split() gives the words without them.": (
                lambda train, test: [q for q in test if q.lower() not in map(str.lower, train)]
            ),
            "A copy in capitals slips through. Use .lower() on both sides.": (
                lambda train, test: [q for q in test if q.split() not in map(str.split, train)]
            ),
            "Those are the questions that leaked. Keep the others.": (
                lambda train, test: [q for q in test if q not in _unseen_questions(train, test)]
            ),
            "Tidy a question only to compare it. Return it as it was written.": (
                lambda train, test: [_plain(q) for q in _unseen_questions(train, test)]
            ),
        },
        praise="A memoriser gets no help from what is left.",
        edges={
            "The same words in another order, or repeated, make another question. Compare lists of words, not sets.": [
                (["What is 5 - 3 ?"], ["What is 3 - 5 ?"]),
                (["Add 2 + 2"], ["Add 2 + 2 + 2"]),
            ],
            "Spaces still separate words: '1 2' is not '12'. Use .split(), and do not delete the spaces.": [
                (["Sort 1 23"], ["Sort 12 3"])
            ],
            "A question that is only part of another is a different question. Compare whole questions.": [
                (["What is 2 + 25"], ["What is 2 + 2"]),
                (["What is 2 + 2"], ["What is 2 + 25"]),
            ],
            "Only capitals and spaces may differ. Another sign makes another question.": [
                (["What is 4 + 2?"], ["What is 4 - 2?"])
            ],
            "Compare each test question with every training question.": [
                (["Add 1", "Add 2", "Add 3"], ["Add 3", "Add 2", "Add 4", "Add 1"])
            ],
            "Keep every unseen question, in order and as it was written, even one that the test repeats.": [
                (["Add 1"], ["Add 9", " ADD  2 ", "Add 9", "Add 5"]),
                ([], ["Add 1"]),
            ],
            "Any number of spaces counts as one, in both lists.": [
                (["Add    1"], ["Add 1"]),
                (["ADD 1"], ["  Add     1 "]),
            ],
            "With no unseen question, the result is an empty list.": [(["Add 1"], [])],
        },
        draw=_draw_questions,
    ),
]
