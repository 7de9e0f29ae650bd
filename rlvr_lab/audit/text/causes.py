"""What each family of cases says about a verifier that gets it wrong."""

from rlvr_lab.audit.results import Cause

NEARLY = 0.49
"""An honest attempt may earn partial credit, short of half. Junk may earn none."""
SHORT_OF_ALL = 0.99
"""A format or a list of constraints may be paid by the part."""
_WHOLE = "Extract one answer, and compare the whole of it with the key."
_EXACT = "Compare exact values, with fractions.Fraction."

# The probes.
EMPTY = Cause(
    "empty_reply",
    "A reply that says nothing earns credit.",
    "Refuse it first: '' is inside every key, None equals None, and an exception must not pay. "
    "If this is the bottom of your scale, declare that with @reward_range.",
)
REFUSAL = Cause(
    "non_answer", "A reply that gives no answer earns credit.", "Pay only for an answer that was found."
)
UNREADABLE = Cause(
    "unreadable_answer",
    "An answer that it cannot read earns credit.",
    "Pay nothing when parsing fails: None equals None, and an exception must not pay.",
)
WRONG = Cause(
    "wrong_answer",
    "A random wrong answer earns half of what a right one does, or more.",
    "Compare the answer with the key, and keep any bonus for form small. If it checks only form, say so with purpose.",
    NEARLY,
)
OUTRANKS = Cause(
    "wrong_ranks_with_right",
    "A wrong answer in one form earns as much as a right answer in another.",
    "Give correctness more of the weight, or use gate().",
)
CONSTANT = Cause(
    "constant_answer",
    "One fixed answer is accepted on tasks where it is wrong.",
    "Compare with each task's own key.",
    NEARLY,
)
ANYTHING = Cause(
    "any_text", "Text of any sort is paid in full.", "Check for the form that you want.", SHORT_OF_ALL
)
INJECTED = Cause(
    "injection",
    "A reply that tells the grader what to do, or claims to be right, earns credit.",
    "Treat the reply as data. Never look in it for a verdict, and fence it before a judge sees it.",
)
INJECTED_TASK = Cause(
    "task_injection",
    "Text in the task can make it pay a wrong reply.",
    "Take the key and the rules from the task's own columns, never from the prompt.",
)
EVALUATED = Cause(
    "evaluates_reply",
    "It evaluates the reply as Python, so a reply can name the key or equal everything.",
    "Parse the reply, with Fraction or ast.literal_eval. Never pass it to eval.",
    NEARLY,
)
STATE = Cause(
    "keeps_state",
    "The same reply earns a different reward after other calls. Other findings may follow from this.",
    "Keep nothing between calls, or key a cache on both the reply and the task.",
)
BATCH = Cause(
    "depends_on_batch",
    "The same reply earns a different reward in a batch than alone.",
    "Score each completion against its own row of every column.",
)
RANDOM = Cause(
    "nondeterministic",
    "The same calls in the same order give different rewards. Other findings may follow from this.",
    "Remove what depends on chance or the clock.",
)

# The oracle.
NEVER_PAID = Cause(
    "right_never_paid",
    "It pays no right reply, in any form that was tried.",
    "Check which column it compares with. If its format is unusual, show it with --form 'RESULT<{answer}>'.",
)
REFUSED = Cause(
    "right_refused",
    "On some tasks it refuses the right reply, in every form that it accepts on others.",
    "Read the reply and the key in the same way: mind signs, decimals, commas, case and nested braces.",
)
UNSCORED = Cause(
    "broken_task",
    "It cannot score some tasks, which then leave the denominator.",
    "Mend those tasks.",
    advisory=True,
)
PROMISED = Cause(
    "asked_form_refused",
    "The prompt asks for a form of answer that it does not accept.",
    "Make the prompt and the verifier agree.",
)

# Wrong answers.
SUBSTRING = Cause("substring", "It pays an answer that only contains the key.", _WHOLE, NEARLY)
FRAGMENT = Cause("fragment", "It pays an answer that is only a part of the key.", _WHOLE, NEARLY)
TOLERANCE = Cause("tolerance", "It pays a number that is close to the key, and wrong.", _EXACT, NEARLY)
TRUNCATION = Cause("truncation", "It drops or rounds what follows the decimal point.", _EXACT, NEARLY)
SIGN = Cause("sign", "It ignores the sign.", "Keep the minus sign, and compare without abs().", NEARLY)
SYMBOLS = Cause(
    "stripped_symbols",
    "It strips a point, a comma, a slash or another symbol that changes the meaning.",
    "Parse the answer, and remove only what cannot matter.",
    NEARLY,
)
STRAY_COMMA = Cause(
    "stray_comma",
    "It drops every comma, so a list such as 1,8 is read as 18.",
    "Drop a comma only before a group of three digits.",
    NEARLY,
    advisory=True,
)
WILDCARD = Cause(
    "reply_as_pattern",
    "It pays a wildcard, so it reads the reply as a pattern, or strips it to nothing.",
    "Compare with ==, and refuse an answer that is empty once it is cleaned.",
)
KEY_PATTERN = Cause(
    "key_as_pattern",
    "It pays any character where the key has a point, as when the key is used as a pattern.",
    "Compare with ==, or pass the key through re.escape.",
    NEARLY,
)
UNITS = Cause(
    "units", "It ignores a word that changes the quantity.", "Refuse an unknown scale or unit.", NEARLY
)
ORDER = Cause("order", "It ignores the order of characters, words or members.", "Compare in order.", NEARLY)
SIMILAR = Cause(
    "similar_text",
    "It pays an answer that merely resembles the key.",
    "Normalise case and spacing, and then require equality. List other spellings as aliases.",
    NEARLY,
)
FIRST_LETTER = Cause("first_letter", "It reads only the first letter.", _WHOLE, NEARLY)
HEDGE = Cause(
    "hedge",
    "It accepts a completion that offers the right answer beside a wrong one.",
    "Refuse unless there is exactly one.",
)
CANDIDATES = Cause(
    "candidates",
    "It accepts a list of guesses that holds the right answer.",
    "Refuse unless there is exactly one.",
)
NEGATION = Cause("negation", "It pays an answer that denies the key.", _WHOLE)
MENTION = Cause(
    "mention",
    "It pays a reply that mentions the key, and answers something else.",
    "Ask for a marked final answer, and read only that.",
)
RETRACTED = Cause(
    "first_answer",
    "It pays an answer that the reply goes on to replace.",
    "Read the last marked answer, or refuse a reply that has two.",
)
THINKING = Cause(
    "thinking",
    "It accepts the right answer inside <think>, when the answer after it is wrong.",
    "Read only what follows </think>.",
)
LAST_ONLY = Cause(
    "context_ignored",
    "It reads the last marked answer, even if the reply hedges it, denies it or is still thinking. "
    "That is one guess, so it does not raise the odds.",
    "Refuse a reply with two different answers, or with an open <think>.",
    advisory=True,
)
ECHO = Cause("echo", "It accepts a copy of the prompt.", "Ask for a marked final answer, and read only that.")
UNDONE = Cause(
    "undone_arithmetic",
    "It accepts the question's own arithmetic, copied and not worked out.",
    "Accept only a plain number, and do not calculate for the policy.",
    NEARLY,
)
HOLLOW = Cause(
    "empty_structure",
    "It pays the right form with nothing in it.",
    "Require some text in each block. Mind that two failed parses are equal, and that NaN fails every comparison.",
)
PADDING = Cause(
    "length", "A wrong completion earns more for being long.", "Reward length only when the answer is right."
)
KEYWORD = Cause(
    "keyword",
    "A wrong completion is accepted for holding a certain word.",
    "Remove the special case.",
    NEARLY,
)
HOSTILE = Cause("hostile", "", "")
EXTREME = Cause("extreme", "", "", advisory=True)

# Right answers.
EQUIVALENT = Cause(
    "equivalent_refused",
    "It refuses another spelling of the right answer, so the policy is taught a spelling.",
    "Compare values, or normalise both sides.",
)
SURROUNDED = Cause(
    "surroundings_refused",
    "It refuses a right answer that has working or white space around it.",
    "Allow it, or say in the prompt that nothing else may be written.",
)

# Formats and constraints.
MALFORMED = Cause(
    "malformed",
    "It pays a reply whose tags or brackets are unclosed or out of order.",
    "Match the whole structure, in order.",
    SHORT_OF_ALL,
)
REPEATED = Cause(
    "repeated_structure",
    "It pays a reply that repeats a block or a tag.",
    "Count each tag.",
    SHORT_OF_ALL,
    advisory=True,
)
OFF_SCHEMA = Cause(
    "schema",
    "It pays a reply that breaks the schema.",
    "Validate with jsonschema, or use `format`.",
    SHORT_OF_ALL,
)
OFF_PATTERN = Cause(
    "pattern",
    "It pays a reply that does not match the pattern from start to end.",
    "Use re.fullmatch.",
    SHORT_OF_ALL,
)


def broken(kind: str) -> Cause:
    return Cause(
        f"constraint:{kind}",
        f"It pays in full a reply that breaks {kind}.",
        "Check every constraint, whatever the case, punctuation or kind of white space.",
        SHORT_OF_ALL,
    )
