"""`HarborEnvironment`, where `evaluate` and `run_trial` do not reach it."""

from rlvr_lab.agents import ScriptedAgent
from rlvr_lab.agents.agent import agent_sampler
from rlvr_lab.agents.environment import HarborEnvironment
from rlvr_lab.environments.rollout import rollout
from tests.agents.making import SOLVE, Watched, make_task


def test_an_outage_in_the_check_of_a_solution_is_worth_trying_again_and_is_not_remembered(tmp_path, box):
    environment = HarborEnvironment([make_task(tmp_path / "t")], Watched(box, failing=(1, 2, 3)))
    sample = agent_sampler(ScriptedAgent([SOLVE]), seed=0)
    lost, solved = (rollout(sample, environment, environment.tasks)[0].score for _ in range(2))
    assert (lost.reward, lost.retry, solved.reward, environment.sound) == (None, True, 1, {"t"})
