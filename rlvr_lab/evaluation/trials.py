from rlvr_lab.agents import HarborTask, Trial
from rlvr_lab.environments import Row


def trial_row(task: HarborTask, trial: Trial) -> Row:
    turns = trial.turns
    return {
        "id": task.name,
        "prompt": task.instruction,
        "answer": None,
        "completion": "\n\n".join(turn.reply or turn.command or "" for turn in turns),
        **trial.score.to_dict(),
        "tokens": sum(turn.tokens for turn in turns),
        "truncated": trial.stop in ("turns", "context") or any(turn.truncated for turn in turns),
        "prompt_tokens": sum(turn.prompt_tokens for turn in turns),
        "context": max((turn.prompt_tokens + turn.tokens for turn in turns), default=0),
        "turns": len(turns),
        "stop": trial.stop,
        **{f"seconds/{phase}": seconds for phase, seconds in trial.seconds.items()},
        "sandbox_seconds": trial.sandbox_seconds,
    }
