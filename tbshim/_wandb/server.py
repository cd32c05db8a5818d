"""Asks W&B's server what a run holds, without starting the run."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import wandb

from tbshim._upload.client import RunPath, RunUnreadable
from tbshim._wandb import compat, sdk
from tbshim._wandb.options import ClientOptions

_PAGE_ROWS = 2000  # a few megabytes of typical rows
_PAGE_FILES = 500  # their names are part of the request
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


class WandbServer:
    """See `Server`. It connects at its first question."""

    def __init__(self, options: ClientOptions) -> None:
        self._options = options
        self._api: wandb.Api | None = None
        self._lock = threading.Lock()

    def next_step(self, run: RunPath) -> int | None:
        def read(answer: Any) -> int | None:
            bucket = (answer["model"] or {}).get("bucket")
            if not bucket:
                return None
            if tail := json.loads(bucket["historyTail"] or "[]"):
                return int(json.loads(tail[-1])["_step"]) + 1
            return 0

        return self._ask(_LAST_ROW, run, {"name": run.run_id}, read)

    def read_rows(self, run: RunPath, start: int, stop: int) -> Iterator[dict[str, Any]]:
        last = start - 1
        for row in self._read_range(run, start, stop):
            last = max(last, row["_step"])
            yield row
        if last < stop - 1:
            raise RunUnreadable("W&B does not show the run's last rows yet")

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

    def _read_range(self, run: RunPath, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """The server samples a range that has too many rows, so such a range is halved."""

        def read(answer: Any) -> list[dict[str, Any]]:
            rows = map(json.loads, answer["project"]["run"]["history"])
            return [row for row in rows if start <= row["_step"] < stop]

        variables = {"run": run.run_id, "minStep": start, "maxStep": stop, "pageSize": _PAGE_ROWS}
        page = self._ask(_ROWS, run, variables, read)
        if stop - start <= _PAGE_ROWS or len(page) < _PAGE_ROWS // 2:
            yield from page
            return
        median_step = sorted(row["_step"] for row in page)[len(page) // 2]  # steps may be far apart
        middle = max(median_step, start + _PAGE_ROWS)
        yield from self._read_range(run, start, middle)
        yield from self._read_range(run, middle, stop)

    def _ask(
        self, query: str, run: RunPath, variables: dict[str, Any], read: Callable[[Any], _Answer]
    ) -> _Answer:
        place = {"entity": run.entity, "project": run.project or "uncategorized"}
        try:
            with self._lock:
                api = self._api = self._api or sdk.open_api(self._options)
            return read(compat.graphql(api, query, place | variables))
        except Exception as error:
            raise RunUnreadable(f"W&B did not say what the run holds: {error}") from error
