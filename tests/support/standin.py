"""A stand-in for W&B's server, on loopback: enough for the real SDK in online mode.

It is as awkward as wandb's source says the real one is. Every query shows a row `lag` seconds after
its upload, and the history's tail lags further. History comes back sampled, with nested values
flattened.
"""

import functools
import gzip
import json
import math
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

ENTITY = "team"
HISTORY = "wandb-history.jsonl"
SUMMARY = "wandb-summary.json"
FEATURES = ["FILESTREAM_GZIP", "FILESTREAM_SUMMARY_DELTA", "LARGE_FILENAMES", "CLIENT_IDS"]


@functools.lru_cache(maxsize=100_000)  # each page of a history would parse all its rows again
def step_of(line):
    return json.loads(line)["_step"]


def flattened(values, prefix=""):
    flat = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


@dataclass
class StoredRun:
    project: str = ""
    fields: dict = field(default_factory=dict)
    raw_config: dict = field(default_factory=dict)
    streams: dict = field(default_factory=lambda: defaultdict(list))
    received: list = field(default_factory=list)  # every row, even one that was overwritten later
    arrivals: list = field(default_factory=list)  # when each upload came, and its number of rows
    files: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    exit_code: int | None = None
    is_running: bool = False
    was_preempted: bool = False

    @property
    def rows(self):
        return [json.loads(line) for line in self.streams[HISTORY]]

    @property
    def summary(self):
        return json.loads((self.streams[SUMMARY] or ["{}"])[-1])

    @property
    def axes(self):
        """The x-axis that each defined name or glob has."""
        defined = self.raw_config["_wandb"]["value"]["m"]
        names = [metric.get("1") or metric["2"] for metric in defined]
        return {n: names[m["5"] - 1] for n, m in zip(names, defined, strict=True) if "5" in m}

    @property
    def config(self):
        return {key: item["value"] for key, item in self.raw_config.items() if key != "_wandb"}


class StandIn:
    """Set `fault` to None, "hang" or an HTTP status; `stop()` and `start()` take it down and up."""

    def __init__(self):
        self.runs = {}
        self.bodies = []
        self.fault = None
        self.faults_served = 0
        self.uploads_to_refuse = 0  # with a 401
        self.upload_fault = None  # a status for every upload, while queries still work
        self.rows_fault = None  # a status for every upload that holds rows
        self.refused_text = None  # an upload of rows that hold it gets a 400, every time
        self.stores_rows = True  # if not, uploads still succeed
        self.conflicts = 0  # how many starts of a run get a 409 that is not about a deletion
        self.lag = 0.3
        self.can_rewind = True
        self.keeps_sources = True
        self.pages = []  # the range of steps of each
        self.tail_share = 0.7  # how much of a run the cache has, from which a resume reads
        self.history_share = 1  # the same, for the rows that can be read back
        self.operations = Counter()
        self.requests = []  # the target and the headers of each
        self.rate_limit = None  # (GraphQL requests, seconds)
        self.names_limit_only_in_429 = False
        self.limited = 0  # how many have got a 429
        self._period = (0, 0)  # when the limit is reset, and the requests so far
        self.graphql_errors = {}  # by operation: how many times to answer it with an error
        self.loses_files = False
        self.deleted = set()
        self.rewinds = 0
        self.sweep_commands = []
        self.stop_requested = False
        self._changed = threading.Condition()
        self._connections = set()
        self._port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._http.standin = self
        self._http.handle_error = lambda *_: None  # clients get killed mid-request on purpose
        self._port = self._http.server_address[1]
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        self.set_fault(None)

    def set_fault(self, fault):
        with self._changed:
            self.fault = fault
            self._changed.notify_all()

    def count_request(self):
        """Return whether a GraphQL request is past the limit, and the rate limit headers."""
        with self._changed:
            most, seconds = self.rate_limit
            reset_at, requests = self._period
            if (now := time.monotonic()) >= reset_at:
                reset_at, requests = now + seconds, 0
            self._period = reset_at, requests + 1
            self.limited += requests >= most
        headers = {
            "RateLimit-Remaining": max(0, most - requests - 1),
            "RateLimit-Reset": math.ceil(reset_at - now),
        }
        return (
            requests >= most,
            headers if requests >= most or not self.names_limit_only_in_429 else {},
        )

    def answer(self, path, body, is_shared=False):
        with self._changed:
            self.bodies.append(body)
            self.faults_served += self.fault is not None
            if self.fault == "hang":
                self._changed.wait_for(lambda: self.fault != "hang")
                return 500, {}
            if self.fault:
                return self.fault, {"errors": [{"message": "the stand-in was told to fail"}]}
            if path == "/graphql":
                return self._graphql(json.loads(body))
            if path == "/oidc/token":
                return 200, {"access_token": "made-up-access", "expires_in": 3600}
            if path.endswith("/file_stream"):
                request = json.loads(body)
                if is_shared and (rows := request.get("files", {}).get(HISTORY)):
                    # Each of its writers counts its own offsets, so the server can only append.
                    rows["offset"] = len(self.runs[path.split("/")[-2]].streams[HISTORY])
                if refusal := self._refusal_of(request):
                    return refusal, {"error": "the stand-in refuses this upload"}
                return 200, self._file_stream(self.runs[path.split("/")[-2]], request)
            if path.startswith("/upload/"):
                run_id, name = path.removeprefix("/upload/").split("/", 1)
                if self.loses_files:
                    return 500, {}
                self.runs[run_id].files[name] = body
                return 200, {}
            return 404, {}

    def _refusal_of(self, request):
        if self.uploads_to_refuse:
            self.uploads_to_refuse -= 1
            return 401
        lines = request.get("files", {}).get(HISTORY, {}).get("content", [])
        if self.refused_text and any(self.refused_text in line for line in lines):
            return 400
        return self.rows_fault if lines and self.rows_fault else self.upload_fault

    def _file_stream(self, run, request):
        files = request.get("files", {})
        if not self.stores_rows:
            files = {}
        # The server puts each row's values in the summary, so a delta holds only what differs.
        summary = run.summary
        for line in files.get(HISTORY, {}).get("content", []):
            summary |= json.loads(line)
        for line in files.pop(SUMMARY, {}).get("content", []):
            if not request.get("summary_delta"):
                summary = {}
            summary |= json.loads(line)
        run.streams[SUMMARY] = [json.dumps(summary)]
        if lines := files.get(HISTORY, {}).get("content"):
            run.received += lines
            run.arrivals.append((time.monotonic(), len(lines)))
        for name, chunk in files.items():  # nobody knows whether the real one overwrites
            run.streams[name][chunk["offset"] :] = chunk["content"]
        run.was_preempted |= bool(request.get("preempting"))
        if request.get("complete"):
            run.exit_code, run.is_running = request.get("exitcode"), False
        return {"exitcode": None, "limits": {}, "stopped": self.stop_requested}

    def count_shown(self, run):
        since = time.monotonic() - self.lag
        late = takewhile(lambda arrival: arrival[0] > since, reversed(run.arrivals))
        return max(0, len(run.streams[HISTORY]) - sum(rows for _, rows in late))

    def _graphql(self, request):
        named = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
        operation = named[1] if named else "Viewer"  # older SDKs check a key with no name
        variables = request.get("variables") or {}
        self.operations[operation] += 1
        if operation == "UpsertBucket" and variables.get("name") in self.deleted:
            message = f"run {variables['name']} was previously created and deleted; try a new id"
            return 409, {"errors": [{"message": message}]}
        if operation == "UpsertBucket" and self.conflicts:
            self.conflicts -= 1
            return 409, {"errors": [{"message": "Duplicate entry for key 'PRIMARY'"}]}
        if operation == "RewindRun" and not self.can_rewind:
            return 400, {"errors": [{"message": 'Cannot query field "rewindRun" on "Mutation"'}]}
        if "$entity: String!" in request["query"] and variables.get("entity") is None:
            return 400, {"errors": [{"message": 'Variable "entity" has invalid value null'}]}
        if self.graphql_errors.get(operation):
            self.graphql_errors[operation] -= 1
            return 200, {"errors": [{"message": "an internal error occurred"}]}
        resolve = getattr(self, f"_on_{operation}", lambda _: {})
        return 200, {"data": resolve(variables)}

    def _on_Viewer(self, _):
        viewer = {"id": "1", "entity": ENTITY, "username": "tester", "flags": "{}"}
        server = {"cliVersionInfo": {"max_cli_version": "1.0.0"}}
        return {"viewer": {**viewer, "teams": {"edges": []}}, "serverInfo": server}

    def _on_GetDefaultEntity(self, _):
        return {"viewer": {"id": "1", "entity": ENTITY}}

    def _on_ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": [{"name": n, "isEnabled": True} for n in FEATURES]}}

    def _on_ProjectAcceptsSummaryDelta(self, _):
        return {"project": {"acceptsSummaryDelta": True}}

    def _on_RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": self.stop_requested}}}

    def _on_UpsertBucket(self, variables):
        run_id = variables.get("name") or variables["id"]
        inserted = run_id not in self.runs
        run = self.runs.setdefault(run_id, StoredRun(variables.get("project") or "uncategorized"))
        run.is_running = True
        run.fields.update({key: value for key, value in variables.items() if value is not None})
        if variables.get("config"):
            run.raw_config = json.loads(variables["config"])
        bucket = {
            "id": run_id,
            "name": run_id,
            "displayName": run.fields.get("displayName", run_id),
            "config": json.dumps(run.raw_config),
            "project": {"name": run.project, "entity": {"name": run.fields.get("entity", ENTITY)}},
            "historyLineCount": self.count_shown(run),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def _on_RunResumeStatus(self, variables):
        run = self.runs.get(variables["name"])
        if run is None:
            return {"model": {"bucket": None}}
        history, count = run.streams[HISTORY], self.count_shown(run)
        cached = int(count * self.tail_share)
        tail = history[cached - 1 : cached]
        summary = {name: value for name, value in run.summary.items() if name != "_step"}
        if tail and "_step" in json.loads(tail[0]):  # a shared run has none
            summary["_step"] = json.loads(tail[0])["_step"]
        bucket = {
            "id": variables["name"],
            "name": variables["name"],
            "historyLineCount": count,
            "eventsLineCount": len(run.streams["wandb-events.jsonl"]),
            "logLineCount": len(run.streams["output.log"]),
            "historyTail": json.dumps(tail),
            "eventsTail": "[]",
            "config": json.dumps(run.raw_config),
            "summaryMetrics": json.dumps(summary),
            "wandbConfig": '{"t": {}}',
        }
        return {"model": {"bucket": bucket}}

    def _on_RunRowCount(self, variables):
        if (run := self.runs.get(variables["name"])) and variables["name"] not in self.deleted:
            return {"model": {"bucket": {"historyLineCount": self.count_shown(run)}}}
        return {"model": {"bucket": None}}

    def _on_RunState(self, variables):
        run = self.runs[variables["name"]]
        state = "running" if run.is_running else "failed" if run.exit_code else "finished"
        return {"project": {"run": {"state": state, "config": json.dumps(run.raw_config)}}}

    def _on_RunTags(self, variables):
        tags = self.runs[variables["name"]].fields.get("tags", [])
        return {"project": {"run": {"id": variables["name"], "tags": tags}}}

    def _on_SetRunTags(self, variables):
        self.runs[variables["id"]].fields["tags"] = variables["tags"]
        return {"upsertBucket": {"bucket": {"id": variables["id"]}}}

    def _on_HistoryPage(self, variables):
        self.pages.append(steps := range(variables["minStep"], variables["maxStep"]))
        run = self.runs[variables["run"]]
        readable = int(self.count_shown(run) * self.history_share)
        lines = self.lines_in(run.streams[HISTORY], readable, steps)
        every = -(-len(lines) // variables["pageSize"]) or 1
        rows = [flattened(json.loads(line)) for line in lines[::every]]
        for row in rows if not self.keeps_sources else ():
            row.pop("_tbshim", None)
        return {"project": {"run": {"history": list(map(json.dumps, rows))}}}

    def lines_in(self, history, readable, steps):
        return [line for line in history[:readable] if step_of(line) in steps]

    def _on_RunFiles(self, variables):
        files = self.runs[variables["name"]].files
        nodes = [{"name": n, "sizeBytes": len(files.get(n, ""))} for n in variables["fileNames"]]
        return {"project": {"run": {"files": {"edges": [{"node": node} for node in nodes]}}}}

    def _on_RewindRun(self, variables):
        run = self.runs[variables["runName"]]
        history = run.streams[HISTORY]
        history[:] = [line for line in history if step_of(line) <= variables["metricValue"]]
        run.arrivals.clear()
        self.rewinds += 1
        bucket = self._on_UpsertBucket({"name": variables["runName"]})["upsertBucket"]["bucket"]
        return {"rewindRun": {"rewoundRun": bucket}}

    def _on_CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _on_AgentHeartbeat(self, _):
        commands = self.sweep_commands[:1]
        del self.sweep_commands[:1]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    _on_Heartbeat = _on_AgentHeartbeat

    def _on_CreateRunFiles(self, variables):
        run_id = variables["run"]
        files = [
            {"name": name, "uploadUrl": f"{self.url}/upload/{run_id}/{name}"}
            for name in variables["files"]
        ]
        return {"createRunFiles": {"runID": run_id, "uploadHeaders": [], "files": files}}

    def _on_ArtifactType(self, _):
        return {"project": None}

    def _on_CreateArtifact(self, variables):
        # "Committed" tells the client that the server has these files already.
        artifact = {"id": variables["input"]["clientID"], "state": "COMMITTED"}
        return {"createArtifact": {"artifact": {**artifact, "artifactSequence": {}}}}

    def _on_NotifyScriptableRunAlert(self, variables):
        self.runs[variables["runName"]].alerts.append(variables)
        return {"notifyScriptableRunAlert": {"success": True}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        connections = self.server.standin._connections
        connections.add(self.connection)
        try:
            super().handle()
        finally:
            connections.discard(self.connection)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        shared = [True] if self.headers.get("X-WANDB-USE-ASYNC-FILESTREAM") else []
        standin = self.server.standin
        standin.requests.append((self.path, self.headers))
        path = re.sub("^http://[^/]*", "", self.path)  # it also serves as its own proxy
        is_limited, headers = False, {}
        if standin.rate_limit and path == "/graphql":
            is_limited, headers = standin.count_request()
        status, reply = (429, {}) if is_limited else standin.answer(path, body, *shared)
        payload = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
