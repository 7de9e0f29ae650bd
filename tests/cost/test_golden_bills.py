"""Bills for fixed jobs stay as they are.

After a change that is meant: python -m tests.cost.test_golden_bills
"""

import json
from pathlib import Path

import pytest

from rlvr_lab import cost, ledger

FILE = Path(__file__).with_name("golden.json")
RUNS = Path(__file__).parents[1] / "runs" / "formats"
JOB = Path(__file__).parents[1] / "harbor" / "jobs" / "mishaps"
EPISODES = {"preset": "swe", "steps": 100, "concurrency": 16}
CASES = {
    **{name: {"preset": name} for name in ("math", "code", "swe", "kernels", "speedrun")},
    "stale episodes": EPISODES | {"staleness": 2, "billing": "episode"},
    "a pool that fails": EPISODES | {"billing": "pool", "failure_rate": 0.05, "timeout": 90},
    "no cache": EPISODES | {"cache": False, "hardware": "a100", "gpus": 4, "lora": True},
    "a judge": {"prompts": 8, "group_size": 8, "steps": 20, "judge": "gpt-4o", "parameters": 1.5e9},
    "an evaluation": {"prompts": 500, "group_size": 4, "training": False, "start_seconds": 60},
    "overheads": {"preset": "code", "steps": 50, "heldout_tasks": 200, "heldout_every": 10}
    | {"preflight_prompts": 8, "checkpoint_seconds": 30, "checkpoint_every": 20},
    "shared tokens": {"preset": "math", "hardware": "laptop", "parameters": 135e6, "shared_tokens": 100}
    | {"longest_tokens": 900, "novelty": 0.6, "teaching": 0.4, "packed": True, "updates": 2},
    "like a training run": {"like": RUNS / "1", "steps": 200, "group_size": 16, "reply_tokens": 50},
    "like it, on GPUs": {"like": RUNS / "1", "hardware": "h100", "parameters": 7e9},
    "like an evaluation": {"like": RUNS / "1-evaluation", "prompts": 100},
    "like a Harbor job": {"like": JOB, "sandbox_type": "cpu"},
    "a training run's ledger": {"run": RUNS / "1", "hardware_price": 2},
    "an agent run's ledger": {"run": RUNS / "1-agents", "hardware": "a100", "gpus": 2, "sandbox_type": "cpu"},
}


def figures(name):
    """Without the wording, and to ten digits."""
    inputs = dict(CASES[name])
    bill = ledger(inputs.pop("run")).bill(**inputs) if "run" in inputs else cost(**inputs)
    found = bill.to_dict() | {"notes": len(bill.notes)}
    return json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.10g}"))


@pytest.mark.parametrize("name", CASES)
def test_the_bill_is_the_one_recorded(name):
    recorded = json.loads(FILE.read_text(), parse_float=lambda text: pytest.approx(float(text), rel=2e-9))
    assert figures(name) == recorded[name]


if __name__ == "__main__":
    FILE.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(figures(name))}' for name in CASES) + "\n}\n")
