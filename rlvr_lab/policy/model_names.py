"""Whether the name under which a server answers is that of the model that was asked for."""

import re

_SPELLING = re.compile(r"(@main|[:-]latest|:free)$")
_SNAPSHOT = re.compile(
    r"[-@](20\d\d-?\d\d-?\d\d|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])|2\d(0[1-9]|1[0-2])|00\d)$"
)
_GGUF = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_QUANTISATION = re.compile(r"([-._]gguf)?([-._:](ud-)?(i?q\d(_[a-z0-9]{1,3})*|b?fp?(16|32)))?$")


def is_same_model(asked: str, answered: str) -> bool:
    """The answer may add a folder, a date or a quantisation to the name. It may not change one."""
    wanted, found = _parts(asked), _parts(answered)
    name = found[-1]
    if "gguf" in name:  # A converted file lies anywhere, and someone else may have published it.
        name = _GGUF.sub("", name)
        if wanted[-1] in (name, _QUANTISATION.sub("", name)):
            return True
    # Many runs have a model/ or a checkpoint-100/, so the folders that both names give must agree.
    folders = zip(reversed(wanted[:-1]), reversed(found[:-1]), strict=False)
    return wanted[-1] in (name, _SNAPSHOT.sub("", name)) and all(one == other for one, other in folders)


def _parts(name: str) -> list[str]:
    parts = re.split(r"[/\\]", _SPELLING.sub("", name.strip().casefold()))
    return [part for part in parts if part not in ("", ".", "..", "~")] or [""]
