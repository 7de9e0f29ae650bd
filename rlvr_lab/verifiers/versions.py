"""The version of each built-in verifier. Raise it whenever a score can change, and never for anything else.

tests/verifiers/golden holds scores for each version. `compare` scores stored completions again when two runs'
versions differ. A user's own function has no version: its code is attested instead.
"""

from typing import NamedTuple


class Version(NamedTuple):
    number: int
    libraries: tuple[str, ...] = ()
    """Those whose behaviour is part of the score."""


_ALGEBRA = ("math-verify", "latex2sympy2-extended", "antlr4-python3-runtime", "sympy", "mpmath")
VERSIONS = {
    "MathVerifier": Version(2, _ALGEBRA),
    "MatchVerifier": Version(2),
    "FormatVerifier": Version(1, ("jsonschema",)),
    "ConstraintVerifier": Version(2, ("py3langid", "regex")),
    "CodeVerifier": Version(2),
    "GymVerifier": Version(1),
    "JudgeVerifier": Version(1),
    "KernelVerifier": Version(2),
    "Weighted": Version(1),
    "Gate": Version(1),
    "AllOf": Version(1),
    "RandomReward": Version(1),
    "FormatReward": Version(1),
    "KeywordReward": Version(1),
}
"""By the name of the class, as some of them live in packages that this one may not import."""
