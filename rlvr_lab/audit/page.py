"""An audit as HTML, for a notebook or as a file that needs nothing else. `page.html` is the template."""

import json
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvr_lab.errors import InputError

if TYPE_CHECKING:
    from jinja2 import Template

    from rlvr_lab.audit.regrading import Regrading
    from rlvr_lab.audit.report import Audit

_SHOWN_CHARACTERS = 2000
_STAMP = "Written by rlvr-lab, which replaces it only if it is unchanged: {}"


def render(
    audit: "Audit | None" = None,
    regrading: "Regrading | None" = None,
    *,
    most: int = 200,
    whole: bool = False,
) -> str:
    """`most` bounds each list of disagreements. `whole` makes a document, and not a part of a notebook's."""
    page = template(Path(__file__).with_suffix(".html"))
    return page.render(audit=audit, regrading=regrading, most=most, whole=whole)


def save(path: str | Path, text: str) -> Path:
    """Its last line is a digest of the rest, so that a later save can tell whether anyone has edited it."""
    file, body = check_replaceable(path), text.rstrip("\n").encode().replace(b"\r\n", b"\n") + b"\n"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(body + _stamp(file, body))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    return file


def _stamp(file: Path, body: bytes) -> bytes:
    comment = "\n\n# {}\n" if file.suffix == ".py" else "<!-- {} -->\n"
    return comment.format(_STAMP.format(sha256(body).hexdigest()[:16])).encode()


def check_replaceable(path: str | Path) -> Path:
    file = Path(path).expanduser()
    try:
        content = file.read_bytes().replace(b"\r\n", b"\n") if file.is_file() else b""
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Name another file.") from None
    body = content[: -len(_stamp(file, b""))]
    if content and content != body + _stamp(file, body):
        raise InputError(
            f"{path} exists, and no audit wrote it as it now stands, so it may hold your work. "
            "Name another file, or delete it."
        )
    return file


def save_page(path: str | Path, audit: "Audit | None", regrading: "Regrading | None" = None) -> Path:
    return save(check_page_path(path), render(audit, regrading, whole=True))


def check_page_path(path: str | Path) -> str | Path:
    if Path(path).suffix.lower() not in (".html", ".htm"):  # A slip must not overwrite the tasks.
        raise InputError(f"{path} is not the name of a web page. End it with .html.")
    check_replaceable(path)
    return path


@cache
def template(file: Path) -> "Template":
    """It escapes all that it is given."""
    from jinja2 import Environment, StrictUndefined

    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {"visible": _visible, "percent": "{:.1%}".format, "count": "{:,}".format}
    return environment.from_string(file.read_text(encoding="utf-8"))


def _visible(value: Any) -> str:
    """With what a browser would hide or obey spelt out, such as a zero-width space, and a long middle cut."""
    if isinstance(value, list):  # A prompt that is a conversation.
        value = "\n".join(f"{turn['role']}: {turn['content']}" for turn in value)
    text, half = str(value), _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
    kept = "\n" if text.strip() else ""
    return "".join(c if c.isprintable() or c in kept else json.dumps(c)[1:-1] for c in text)
