"""Log folders in object stores, against emulators of S3 and GCS on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from manual import commands, follow, section
from readback import losses, points, wait_until

NOWHERE = "127.0.0.1:9"
TRAIN = """
    writer = SummaryWriter(sys.argv[1], flush_secs=0.2, config=WandBConfig(mode=sys.argv[2]))
    for start in range(int(sys.argv[3]), int(sys.argv[4]), 10):
        train(writer, range(start, start + 10))
        writer.add_scalars("pair", {"a": start}, start + 9), writer.flush_all()
        pause()
"""
READ_BACK = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload().Scalars("loss")
print(json.dumps([["loss", event.step, event.value] for event in events]))
"""


class Store:
    def __init__(self, scheme):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.scheme, self.endpoint = scheme, f"http://127.0.0.1:{self.port}"
        self.url = f"{scheme}://bucket{self.port}/runs/gpt"
        if scheme == "gs":
            from gcp_storage_emulator.server import create_server

            bucket = f"bucket{self.port}"
            self._server = create_server("127.0.0.1", self.port, True, default_bucket=bucket)

    def start(self):
        if self.scheme == "s3":
            from moto.server import ThreadedMotoServer

            self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        else:
            self._server._api = type(self._server._api)(
                "127.0.0.1", self.port, self._server._storage
            )
        self._server.start()

    def stop(self):
        self._server.stop()

    @property
    def files(self):
        import fsspec

        return fsspec.filesystem(self.scheme, skip_instance_cache=True)

    def names(self):
        return [key.rpartition("/")[2] for key in self.files.find(self.url)]


@pytest.fixture(params=["s3", "gs"])
def store(request, monkeypatch):
    store = Store(request.param)
    environment = {"AWS_ENDPOINT_URL": store.endpoint, "S3_ENDPOINT": store.endpoint}
    environment |= {"AWS_ACCESS_KEY_ID": "madeup", "AWS_SECRET_ACCESS_KEY": "madeup"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    environment |= {"STORAGE_EMULATOR_HOST": store.endpoint, "NO_GCE_CHECK": "true"}
    environment |= {"GCE_METADATA_HOST": NOWHERE, "GCE_METADATA_IP": NOWHERE, "DO_NOT_TRACK": "1"}
    environment |= {"FSSPEC_GS_TOKEN": "anon", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    store.start()
    if store.scheme == "s3":
        store.files.mkdir(f"bucket{store.port}")
    yield store
    store.stop()


@pytest.fixture
def on_node(monkeypatch, tmp_path):
    return lambda name: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))


def status(spawn, url, exit_code):
    runs = json.loads(spawn("-m", "tbshim", "status", "--json", url).ends(exit_code).stdout)["runs"]
    return [(run["folder"], run["state"], run["points"], run["missing"]) for run in runs]


def in_wandb(server):
    return [point for point in points(server.run.rows) if point[0] == "loss"]


@pytest.mark.frameworks
def test_an_event_file_keeps_a_last_byte_that_looks_like_a_line_end(store, spawn):
    contents = [b"checksum\r", b"checksum\n", b"checksum\r\n"]
    source = f"""
from tbshim._folder.log_folder import open_folder
folder = open_folder({store.url!r})
folder.path.mkdir(parents=True, exist_ok=True)
for number, content in enumerate({contents!r}):
    path = folder.path / f"events.out.tfevents.{{number}}"
    path.write_bytes(content)
    folder.upload([path])
"""
    spawn("-c", source).ends()
    assert [store.files.cat_file(key) for key in store.files.find(store.url)] == contents


@pytest.mark.frameworks
def test_an_outage_a_kill_and_a_restart_on_another_node(store, program, spawn, server, on_node):
    def event_files():
        return len([name for name in store.names() if "tfevents" in name])

    on_node("first")
    job = program(TRAIN, store.url, "online", 0, 40).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 10)
    wait_until(lambda: event_files() == 3)  # without a flush, and one is of `add_scalars`
    store.stop()
    job.resume().wait_paused()
    wait_until(lambda: len(server.run.rows) == 20)
    store.start()
    wait_until(lambda: event_files() == 5)
    server.set_fault(500)
    job.resume().wait_paused()
    wait_until(lambda: event_files() == 7)
    job.kill()
    server.set_fault(None)

    on_node("second")
    program(TRAIN, store.url, "online", 30, 40).wait_paused().resume().ends()
    assert in_wandb(server) == losses(range(40))
    assert list(map(tuple, json.loads(spawn("-c", READ_BACK, store.url).ends().stdout))) == losses(
        range(40)
    )
    assert status(spawn, store.url, 0) == [(store.url, "finished", 44, 0)]


@pytest.mark.frameworks
def test_sync_and_status_take_a_url(store, program, spawn, sync, server, on_node):
    on_node("compute")
    program(TRAIN, store.url, "disabled", 0, 10).wait_paused().resume().ends()
    root, before = store.url.rpartition("/")[0], store.names()
    assert status(spawn, root, 1) == [(store.url, "never sent", 11, 11)]
    assert store.names() == before
    on_node("login")
    recipe = commands(section("clusters.md", "S3 and GCS"))
    follow([line.replace("s3://bucket/runs", root) for line in recipe])
    on_node("laptop")
    sync(root + "/").ends()
    assert (in_wandb(server), server.run.fields["displayName"]) == (losses(range(10)), "gpt")

    store.files.rm(store.files.find(store.url))
    assert sync(root).ends(1).warned("no event files")


def test_a_missing_extra_is_named(server, spawn, program):
    absent = "import sys; sys.modules['s3fs'] = None; import tbshim.__main__ as m; m.main()"
    assert spawn("-c", absent, "sync", "s3://bucket/runs").ends(1).warned("pip install '.[s3]'")
    done = program(
        "sys.modules['s3fs'] = None; train(SummaryWriter('s3://bucket/runs'), [0])"
    ).ends()
    assert len(done.warned("s3:// needs tbshim's s3 extra")) == 1
    assert points(server.run.rows) == losses([0])


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b'{"error": {"code": 403, "message": "no permission"}}'
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET


@pytest.mark.frameworks
def test_a_store_that_refuses_us_does_not_stop_wandb(store, program, server, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Forbidding) as forbidding:
        threading.Thread(target=forbidding.serve_forever, daemon=True).start()
        with monkeypatch.context() as job:
            job.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{forbidding.server_port}")
            job.delenv("AWS_ACCESS_KEY_ID"), job.delenv("AWS_SECRET_ACCESS_KEY")
            done = program("train(SummaryWriter(sys.argv[1]), [0])", store.url).ends()
        forbidding.shutdown()
    assert len(done.warned("Forbidden" if store.scheme == "gs" else "NoCredentialsError")) == 1
    assert (points(server.run.rows), server.run.exit_code) == (losses([0]), 0)
