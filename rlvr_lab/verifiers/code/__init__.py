"""Does this code pass these tests? In reading order:

syntax, extraction      find the program in a reply
suite, steps, pairs     turn a task's tests into cases
trial, jobs/            run the tests in one sandboxed job and the program in another
literal                 spares the tests' job when they hold no code
verifier                ties them together, and finds flaky tests
screen                  flags alarming code, as advice
"""

from rlvr_lab.verifiers.code.syntax import screen_code
from rlvr_lab.verifiers.code.verifier import CodeVerifier

__all__ = ["CodeVerifier", "screen_code"]
