"""A quick look at code before it runs. It is advice, not isolation: `getattr(os, "sys" + "tem")` walks past it."""

import ast
import re
from dataclasses import dataclass

from rlvr_lab.printed import printable
from rlvr_lab.verifiers.code.syntax import try_parse

# Each is matched against a line, and against the full name behind each import and alias on that line.
_KINDS = {
    "process": r"\b(?:subprocess|multiprocessing|ctypes)\b|\bpty\.|\bcreate_subprocess_"
    r"|\bos\.(?:system|popen|fork|kill|exec|spawn|posix_spawn|startfile)",
    "network": r"\b(?:urllib\.request|urllib3|httpx|aiohttp|ftplib|smtplib|telnetlib|paramiko)\b"
    r"|\bhttp\.(?:client|server)\b"
    r"|\bimport (?:socket|requests)\b|\b(?:socket\.\w|requests\.(?:get|post|put|delete|request|Session)\b)"
    r"|\bopen_connection\b",
    "deletion": r"\bos\.(?:remove|truncate)|\b(?:rmtree|unlink|rmdir)\b|\brm +-[a-zA-Z]*[rf]",
    "url": r"\b(?:https?|ftp|wss?|s3)://\w",
    "secret": r"\bos\.(?:environ|getenv)|\.ssh/|\.aws/|\.netrc\b|/etc/(?:passwd|shadow)|BEGIN [A-Z ]{0,20}PRIVATE KEY"
    r"|\b(?:sk-|hf_|gh[pos]_)[\w-]{20}|\bAKIA[A-Z0-9]{16}"
    r"""|(?i:api_?key|secret|password|access_token)["']? ?[=:] ?["'][^"'\s]{8}""",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}


@dataclass(frozen=True)
class Flag:
    kind: str
    """`process`, `network`, `deletion`, `url` or `secret`."""
    line: int
    text: str


@dataclass(frozen=True, repr=False)
class Screening:
    flags: tuple[Flag, ...]

    def __repr__(self) -> str:
        lines = [f"line {flag.line}: {flag.kind}: {flag.text}" for flag in self.flags] or [
            "Nothing was flagged."
        ]
        advice = "This screen is advice, not isolation. Run the code in a sandbox all the same."
        return printable("\n".join([*lines, advice]))


def screen_code(code: str) -> Screening:
    """Flag process, network, deletion, URL and secret-like code. It isolates nothing, and no reward uses it."""
    lines = re.split(r"\r\n?|\n", code)
    meant = _full_names(code)
    return Screening(
        tuple(
            Flag(kind, number, line.strip()[:120])
            for number, line in enumerate(lines, 1)
            for kind, pattern in _PATTERNS.items()
            if pattern.search(" ".join([line, *meant.get(number, [])]))
        )
    )


def _full_names(code: str) -> dict[int, list[str]]:
    """By line: `os.system` for `run`, after `from os import system as run`."""
    nodes = list(ast.walk(tree)) if (tree := try_parse(code)) else []
    imported: dict[str, str] = {}
    found: dict[int, list[str]] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: module + alias.name for alias in node.names}
            found.setdefault(node.lineno, []).extend(f"import {module}{alias.name}" for alias in node.names)
    for node in nodes:
        owner, suffix = (node.value, f".{node.attr}") if isinstance(node, ast.Attribute) else (node, "")
        if isinstance(owner, ast.Name) and owner.id in imported:
            found.setdefault(owner.lineno, []).append(imported[owner.id] + suffix)
    return found
