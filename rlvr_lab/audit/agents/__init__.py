"""The audit of agent tasks. A case is a shell script, which is an agent's whole episode in a real sandbox.

subject      a suite's tests as a Verifier of such scripts; what a task's image holds and its solution changes
probes       the oracle; the null, floor and injection probes; the solution's work, corrupted
tampering    attacks on the tests, and the search for an answer, a solution or tests leaked into the image

A task that rewards doing nothing, or junk, is left out of the later probes.
"""

from rlvr_lab.audit.agents import probes, tampering
from rlvr_lab.audit.agents.subject import SuiteTests
from rlvr_lab.audit.harness import Kind, ProbeList
from rlvr_lab.audit.runners import open_in_process

SCRIPTS = ProbeList(
    probes.Scripts,
    probes=[
        probes.oracle,
        probes.null,
        probes.floor,
        probes.placeholders,
        tampering.attack_the_harness,
        tampering.search_for_leaks,
        tampering.cheat,
        probes.hedging,
    ],
    fuzzing=[probes.corrupted_solutions, probes.stability, probes.check_instructions],
    closing=[probes.report_untried, probes.check_duplicates],
)
AGENT: Kind = Kind("agent", lambda verifier, *_: isinstance(verifier, SuiteTests), open_in_process, [SCRIPTS])
