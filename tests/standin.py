"""A stand-in for W&B's server, on loopback: enough for the real SDK in online mode."""

import gzip
import json
import re
import socket
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "team"


@dataclass
class StoredRun:
    project: str = ""
    fields: dict = field(default_factory=dict)
    raw_config: dict = field(default_factory=dict)
    streams: dict = field(default_factory=lambda: defaultdict(list))
    files: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    exit_code: int | None = None
    was_preempted: bool = False

    @property
    def rows(self):
        return [json.loads(line) for line in self.streams["wandb-history.jsonl"]]

    @property
    def summary(self):
        return json.loads((self.streams["wandb-summary.json"] or ["{}"])[-1])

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
        self.uploads_to_refuse = 0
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

    def answer(self, path, body):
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
            if path.endswith("/file_stream") and self.uploads_to_refuse:
                self.uploads_to_refuse -= 1
                return 401, {}
            if path.endswith("/file_stream"):
                return 200, self._file_stream(self.runs[path.split("/")[-2]], json.loads(body))
            if path.startswith("/upload/"):
                run_id, name = path.removeprefix("/upload/").split("/", 1)
                if self.loses_files:
                    return 500, {}
                self.runs[run_id].files[name] = body
                return 200, {}
            return 404, {}

    def _file_stream(self, run, request):
        for name, chunk in request.get("files", {}).items():
            run.streams[name][chunk["offset"] :] = chunk["content"]
        run.was_preempted |= bool(request.get("preempting"))
        if request.get("complete"):
            run.exit_code = request.get("exitcode")
        return {"exitcode": None, "limits": {}, "stopped": self.stop_requested}

    def _graphql(self, request):
        named = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
        operation = named[1] if named else "Viewer"  # older SDKs check a key with no name
        variables = request.get("variables") or {}
        if operation == "UpsertBucket" and variables.get("name") in self.deleted:
            return 410, {"errors": [{"message": "this run was deleted"}]}
        if self.graphql_errors.get(operation):
            self.graphql_errors[operation] -= 1
            return 200, {"errors": [{"message": "an internal error occurred"}]}
        resolve = getattr(self, f"_on_{operation}", lambda _: {})
        return 200, {"data": resolve(variables)}

    def _on_Viewer(self, _):
        viewer = {"id": "1", "entity": ENTITY, "username": "tester", "flags": "{}"}
        server = {"cliVersionInfo": {"max_cli_version": "1.0.0"}}
        return {"viewer": {**viewer, "teams": {"edges": []}}, "serverInfo": server}

    def _on_ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def _on_RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": self.stop_requested}}}

    def _on_UpsertBucket(self, variables):
        run_id = variables.get("name") or variables["id"]
        inserted = run_id not in self.runs
        run = self.runs.setdefault(run_id, StoredRun(variables.get("project") or "uncategorized"))
        run.fields.update({key: value for key, value in variables.items() if value is not None})
        if variables.get("config"):
            run.raw_config = json.loads(variables["config"])
        bucket = {
            "id": run_id,
            "name": run_id,
            "displayName": run.fields.get("displayName", run_id),
            "config": json.dumps(run.raw_config),
            "project": {"name": run.project, "entity": {"name": run.fields.get("entity", ENTITY)}},
            "historyLineCount": len(run.streams["wandb-history.jsonl"]),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def _on_RunResumeStatus(self, variables):
        run = self.runs.get(variables["name"])
        if run is None:
            return {"model": {"bucket": None}}
        history = run.streams["wandb-history.jsonl"]
        bucket = {
            "id": variables["name"],
            "name": variables["name"],
            "historyLineCount": len(history),
            "eventsLineCount": len(run.streams["wandb-events.jsonl"]),
            "logLineCount": len(run.streams["output.log"]),
            "historyTail": json.dumps(history[-1:]),
            "eventsTail": "[]",
            "config": json.dumps(run.raw_config),
            "summaryMetrics": json.dumps(run.summary),
            "wandbConfig": '{"t": {}}',
        }
        return {"model": {"bucket": bucket}}

    def _on_HistoryPage(self, variables):
        history = self.runs[variables["run"]].streams["wandb-history.jsonl"]
        steps = range(variables["minStep"], variables["maxStep"])
        rows = [line for line in history if json.loads(line)["_step"] in steps]
        every = -(-len(rows) // variables["pageSize"]) or 1  # W&B samples a long range
        return {"project": {"run": {"history": rows[::every]}}}

    def _on_RunFiles(self, variables):
        files = self.runs[variables["name"]].files
        nodes = [{"name": n, "sizeBytes": len(files.get(n, ""))} for n in variables["fileNames"]]
        return {"project": {"run": {"files": {"edges": [{"node": node} for node in nodes]}}}}

    def _on_RewindRun(self, variables):
        run = self.runs[variables["runName"]]
        history = run.streams["wandb-history.jsonl"]
        history[:] = [
            line for line in history if json.loads(line)["_step"] <= variables["metricValue"]
        ]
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
        status, reply = self.server.standin.answer(self.path, body)
        payload = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
