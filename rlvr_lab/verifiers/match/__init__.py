"""Is a short text answer, or a choice among options, the right one? In reading order:

text      one spelling for case, white space and Unicode, and the marks that models put around an answer
columns   reads answers and aliases from a row
key       what a task accepts
wording   English that states, hedges, denies or lists
context   whether the text around an answer stands by it
reading   finds the one answer that a reply commits to
verifier  ties them together
"""

from rlvr_lab.verifiers.match.verifier import MatchVerifier

__all__ = ["MatchVerifier"]
