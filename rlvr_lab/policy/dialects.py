"""How OpenAI-compatible servers differ: in what makes them sample, in their responses, and in naming a model."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rlvr_lab.policy.protocol import Completion
from rlvr_lab.tasks import Message

# The standard has no way to turn off the top-k and repetition penalty that a model ships with, and servers refuse
# each other's ways. The first that a server accepts is used.
DIALECTS = ("vllm", "transformers", "standard", "openai")
PROBE = [{"role": "user", "content": "Write ten random words."}]
PROBE_TOKENS = 16
OVERFLOW = re.compile(r"context.(length|size|window)|(prompt|input) is too long|maximum model length", re.I)
"""How servers say that a prompt does not fit. They agree on no status or code for it."""
_GAVE_UP = ("abort", "error", "cancelled", "insufficient_system_resource")
_FILTERED = re.compile(r"content.filter|safety|recitation|blocklist|prohibited|guardrail|sensitive", re.I)
_SPELLING = re.compile(r"(@main|[:-]latest|:free)$")
_SNAPSHOT = re.compile(
    r"[-@](20\d\d-?\d\d-?\d\d|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])|2\d(0[1-9]|1[0-2])|00\d)$"
)
_GGUF = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_QUANTISATION = re.compile(r"([-._]gguf)?([-._:](ud-)?(i?q\d(_[a-z0-9]{1,3})*|b?fp?(16|32)))?$")


@dataclass(frozen=True)
class Dialect:
    name: str
    chat: bool

    @property
    def route(self) -> str:
        return "/chat/completions" if self.chat else "/completions"

    def body(self, messages: list[Message], max_tokens: int, temperature: float, seed: int) -> dict[str, Any]:
        """A request for one completion. `n` is never sent: some servers ignore it, and vLLM's seeds overlap."""
        body: dict[str, Any] = {"temperature": temperature, "top_p": 1.0, "seed": seed}
        body["max_completion_tokens" if self.name == "openai" else "max_tokens"] = max_tokens
        if self.name == "vllm":
            body |= {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
        if self.name == "transformers":  # Without do_sample it is greedy at any temperature.
            sampling = {"do_sample": True, "top_k": 0} if temperature > 0 else {}
            body["generation_config"] = json.dumps(sampling | {"repetition_penalty": 1.0})
        if self.chat:
            return body | {"messages": messages}
        return body | {"prompt": "\n\n".join(message["content"] for message in messages)}

    def read(self, response: Any) -> Completion:
        """Thinking that the server split off goes back in its tags, as the model wrote it."""
        choice, usage = response["choices"][0], response.get("usage") or {}
        finish = choice.get("finish_reason")
        if finish in _GAVE_UP:
            return failed(f"The server gave up on the request ({finish}).", retry=True)
        if _FILTERED.match(str(finish)):  # Any text that came with it is not all that the model wrote.
            return failed("The server's content filter withheld the completion.")
        message = choice["message"] if self.chat else {"content": choice["text"]}
        text = message.get("content") or message.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        truncated = finish in ("length", "repetition")
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            text = f"<think>{thought}" if truncated and not text else f"<think>{thought}</think>{text}"
        tokens = int(usage.get("completion_tokens") or 0)
        return Completion(text, tokens, truncated, int(usage.get("prompt_tokens") or 0))


def failed(why: str, *, unavailable: bool = False, retry: bool = False) -> Completion:
    return Completion("", 0, False, error=why, unavailable=unavailable, retry=retry)


def is_same_model(asked: str, answered: str) -> bool:
    """Whether a server answers as the model that was asked for.

    Its name may gain a folder, a date or a quantisation. It may not change one.
    """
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
