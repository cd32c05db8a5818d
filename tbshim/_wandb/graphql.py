"""Sends GraphQL queries to W&B, within its rate limit.

They do not go through wandb's core process, which hides the headers that say how long to wait.
"""

import contextlib
import json
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from email.message import Message
from http import HTTPStatus
from http.client import HTTPException
from typing import Any

from tbshim._base.version import VERSION
from tbshim._upload.protocols import RateLimited, RunUnreadable, ServerUnreachable
from tbshim._wandb.options import ClientOptions, authorization, base_url_of

_FIRST_RETRY_SECONDS = 0.5
# For an error inside an answer. Other faults are retried until the timeout.
_ATTEMPTS = 3
# For a 429 that names no time. W&B's limits are by the minute.
_DEFAULT_RESET_SECONDS = 15

# Waits for so many seconds, or returns False if there is no time for that.
Wait = Callable[[float], bool]


def sleep(seconds: float) -> bool:
    """The `Wait` of a thread that nothing waits for."""
    time.sleep(seconds)
    return True


class RateLimit:
    """How many requests W&B allows until its limit is reset. Any thread may call it."""

    def __init__(self, wait: Wait) -> None:
        self._wait = wait
        self._lock = threading.Lock()
        self._remaining = 0.0
        self._reset_at = 0.0

    def spend(self, requests: int) -> None:
        """Wait until so many requests may be made. Raises RateLimited if the wait is refused."""
        while True:
            with self._lock:
                seconds = self._reset_at - time.monotonic()
                if seconds <= 0 or self._remaining >= requests:
                    self._remaining -= requests
                    return
            if not self._wait(seconds):
                raise RateLimited(f"W&B's rate limit allows no request for {seconds:.0f} s")

    def update(self, headers: Message, is_exceeded: bool) -> None:
        """Take in what an answer says of the limit."""
        remaining = 0 if is_exceeded else _number_in(headers, "RateLimit-Remaining")
        seconds = _number_in(headers, "RateLimit-Reset")
        if is_exceeded:
            times = [seconds, _number_in(headers, "Retry-After")]
            seconds = max(
                1, max((t for t in times if t is not None), default=_DEFAULT_RESET_SECONDS)
            )
        if remaining is None or seconds is None:
            return
        with self._lock:
            now = time.monotonic()
            # The server has yet to see some of the requests that were spent.
            is_same_period = now < self._reset_at and not is_exceeded
            self._remaining = min(remaining, self._remaining) if is_same_period else remaining
            self._reset_at = min(self._reset_at, now + seconds) if is_same_period else now + seconds


class GraphqlClient:
    """Reaches the server as wandb's settings say. Any thread may call it."""

    def __init__(self, options: ClientOptions, timeout: float, wait: Wait) -> None:
        self.rate_limit = RateLimit(wait)
        self._options = options
        self._timeout = timeout

    def query(self, query: str, variables: dict[str, Any]) -> Any:
        """Return the data in the answer. Raises RunUnreadable, or one of its subclasses."""
        body = json.dumps({"query": query, "variables": variables}).encode()
        attempts = 0
        seconds_left = self._timeout
        while True:
            self.rate_limit.spend(1)
            began = time.monotonic()
            try:
                return self._post(body, seconds_left)
            except RateLimited:
                continue
            except RunUnreadable as error:
                pause = _FIRST_RETRY_SECONDS * 2**attempts
                attempts += 1
                seconds_left -= time.monotonic() - began + pause
                is_outage = isinstance(error, ServerUnreachable)
                if seconds_left <= 0 or (attempts >= _ATTEMPTS and not is_outage):
                    raise
            time.sleep(pause)

    def _post(self, body: bytes, timeout: float) -> Any:
        try:
            with self._open(body, timeout) as response:
                self.rate_limit.update(response.headers, is_exceeded=False)
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                self.rate_limit.update(error.headers, is_exceeded=True)
                raise RateLimited from error
            if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise ServerUnreachable(f"the server does not answer: {error}") from error
            raise RunUnreadable(f"W&B did not say what is in the run: {error}") from error
        except (OSError, HTTPException) as error:
            raise ServerUnreachable(f"the server does not answer: {error}") from error
        except Exception as error:  # there is no key, say, or the answer is a page of HTML
            raise RunUnreadable(f"W&B did not say what is in the run: {error}") from error
        if not isinstance(answer, dict) or answer.get("errors"):
            raise RunUnreadable(f"W&B did not say what is in the run: {answer!s:.300}")
        return answer.get("data")

    def _open(self, body: bytes, timeout: float) -> Any:
        options = self._options
        request = urllib.request.Request(f"{base_url_of(options)}/graphql", body)
        headers = {"Content-Type": "application/json", "User-Agent": f"tbshim/{VERSION}"}
        headers |= options.get("x_extra_http_headers") or {}
        for name, value in (headers | {"Authorization": authorization(options)}).items():
            request.add_unredirected_header(name, value)
        proxies = urllib.request.getproxies() | (options.get("x_proxies") or {})
        proxies |= {s: proxy for s in ("http", "https") if (proxy := options.get(f"{s}_proxy"))}
        handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler(proxies)]
        if options.get("insecure_disable_ssl"):
            context = ssl.create_default_context()
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            handlers.append(urllib.request.HTTPSHandler(context=context))
        return urllib.request.build_opener(*handlers).open(request, timeout=timeout)


def _number_in(headers: Message, name: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(headers.get(name, ""))
    return None
