"""When are two answers the same? In reading order:

extraction              finds the answer in a reply
sentences, surroundings read a marked line, and what is attached to a box
notation                gives it one spelling
quantities, shapes      read numbers and units, and take lists and intervals apart
comparison, algebra     decide, in this process and in a worker
form                    what the question asks to be done, such as "factor"
verifier                ties them together
"""

from rlvr_lab.verifiers.math.extraction import extract_answer
from rlvr_lab.verifiers.math.verifier import MathVerifier

__all__ = ["MathVerifier", "extract_answer"]
