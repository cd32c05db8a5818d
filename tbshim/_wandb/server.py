"""Asks W&B's server what a run holds, without starting the run."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import wandb

from tbshim._settings.defaults import server_lag
from tbshim._upload.protocols import (
    PAGE_ROWS,
    RunPath,
    RunUnreadable,
    ServerUnreachable,
    UploadStopped,
)
from tbshim._wandb import compat, sdk
from tbshim._wandb.options import ClientOptions

_PAGE_FILES = 500  # their names are part of the request
# wandb retries what it takes for a passing fault. These are for an error inside an answer.
_ATTEMPTS = 3
_RETRY_SECONDS = 0.5
_ROW_COUNT = """query RunRowCount($entity: String!, $project: String!, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { historyLineCount } } }"""
_ROWS = """query HistoryPage($entity: String!, $project: String!, $run: String!,
                  $minStep: Int64!, $maxStep: Int64!, $pageSize: Int!) {
  project(name: $project, entityName: $entity) {
    run(name: $run) { history(minStep: $minStep, maxStep: $maxStep, samples: $pageSize) } } }"""
_RUN = """query RunState($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { run(name: $name) { state config } } }"""
_FILES = """query RunFiles($entity: String!, $project: String!, $name: String!,
               $fileNames: [String], $fileLimit: Int) {
  project(name: $project, entityName: $entity) {
    run(name: $name) {
      files(names: $fileNames, first: $fileLimit) { edges { node { name sizeBytes } } } } } }"""

_Answer = TypeVar("_Answer")


class StateAndAxes(NamedTuple):
    """A run's state, in W&B's word, and the x-axis of each series that has one."""

    state: str
    axes: dict[str, str]


class WandbServer:
    """See `Server`. It connects at its first question. The `timeout` is wandb's by default."""

    def __init__(self, options: ClientOptions, timeout: int | None = None) -> None:
        self.max_lag = server_lag()
        self._timeout = timeout
        self._options = options
        self._api: wandb.Api | None = None
        self._lock = threading.Lock()

    def count_rows(self, run: RunPath) -> int | None:
        def read(answer: Any) -> int | None:
            if bucket := (answer["model"] or {}).get("bucket"):
                return int(bucket["historyLineCount"] or 0)
            return None

        return self._ask(_ROW_COUNT, run, {"name": run.run_id}, read)

    def read_state(self, run: RunPath) -> str:
        return self.state_and_axes(run).state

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

    def state_and_axes(self, run: RunPath) -> StateAndAxes:
        """Raises RunUnreadable."""

        def read(answer: Any) -> StateAndAxes:
            stored = answer["project"]["run"]
            wandbs_own = json.loads(stored["config"]).get("_wandb", {}).get("value", {})
            # wandb stores a definition by the numbers of its fields: a name, and an axis's place.
            definitions = wandbs_own.get("m", [])
            names = [definition.get("1") for definition in definitions]
            axes = {d["1"]: names[d["5"] - 1] for d in definitions if "1" in d and "5" in d}
            return StateAndAxes(stored["state"], axes)

        return self._ask(_RUN, run, {"name": run.run_id}, read)

    def default_entity(self) -> str | None:
        """Return the key's own user or team. Raises what wandb raises if the key is refused."""
        return self._open_api().default_entity

    def _ask(
        self,
        query: str,
        run: RunPath,
        variables: dict[str, Any],
        read: Callable[[Any], _Answer],
    ) -> _Answer:
        attempts = _ATTEMPTS
        while True:
            attempts -= 1
            try:
                api = self._open_api()
                entity = run.entity or api.default_entity
                place = {"entity": entity, "project": run.project or "uncategorized"}
                return read(compat.graphql(api, query, place | variables))
            except Exception as error:
                problem = f"W&B did not say what is in the run: {error}"
                if sdk.is_timeout(error):
                    raise ServerUnreachable(problem) from error
                if not attempts or isinstance(error, UploadStopped):
                    raise RunUnreadable(problem) from error
            time.sleep(_RETRY_SECONDS)

    def _open_api(self) -> wandb.Api:
        with self._lock:
            self._api = self._api or sdk.open_api(self._options, self._timeout)
            return self._api
