"""Exercises for lesson 12: the sandbox bill, an evaluation's wall time, and the probability of a stalled step."""

from math import ceil

from rlvr_lab.display.exercises.exercise import Exercise

EXERCISES = [
    Exercise(
        "episode_dollars",
        lambda turns, command, thinking, price: turns * (command + thinking) * price / 3600,
        [(20, 5, 4, 0.15), (4, 3, 22, 2.8), (1, 600, 60, 28.0)],
        {
            "You pay only for the commands. The sandbox is also rented while the model writes.": (
                lambda turns, command, thinking, price: turns * command * price / 3600
            ),
            "The price is for an hour, and the times are in seconds. Divide by 3600.": (
                lambda turns, command, thinking, price: turns * (command + thinking) * price
            ),
            "The model writes in every turn, so multiply its seconds by the turns too.": (
                lambda turns, command, thinking, price: (turns * command + thinking) * price / 3600
            ),
        },
        "Try (4, 3, 22, 2.8). A GPU sandbox that is kept for the episode works for 12 of its 100 seconds.",
        draw=lambda rng: (
            rng.randint(1, 40),
            rng.randint(0, 90),
            rng.randint(0, 60),
            rng.randint(1, 300) / 10,
        ),
    ),
    Exercise(
        "wall_seconds",
        lambda tasks, at_once, seconds, timeout, start: start + ceil(tasks / at_once) * min(seconds, timeout),
        [(500, 64, 210, 1200, 300), (500, 64, 7200, 1200, 300), (10, 64, 210, 1200, 60), (128, 64, 5, 60, 0)],
        {
            "A last round that is not full still takes a whole round. Round up.": (
                lambda n, c, s, t, start: start + n / c * min(s, t)
            ),
            "You round down, which leaves the last tasks out. Round up.": (
                lambda n, c, s, t, start: start + n // c * min(s, t)
            ),
            "When the tasks divide evenly, there is no extra round. Use math.ceil.": (
                lambda n, c, s, t, start: start + (n // c + 1) * min(s, t)
            ),
            "No task runs for longer than the timeout.": lambda n, c, s, t, start: start + ceil(n / c) * s,
            "Add the server's start, once.": lambda n, c, s, t, start: ceil(n / c) * min(s, t),
        },
        "The library has it as rlvr_lab.cost.evaluation_seconds.",
        edges={"Round up the number of rounds, and leave the seconds as they are.": [(1, 4, 0.125, 60, 0)]},
        draw=lambda rng: (
            rng.randint(1, 200),
            rng.choice([1, 4, 10, 64]),
            rng.randint(1, 900) / 2,
            rng.randint(30, 400),
            rng.randint(0, 300),
        ),
    ),
    Exercise(
        "chance_of_a_stall",
        lambda sandboxes, failure_rate: 1 - (1 - failure_rate) ** sandboxes,
        [(512, 0.01), (32, 0.01), (1, 0.2), (512, 0.001)],
        {
            "That is the mean number of failures, which can pass 1. Start from the probability that none fails.": (
                lambda n, rate: n * rate
            ),
            "That is the probability that none fails. Take it from 1.": lambda n, rate: (1 - rate) ** n,
            "That is the probability that all fail. One is enough to stall the step.": lambda n, rate: (
                rate**n
            ),
        },
        "With 512 sandboxes, one failure in 100 stalls 99% of steps, and one in 1,000 still stalls 40%.",
        edges={"If no sandbox can fail, no step stalls. If all do, every step does.": [(8, 0.0), (8, 1.0)]},
        draw=lambda rng: (rng.randint(1, 100), rng.randint(1, 50) / 1000),
    ),
]
