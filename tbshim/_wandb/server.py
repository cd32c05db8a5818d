"""Asks W&B's GraphQL server what a run holds, within the rate limit.

The queries do not go through wandb-core, which hides the headers that say how long to wait.
"""

import contextlib
import json
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from email.message import Message
from http import HTTPStatus
from http.client import HTTPException
from operator import itemgetter
from typing import Any

import wandb

from tbshim._base.version import VERSION
from tbshim._folder.record_kinds import Definition
from tbshim._runs.protocols import PAGE_ROWS, RateLimited, RunPath, RunUnreadable, ServerUnreachable
from tbshim._settings.defaults import server_lag
from tbshim._wandb.options import ClientOptions, authorization, base_url_of

_TIMEOUT_SECONDS = 19  # as in wandb
_FIRST_RETRY_SECONDS = 0.5
_MAX_ATTEMPTS = 3  # if the server answers with an error; an outage is retried until the timeout
_DEFAULT_RESET_SECONDS = 15  # for a 429 that names no time; W&B's limits are per minute
_PAGE_FILES = 500  # their names are part of the request
# wandb stores a metric definition by the numbers of its fields. These are its kinds of summary.
_SUMMARIES = {1: "min", 2: "max", 3: "mean", 5: "last", 6: "none", 8: "first"}
_NO_DATA = "W&B did not say what is in the run"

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

# Waits for a number of seconds and returns True, or returns False if there is no time for that.
Wait = Callable[[float], bool]


def sleep(seconds: float) -> bool:
    """Sleep and return True. This is the `Wait` of a caller with no deadline."""
    time.sleep(seconds)
    return True


class RateLimit:
    """Counts the requests that W&B allows until its limit is reset. Any thread may call it."""

    def __init__(self, wait: Wait) -> None:
        self._wait = wait
        self._lock = threading.Lock()
        self._remaining = 0.0
        self._reset_at = 0.0

    def acquire(self, requests: int) -> None:
        """Wait until this many requests may be made. Raises RateLimited if `wait` refuses."""
        while True:
            with self._lock:
                seconds = self._reset_at - time.monotonic()
                if seconds <= 0 or self._remaining >= requests:
                    self._remaining -= requests
                    return
            if not self._wait(seconds):
                raise RateLimited(f"W&B's rate limit allows no request for {seconds:.0f} s")

    def update(self, headers: Message) -> None:
        """Read the limit from the headers of a successful response."""
        remaining = _number_in(headers, "RateLimit-Remaining")
        seconds = _number_in(headers, "RateLimit-Reset")
        if remaining is None or seconds is None:
            return
        with self._lock:
            reset_at = time.monotonic() + seconds
            if time.monotonic() < self._reset_at:  # the server may not have seen all our requests
                remaining = min(remaining, self._remaining)
                reset_at = min(reset_at, self._reset_at)
            self._remaining, self._reset_at = remaining, reset_at

    def block(self, headers: Message) -> None:
        """Allow no request for as long as the headers of a 429 response say."""
        times = [_number_in(headers, name) for name in ("RateLimit-Reset", "Retry-After")]
        seconds = max((t for t in times if t is not None), default=_DEFAULT_RESET_SECONDS)
        with self._lock:
            self._remaining, self._reset_at = 0, time.monotonic() + max(1, seconds)


class WandbServer:
    """The `Server` that sends GraphQL queries to W&B. Most methods are documented there."""

    def __init__(
        self, options: ClientOptions, timeout: float = _TIMEOUT_SECONDS, wait: Wait = sleep
    ) -> None:
        self.max_lag = server_lag()
        self._options = options
        self._timeout = timeout
        self._opener = _url_opener(options)
        self.rate_limit = RateLimit(wait)
        self._default_entity: str | None = None
        self._entity_lock = threading.Lock()

    def count_rows(self, run: RunPath) -> int | None:
        with self._answer(_ROW_COUNT, run, name=run.run_id) as data:
            bucket = (data["model"] or {}).get("bucket")
            return int(bucket["historyLineCount"] or 0) if bucket else None

    def read_state(self, run: RunPath) -> str:
        with self._answer(_RUN, run, name=run.run_id) as data:
            return str(data["project"]["run"]["state"])

    def url_of(self, run: RunPath) -> str:
        app_url = wandb.Settings(base_url=base_url_of(self._options)).app_url
        entity, project = self._entity_and_project(run).values()
        return f"{app_url}/{urllib.parse.quote(f'{entity}/{project}/runs/{run.run_id}')}"

    def add_tag(self, run: RunPath, tag: str) -> None:
        with self._answer(_TAGS, run, name=run.run_id) as data:
            stored = data["project"]["run"]
            if tag not in (tags := stored["tags"] or []):
                self._query(_SET_TAGS, {"id": stored["id"], "tags": [*tags, tag]})

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        page = {"run": run.run_id, "minStep": start, "maxStep": stop, "pageSize": PAGE_ROWS}
        with self._answer(_ROWS, run, **page) as data:
            rows = map(json.loads, data["project"]["run"]["history"])
            return sorted((r for r in rows if start <= r["_step"] < stop), key=itemgetter("_step"))

    def missing_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        missing: list[str] = []
        for start in range(0, len(names), _PAGE_FILES):
            page = names[start : start + _PAGE_FILES]
            variables = {"name": run.run_id, "fileNames": page, "fileLimit": len(page)}
            with self._answer(_FILES, run, **variables) as data:
                files = [edge["node"] for edge in data["project"]["run"]["files"]["edges"]]
                uploaded = {file["name"] for file in files if file["sizeBytes"]}
            if uploaded.issuperset(page):  # files upload in order, so the older ones are there too
                break
            missing += [name for name in page if name not in uploaded]
        return missing

    def read_definitions(self, run: RunPath) -> dict[str, Definition]:
        """Return the arguments of the run's `define_metric` calls, by metric name."""
        with self._answer(_RUN, run, name=run.run_id) as data:
            config = json.loads(data["project"]["run"]["config"])
            stored = config.get("_wandb", {}).get("value", {}).get("m", [])
            names = [fields.get("1") or fields["2"] for fields in stored]
            definitions: dict[str, Definition] = {}
            for name, fields in zip(names, stored, strict=True):
                summaries = [_SUMMARIES[n] for n in fields.get("7", ()) if n in _SUMMARIES]
                definitions[name] = {
                    "step_metric": names[fields["5"] - 1] if "5" in fields else None,
                    "step_sync": 1 in fields.get("6", ()),
                    "hidden": 2 in fields.get("6", ()),
                    "summary": ",".join(summaries) or None,
                }
            return definitions

    def default_entity(self) -> str | None:
        """Return the API key's own user or team. Raises RunUnreadable if the key is refused."""
        with self._entity_lock:
            if self._default_entity is None:
                viewer = (self._query(_ENTITY, {}) or {}).get("viewer")
                self._default_entity = (viewer or {}).get("entity")
            return self._default_entity

    def _entity_and_project(self, run: RunPath) -> dict[str, str | None]:
        entity = run.entity or self._options.get("entity") or self.default_entity()
        project = run.project or self._options.get("project") or "uncategorized"
        return {"entity": entity, "project": project}

    @contextlib.contextmanager
    def _answer(self, query: str, path: RunPath, /, **variables: Any) -> Iterator[Any]:
        """Yield the data of a query about a run. Data of the wrong shape raises RunUnreadable."""
        data = self._query(query, self._entity_and_project(path) | variables)
        try:
            yield data
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RunUnreadable(f"{_NO_DATA}: {error!r}") from error

    def _query(self, query: str, variables: dict[str, Any]) -> Any:
        """Send a query, with retries, and return its data. Raises RunUnreadable or a subclass."""
        body = json.dumps({"query": query, "variables": variables}).encode()
        attempts = 0
        seconds_left = self._timeout
        while True:
            self.rate_limit.acquire(1)
            started_at = time.monotonic()
            try:
                return self._post(body, seconds_left)
            except RateLimited:
                continue
            except RunUnreadable as error:
                pause = _FIRST_RETRY_SECONDS * 2**attempts
                attempts += 1
                seconds_left -= time.monotonic() - started_at + pause
                is_outage = isinstance(error, ServerUnreachable)
                if seconds_left <= 0 or (attempts >= _MAX_ATTEMPTS and not is_outage):
                    raise
            time.sleep(pause)

    def _post(self, body: bytes, timeout: float) -> Any:
        """Send one request, and return the data of its response."""
        headers = {"Content-Type": "application/json", "User-Agent": f"tbshim/{VERSION}"}
        headers |= self._options.get("x_extra_http_headers") or {}
        try:
            request = urllib.request.Request(f"{base_url_of(self._options)}/graphql", body)
            for name, value in (headers | {"Authorization": authorization(self._options)}).items():
                request.add_unredirected_header(name, value)
            with self._opener.open(request, timeout=timeout) as response:
                self.rate_limit.update(response.headers)
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                self.rate_limit.block(error.headers)
                raise RateLimited from error
            if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise ServerUnreachable(f"the server does not answer: {error}") from error
            raise RunUnreadable(f"{_NO_DATA}: {error}") from error
        except (OSError, HTTPException) as error:
            raise ServerUnreachable(f"the server does not answer: {error}") from error
        except Exception as error:  # for example, there is no key, or the answer is HTML
            raise RunUnreadable(f"{_NO_DATA}: {error}") from error
        if not isinstance(answer, dict) or answer.get("errors"):
            raise RunUnreadable(f"{_NO_DATA}: {answer!s:.300}")
        return answer.get("data")


def _url_opener(options: ClientOptions) -> urllib.request.OpenerDirector:
    """Return an opener that follows wandb's settings for proxies and certificates."""
    proxies = urllib.request.getproxies() | (options.get("x_proxies") or {})
    proxies |= {s: proxy for s in ("http", "https") if (proxy := options.get(f"{s}_proxy"))}
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler(proxies)]
    if options.get("insecure_disable_ssl"):
        context = ssl.create_default_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        handlers.append(urllib.request.HTTPSHandler(context=context))
    return urllib.request.build_opener(*handlers)


def _number_in(headers: Message, name: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(headers.get(name, ""))
    return None
