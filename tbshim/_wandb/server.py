"""Asks W&B's server what a run holds, without starting the run."""

import json
import threading
import urllib.parse
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import wandb

from tbshim._folder.journal.record_kinds import Definition
from tbshim._settings.defaults import server_lag
from tbshim._upload.protocols import (
    PAGE_ROWS,
    RunPath,
    RunUnreadable,
)
from tbshim._wandb.graphql import GraphqlClient, Wait, sleep
from tbshim._wandb.options import ClientOptions, base_url_of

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

    def lacking_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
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

    def make_room_for_run(self) -> None:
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
