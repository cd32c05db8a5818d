"""W&B in memory: the `Access`, `Server`, `Client` and `Connection` of `_upload/client.py`."""

from dataclasses import dataclass, field

from tbshim._upload.client import RunDeleted, RunInfo, RunUnreadable


@dataclass
class MemoryRun:
    project: str | None
    labels: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    exit_code: int | None = None
    starts: int = 0

    @property
    def next_step(self):
        return self.rows[-1]["_step"] + 1 if self.rows else 0

    def points(self):
        """(name, x, value) for each value, with the x of the axis that its series has."""
        x_names = {"_step", "_timestamp", "global_step", *self.axes.values()}
        return [
            (name, row[self.axes.get(name, "global_step")], value)
            for row in self.rows
            for name, value in row.items()
            if name not in x_names
        ]


class MemoryWandb:
    """The server, and the access to it. Each of `faults` is raised in turn, by the method named."""

    project = entity = None

    def __init__(self):
        self.runs = {}
        self.deleted = set()
        self.faults = []
        self.is_readable = True
        self.server = self

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    def fail_if_due(self, method):
        if self.faults and self.faults[0][0] == method:
            raise self.faults.pop(0)[1]

    def is_offline(self):
        return False

    def client(self, reporter=None, scratch=None):
        return MemoryClient(self)

    def next_step(self, run):
        return self.runs[run.run_id].next_step if run.run_id in self.runs else None

    def read_rows(self, run, start, stop):
        return self.rows_of(self.runs[run.run_id], start, stop)

    def rows_of(self, run, start, stop):
        if not self.is_readable:
            raise RunUnreadable("the server does not say")
        return [row for row in run.rows if start <= row["_step"] < stop]

    def lacking_files(self, run, names):
        return []


class MemoryClient:
    """As with wandb, rows wait here until `upload` or the finish, and a fault loses them."""

    is_joined = False

    def __init__(self, wandb):
        self.in_flight = []
        self._wandb = wandb
        self._has_ended = False

    def upload(self, rows=None):
        """Let the oldest rows arrive; by default, all."""
        self._run.rows += self.in_flight[:rows]
        del self.in_flight[:rows]

    def is_disabled(self):
        return False

    def connect(self, request):
        self._wandb.fail_if_due("connect")
        if request.run_id in self._wandb.deleted:
            raise RunDeleted("W&B refused the run")
        run = self._run = self._wandb.runs.setdefault(request.run_id, MemoryRun(request.project))
        run.labels |= request.labels
        run.config |= request.config
        run.axes = {}  # a resume forgets them
        run.starts += 1
        self._next_step = run.next_step
        self.info = RunInfo(
            project=run.project,
            entity=request.entity,
            name=run.labels.get("name"),
            url=f"memory/runs/{request.run_id}",
            next_step=run.next_step,
        )
        return self

    def lowest_free_step(self):
        return 0

    def check(self):
        self._wandb.fail_if_due("check")

    def finish(self, exit_code, was_preempted):
        self._wandb.fail_if_due("finish")
        self.upload()
        self._run.exit_code = exit_code
        self._has_ended = True

    def has_ended_whole(self):
        return self._has_ended

    def disconnect(self, exit_code):
        self.in_flight = []

    def read_rows(self, start, stop):
        return self._wandb.rows_of(self._run, start, stop)

    def define_axes(self, axes):
        self._run.axes |= axes

    def define_metrics(self, definitions):
        self._run.axes |= {name: given["step_metric"] for name, given in definitions.items()}

    def log(self, rows):
        for row in rows:
            self._wandb.fail_if_due("log")
            assert row.number >= self._next_step, "wandb would drop this row"
            self._next_step = row.number + 1
            place = {"_step": row.number, "global_step": row.step, "_timestamp": row.walltime}
            self.in_flight.append(row.values | place)
            self._run.summary |= row.values
        return []

    def update_config(self, values, overwrite):
        self._run.config = self._run.config | values if overwrite else values | self._run.config

    def update_summary(self, values, overwrite):
        self._run.summary = self._run.summary | values if overwrite else values | self._run.summary

    def alert(self, title, text, level):
        self._run.alerts.append((title, text, level))
