"""The requests to one server. The `openai` client makes them, backs off between retries and obeys Retry-After."""

import asyncio
import json
import re
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any, TypeVar

import openai

from rlvr_lab.errors import Argument
from rlvr_lab.policy.dialects import DIALECTS, OVERFLOW, PROBE, PROBE_TOKENS, Dialect, failed, is_same_model
from rlvr_lab.policy.endpoint import Endpoint
from rlvr_lab.policy.protocol import Completion, ServerDown
from rlvr_lab.printed import printable
from rlvr_lab.tasks import Message

CONNECT_SECONDS = 10
REQUEST_SECONDS, SLOWEST_TOKENS_A_SECOND = 600, 10
NO_TEMPLATE = re.compile(r"chat.template\b|not a chat model", re.IGNORECASE)
BUSY = (429, 502, 503, 504)
BAD_PROMPT = (400, 413, 422)
OUTAGE = 16
"""After this many failures in a row, the rest of a batch is sent only if the server still answers a probe."""
_PLAIN_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent")
_NO_SUCH_MODEL = "rlvr-lab-no-such-model"

Result = TypeVar("Result")


class Failure(Exception):
    """A request that failed. `status` is None if there was no usable answer."""

    def __init__(self, status: int | None, why: str) -> None:
        super().__init__(why)
        self.status = status

    def completion(self) -> Completion:
        is_lasting = self.status in BAD_PROMPT or (self.status == 500 and OVERFLOW.search(str(self)))
        return failed(str(self), unavailable=self.status in BUSY, retry=not is_lasting)


class OtherModel(Failure):
    """The server answered, but not as the model that was asked for."""

    def __init__(self, name: str) -> None:
        super().__init__(None, f"The server answers as {name}.")
        self.name = name

    def completion(self) -> Completion:
        return failed(str(self), unavailable=True)


class Connection:
    """It has an event loop on a thread of its own, because Jupyter's thread already runs one."""

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        chat_template_kwargs: dict[str, Any],
        *,
        answers_as: str | None,
        concurrency: int,
        timeout: float | None,
        retries: int,
    ) -> None:
        self.endpoint, self.model, self.chat_template_kwargs = endpoint, model, chat_template_kwargs
        self.timeout, self.credentials = timeout, endpoint.headers()
        self.names = {model, answers_as or model}
        self.client = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key="none",  # The client insists on one. `_authorise` replaces it.
            default_query=endpoint.query,
            timeout=openai.Timeout(None, connect=CONNECT_SECONDS),  # `_post` limits the whole request.
            max_retries=retries,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"request": [self._authorise]}),
        )
        self.dialect: Dialect | None = None
        self.concurrency, self.slots, self.greeting = (
            concurrency,
            asyncio.Semaphore(concurrency),
            asyncio.Lock(),
        )
        self.loop, self.closing, self.lock = asyncio.new_event_loop(), asyncio.Event(), threading.RLock()
        self.closed = False
        self.thread = threading.Thread(target=self._serve, name="rlvr-server", daemon=True)
        self.thread.start()

    async def _authorise(self, request: Any) -> None:
        """Runs before every request and redirect. The client adds headers from OPENAI_* variables by itself."""
        is_own = self.endpoint.is_at(str(request.url))
        for name in list(request.headers):
            if name == "authorization" or not (
                name in _PLAIN_HEADERS or (is_own and self.endpoint.is_openai)
            ):
                del request.headers[name]
        if is_own:
            request.headers.update(self.credentials)

    def _serve(self) -> None:
        async def until_closed() -> None:
            async with self.client:
                await self.closing.wait()
                calls = asyncio.all_tasks() - {asyncio.current_task()}
                for call in calls:
                    call.cancel()
                await asyncio.gather(*calls, return_exceptions=True)

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(until_closed())

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        with self.lock:
            if self.closed:
                work.close()
                raise CancelledError
            call = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return call.result()
        finally:
            call.cancel()  # After Ctrl-C, so that the server stops too.

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.loop.call_soon_threadsafe(self.closing.set)

    async def complete(
        self, chats: Sequence[list[Message]], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Completion]:
        async with self.greeting:
            dialect = self.dialect or await self.greet()
        unsent = failed("Not sent, because the server had stopped answering.", unavailable=True)
        completions = [unsent] * len(chats)
        waiting, failures = iter(range(len(chats))), 0

        async def work() -> None:
            nonlocal failures
            while failures < OUTAGE and (row := next(waiting, None)) is not None:
                try:
                    completions[row] = await self._ask(
                        dialect, chats[row], max_tokens, temperature, seeds[row]
                    )
                    failures = 0
                except Failure as failure:
                    completions[row] = failure.completion()
                    failures += 1
                    if failures >= OUTAGE and not await self._outage(dialect):
                        failures = 0

        await asyncio.gather(*(work() for _ in range(min(self.concurrency, len(chats)))))
        served = any(not completion.error for completion in completions)
        # Whatever its status, a failure is not the prompt's doing if a harmless prompt fails too.
        in_doubt = not served or any(c.error and not c.unavailable for c in completions)
        if in_doubt and (outage := await self._outage(dialect)):
            if not served:
                raise self._refusal(outage, [])
            return [replace(c, unavailable=True) if c.error else c for c in completions]
        return completions

    async def greet(self) -> Dialect:
        """Find the way of asking that this server accepts, and see that the right model answers."""
        listed, chat, untried = await self._listed(), True, list(DIALECTS)
        if root := listed.get(self.model):  # vLLM gives one model's several names the same root.
            self.names |= {name for name in listed if listed[name] == root}
        while untried:
            try:
                await self._ask(dialect := Dialect(untried[0], chat), PROBE)
                await self._check_unlisted(dialect, list(listed))
                self.dialect = dialect
                return dialect
            except Failure as failure:
                last = failure
            if chat and NO_TEMPLATE.search(str(last)):
                chat = False
            else:
                untried = untried[1:] if last.status in (400, 422) else []
        raise self._refusal(last, list(listed))

    async def _check_unlisted(self, dialect: Dialect, listed: list[str]) -> None:
        """A server may serve more than it lists. Or it has one model, and echoes any name that it is given."""
        if not listed or any(map(self._is_ours, listed)):
            return
        try:
            await self._post(dialect, _NO_SUCH_MODEL, dialect.body(PROBE, 1, 1.0, 0), 1)
        except Failure:
            return
        raise OtherModel(self._quote(" or ".join(listed)))

    def _is_ours(self, name: str) -> bool:
        return any(is_same_model(ours, name) for ours in self.names)

    def _refusal(self, failure: Failure, listed: list[str]) -> ServerDown:
        problem = f"Cannot use the model {self.model} at {self.endpoint.url}. {failure}"
        if isinstance(failure, OtherModel):
            advice = "Ask for that model, or if it is the same one, give that name with"
            return ServerDown(f"{problem} {advice} ", Argument("answers_as", "--answers-as"), ".")
        if failure.status in (401, 403):
            advice = self.endpoint.key_advice()
        elif listed and self.model not in listed:
            advice = f"Choose from: {self._quote(', '.join(listed))}."
        elif self.dialect or failure.status in BUSY:
            advice = "Check the server."
        else:
            advice = "Check the server's log, the model's name, and the address, which mostly ends in /v1."
        return ServerDown(f"{problem} {advice}")

    async def is_greedy(self) -> bool:
        """Whether an open question gets one answer under four seeds, even at a temperature that garbles text."""
        dialect, texts = self.dialect or await self.greet(), set()
        for seed, temperature in enumerate((1.0, 1.0, 2.0, 2.0)):
            try:
                texts.add((await self._ask(dialect, PROBE, PROBE_TOKENS, temperature, seed)).text)
            except Failure:
                return False
            if len(texts) > 1 or "" in texts:
                return False
        return True

    async def _ask(
        self,
        dialect: Dialect,
        chat: list[Message],
        max_tokens: int = PROBE_TOKENS,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> Completion:
        body = dialect.body(chat, max_tokens, temperature, seed)
        completion, name = await self._post(dialect, self.model, body, max_tokens)
        if name and not self._is_ours(name):
            raise OtherModel(self._quote(name))
        return completion

    async def _post(
        self, dialect: Dialect, model: str, body: dict[str, Any], max_tokens: int
    ) -> tuple[Completion, str]:
        """The completion, and the model that the server says wrote it."""
        body = {"model": model, **body}
        if self.chat_template_kwargs and dialect.chat:
            body["chat_template_kwargs"] = self.chat_template_kwargs
        content = json.dumps(body).encode()  # As ASCII: a model's text can hold half a surrogate pair.
        status, seconds = None, self.timeout or max(REQUEST_SECONDS, max_tokens / SLOWEST_TOKENS_A_SECOND)
        try:
            # One limit for all the tries, which a server that trickles bytes cannot put off.
            async with self.slots, asyncio.timeout(seconds):
                response: Any = await self.client.post(dialect.route, content=content, cast_to=object)
            return dialect.read(response), str(response.get("model") or "")
        except openai.APIStatusError as error:
            status, said = error.status_code, error.body
            if isinstance(said, dict):
                said = said.get("message") or said.get("detail") or said
            # A refusal may quote a part of the key, which no search for the whole would find.
            said = "the key was refused" if status in (401, 403) else self._quote(str(said))
            why = f"The server answered {status}: {said}."
        except TimeoutError:
            why = f"The request timed out after {seconds:g} seconds."
        except openai.APIConnectionError:
            why = "The connection to the server failed."
        except (LookupError, TypeError, AttributeError, ValueError):
            why = "The server's response is not a completion."
        raise Failure(status, why)

    async def _outage(self, dialect: Dialect) -> Failure | None:
        """Why even a harmless prompt fails, if it does."""
        try:
            probed = await self._ask(dialect, PROBE)
        except Failure as failure:
            return failure
        return Failure(None, probed.error) if probed.error and probed.retry else None

    async def _listed(self) -> dict[str, Any]:
        """The models that the server lists, each with its `root`. Some serve more, and some list none."""
        quick = self.client.with_options(max_retries=min(1, self.client.max_retries), timeout=CONNECT_SECONDS)
        try:
            async with asyncio.timeout(3 * CONNECT_SECONDS):
                listing: Any = await quick.get("/models", cast_to=object)
            return {str(model["id"]): model.get("root") for model in listing["data"]}
        except (openai.APIStatusError, LookupError, TypeError, ValueError, TimeoutError):
            return {}
        except openai.APIConnectionError as error:
            cause = self._quote(str(error.__cause__ or "") or error.message)
        raise ServerDown(
            f"Nothing answers at {self.endpoint.url} ({cause}). Start the server, or correct the address."
        )

    def _quote(self, text: str) -> str:
        return printable(" ".join(self.endpoint.redact(text).split())[:300].rstrip("."))
