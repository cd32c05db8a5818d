"""Asks W&B's server what a run holds, without starting the run."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import wandb

from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._replica.identity import Identity
from tbshim._replica.link import Unreadable
from tbshim._wandb import sdk

_PAGE_ROWS = 2000
_PAGE_FILES = 500
_LAST_ROW = """query RunResumeStatus($entity: String, $project: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { historyTail } } }"""
_ROWS = """query HistoryPage($entity: String, $project: String!, $run: String!,
                  $minStep: Int64!, $maxStep: Int64!, $pageSize: Int!) {
  project(name: $project, entityName: $entity) {
    run(name: $run) { history(minStep: $minStep, maxStep: $maxStep, samples: $pageSize) } } }"""
_FILES = """query RunFiles($entity: String, $project: String!, $name: String!,
               $fileNames: [String], $fileLimit: Int) {
  project(name: $project, entityName: $entity) {
    run(name: $name) {
      files(names: $fileNames, first: $fileLimit) { edges { node { name sizeBytes } } } } } }"""

_Answer = TypeVar("_Answer")


class Server:
    """Every method raises Unreadable if it gets no answer that it understands."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._api = functools.cache(lambda: sdk.api(options))
        self._connecting = threading.Lock()

    def next_step(self, run: Identity) -> int | None:
        """None if the server has no such run."""

        def read(answer: Any) -> int | None:
            if bucket := (answer["model"] or {}).get("bucket"):
                tail = json.loads(bucket["historyTail"] or "[]")
                return int(json.loads(tail[-1])["_step"]) + 1 if tail else 0
            return None

        return self._ask(_LAST_ROW, run, {"name": run.wandb_id}, read)

    def rows(self, run: Identity, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """The rows in a range of steps, whose last step is known to have one."""
        last = start - 1
        for row in self._rows(run, start, stop):
            last = max(last, row["_step"])
            yield row
        if last < stop - 1:
            raise Unreadable("W&B does not show the run's last rows yet")

    def lacking_files(self, run: Identity, names: Sequence[str]) -> list[str]:
        """`names` are newest first. Files go up in order, so a page that is all there ends it."""

        def read(answer: Any) -> set[str]:
            files = [edge["node"] for edge in answer["project"]["run"]["files"]["edges"]]
            return {file["name"] for file in files if file["sizeBytes"]}

        lacking: list[str] = []
        for start in range(0, len(names), _PAGE_FILES):
            page = names[start : start + _PAGE_FILES]
            asked = {"name": run.wandb_id, "fileNames": page, "fileLimit": len(page)}
            held = self._ask(_FILES, run, asked, read)
            if held.issuperset(page):
                break
            lacking += [name for name in page if name not in held]
        return lacking

    def _rows(self, run: Identity, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """The server samples a range that has too many rows. Steps may be far apart."""

        def read(answer: Any) -> list[tuple[int, dict[str, Any]]]:
            rows = map(json.loads, answer["project"]["run"]["history"])
            return [(row["_step"], row) for row in rows]

        asked = {"run": run.wandb_id, "minStep": start, "maxStep": stop, "pageSize": _PAGE_ROWS}
        page = [item for item in self._ask(_ROWS, run, asked, read) if start <= item[0] < stop]
        if stop - start <= _PAGE_ROWS or len(page) < _PAGE_ROWS // 2:
            yield from (row for _, row in page)
        else:
            middle = max(sorted(step for step, _ in page)[len(page) // 2], start + _PAGE_ROWS)
            yield from self._rows(run, start, middle)
            yield from self._rows(run, middle, stop)

    def _ask(
        self,
        query: str,
        run: Identity,
        variables: Mapping[str, Any],
        read: Callable[[Any], _Answer],
    ) -> _Answer:
        place = {"entity": run.entity, "project": run.project or "uncategorized"}
        try:
            with self._connecting:
                api: wandb.Api = self._api()
            return read(api._service_api.execute_graphql(query, {**place, **variables}))
        except Exception as error:
            raise Unreadable(f"W&B did not say what the run holds: {error}") from error


def server_for(cfg: WandBConfig, scratch: str) -> Server:
    """For a process that only asks, and is to leave nothing behind."""
    os.environ.update(WANDB_CACHE_DIR=scratch, WANDB_SILENT="true", WANDB_MODE="online")
    return Server(sdk.options_for(cfg, Reporter()))
