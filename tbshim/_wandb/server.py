"""Asks W&B's GraphQL server what a run holds, within the rate limit."""

import contextlib
import json
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from email.message import Message
from http import HTTPStatus
from http.client import HTTPException
from operator import itemgetter
from typing import Any, TypeVar

import wandb

from tbshim._base.version import VERSION
from tbshim._folder.record_kinds import Definition
from tbshim._runs.protocols import PAGE_ROWS, RateLimited, RunPath, RunUnreadable, ServerUnreachable
from tbshim._settings.defaults import server_lag
from tbshim._wandb.options import ClientOptions, authorization, base_url_of

# Sends GraphQL queries to W&B, within its rate limit.
#
# They do not go through wandb's core process, which hides the headers that say how long to wait.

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


# Asks W&B's server what a run holds, without starting the run.

_PAGE_FILES = 500  # their names are part of the request
_TIMEOUT_SECONDS = 19  # as in wandb
# What wandb's core asks to start a run and to end it.
_REQUESTS_FOR_A_RUN = 6
# wandb stores a definition by the numbers of its fields. These are the numbers of its summaries.
_SUMMARIES = {1: "min", 2: "max", 3: "mean", 5: "last", 6: "none", 8: "first"}
_ENTITY = "query GetDefaultEntity { viewer { entity } }"
_ROW_COUNT = """query RunRowCount($entity: String!, $project: String!, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { historyLineCount } } }"""
_ROWS = """query HistoryPage($entity: String!, $project: String!, $run: String!,
                  $minStep: Int64!, $maxStep: Int64!, $pageSize: Int!) {
  project(name: $project, entityName: $entity) {
    run(name: $run) { history(minStep: $minStep, maxStep: $maxStep, samples: $pageSize) } } }"""
_RUN = """query RunState($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { run(name: $name) { state config } } }"""
_TAGS = """query RunTags($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { run(name: $name) { id tags } } }"""
_SET_TAGS = """mutation SetRunTags($id: String!, $tags: [String!]) {
  upsertBucket(input: {id: $id, tags: $tags}) { bucket { id } } }"""
_FILES = """query RunFiles($entity: String!, $project: String!, $name: String!,
               $fileNames: [String], $fileLimit: Int) {
  project(name: $project, entityName: $entity) {
    run(name: $name) {
      files(names: $fileNames, first: $fileLimit) { edges { node { name sizeBytes } } } } } }"""

_Answer = TypeVar("_Answer")


class WandbServer:
    """See `Server`. All the runs that share one share its budget of requests."""

    def __init__(
        self, options: ClientOptions, timeout: float = _TIMEOUT_SECONDS, wait: Wait = sleep
    ) -> None:
        self.max_lag = server_lag()
        self._options = options
        self._client = GraphqlClient(options, timeout, wait)
        self._default_entity: str | None = None
        self._lock = threading.Lock()

    def count_rows(self, run: RunPath) -> int | None:
        def read(answer: Any) -> int | None:
            if bucket := (answer["model"] or {}).get("bucket"):
                return int(bucket["historyLineCount"] or 0)
            return None

        return self._ask(_ROW_COUNT, run, {"name": run.run_id}, read)

    def read_state(self, run: RunPath) -> str:
        return self._ask(
            _RUN, run, {"name": run.run_id}, lambda a: str(a["project"]["run"]["state"])
        )

    def url_of(self, run: RunPath) -> str:
        app_url = wandb.Settings(base_url=base_url_of(self._options)).app_url
        entity, project = self._place_of(run).values()
        return f"{app_url}/{urllib.parse.quote(f'{entity}/{project}/runs/{run.run_id}')}"

    def add_tag(self, run: RunPath, tag: str) -> None:
        def read(answer: Any) -> tuple[str, list[str]]:
            return answer["project"]["run"]["id"], answer["project"]["run"]["tags"] or []

        storage_id, tags = self._ask(_TAGS, run, {"name": run.run_id}, read)
        if tag not in tags:
            self._client.query(_SET_TAGS, {"id": storage_id, "tags": [*tags, tag]})

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        def read(answer: Any) -> list[dict[str, Any]]:
            rows = map(json.loads, answer["project"]["run"]["history"])
            return sorted((r for r in rows if start <= r["_step"] < stop), key=itemgetter("_step"))

        variables = {"run": run.run_id, "minStep": start, "maxStep": stop, "pageSize": PAGE_ROWS}
        return self._ask(_ROWS, run, variables, read)

    def missing_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        def read(answer: Any) -> set[str]:
            files = [edge["node"] for edge in answer["project"]["run"]["files"]["edges"]]
            return {file["name"] for file in files if file["sizeBytes"]}

        lacking: list[str] = []
        for start in range(0, len(names), _PAGE_FILES):
            page = names[start : start + _PAGE_FILES]
            variables = {"name": run.run_id, "fileNames": page, "fileLimit": len(page)}
            held = self._ask(_FILES, run, variables, read)
            if held.issuperset(page):  # files go up in order, so the older ones are there too
                break
            lacking += [name for name in page if name not in held]
        return lacking

    def read_definitions(self, run: RunPath) -> dict[str, Definition]:
        """Return the arguments of the calls of `define_metric` that the run has, by name."""

        def read(answer: Any) -> dict[str, Definition]:
            config = json.loads(answer["project"]["run"]["config"])
            stored = config.get("_wandb", {}).get("value", {}).get("m", [])
            names = [fields.get("1") or fields["2"] for fields in stored]
            return {
                name: {
                    "step_metric": names[fields["5"] - 1] if "5" in fields else None,
                    "step_sync": 1 in fields.get("6", ()),
                    "hidden": 2 in fields.get("6", ()),
                    "summary": ",".join(filter(None, map(_SUMMARIES.get, fields.get("7", ()))))
                    or None,
                }
                for name, fields in zip(names, stored, strict=True)
            }

        return self._ask(_RUN, run, {"name": run.run_id}, read)

    def wait_for_rate_limit(self) -> None:
        """Wait until the rate limit allows wandb to start a run and to end it."""
        self._client.rate_limit.spend(_REQUESTS_FOR_A_RUN)

    def default_entity(self) -> str | None:
        """Return the key's own user or team. Raises RunUnreadable if the key is refused."""
        with self._lock:
            if self._default_entity is None:
                viewer = (self._client.query(_ENTITY, {}) or {}).get("viewer")
                self._default_entity = (viewer or {}).get("entity")
            return self._default_entity

    def _place_of(self, run: RunPath) -> dict[str, str | None]:
        entity = run.entity or self._options.get("entity") or self.default_entity()
        project = run.project or self._options.get("project") or "uncategorized"
        return {"entity": entity, "project": project}

    def _ask(
        self, query: str, run: RunPath, variables: dict[str, Any], read: Callable[[Any], _Answer]
    ) -> _Answer:
        answer = self._client.query(query, self._place_of(run) | variables)
        try:
            return read(answer)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RunUnreadable(f"W&B did not say what is in the run: {error!r}") from error
