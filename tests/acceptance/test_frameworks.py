"""Real frameworks, unedited, under `tbshim run`."""

import json
from pathlib import Path

import pytest
from numpy import float32
from readback import event_files, losses, named, offline_run, points, scalars

pytestmark = pytest.mark.frameworks

SCRIPT = {
    "transformers": """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

tokens = torch.randint(50, (32, 8))
data = [{"input_ids": row, "labels": row} for row in tokens]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "logs", max_steps=8, logging_steps=1, eval_strategy="steps", eval_steps=4,
    save_strategy="no", report_to=["tensorboard"], use_cpu=True,
)
Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
""",
    "accelerate": """
import torch
from accelerate import Accelerator

accelerator = Accelerator(log_with="tensorboard", project_dir="logs", cpu=True)
accelerator.init_trackers("run", config={"lr": 0.1})
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(8):
    loss = model(torch.randn(8, 4)).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.log({"loss": loss.item(), "norm": {"weight": model.weight.norm().item()}}, step)
accelerator.end_training()
""",
    "lightning": """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, name, batch):
        self.log(name, loss := self.layer(batch).square().mean())
        return loss

    def training_step(self, batch):
        return self.loss("train_loss", batch)

    def validation_step(self, batch):
        self.loss("valid_loss", batch)

    def test_step(self, batch):
        self.loss("test_loss", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

data, model = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8), Model(0.1)
logger = lightning.pytorch.loggers.TensorBoardLogger("logs")
trainer = lightning.Trainer(max_epochs=2, log_every_n_steps=1, logger=logger, accelerator="cpu")
trainer.fit(model, data, data)
trainer.test(model, data)
""",
    "ignite": """
import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import TensorboardLogger

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
with TensorboardLogger(log_dir="logs") as logger:
    assert "tensorboardX" in str(type(logger.writer).__mro__)
    logger.attach_output_handler(
        trainer, Events.ITERATION_COMPLETED, "train", output_transform=lambda loss: {"loss": loss}
    )
    logger.attach_opt_params_handler(trainer, Events.ITERATION_STARTED, optimizer)
    trainer.run([(torch.randn(8, 4), torch.randn(8, 1))] * 4, max_epochs=2)
""",
    "stable_baselines3": """
from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log="logs", device="cpu", seed=0)
model.learn(256)
""",
}
SETTINGS = {
    "transformers": {"max_steps": 8, "n_embd": 8},
    "accelerate": {"lr": 0.1},
    "lightning": {"lr": 0.1},
}


@pytest.mark.parametrize("framework", SCRIPT)
def test_wandb_holds_every_scalar_of_the_event_files(framework, spawn, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("train.py").write_text(SCRIPT[framework])
    done = spawn("-m", "tbshim", "run", "--mode=offline", "train.py").ends()

    (root,) = (path.parent for path in Path("logs").rglob("tbshim.json"))
    written = scalars(root)
    for folder in event_files(root).keys() - {"."}:
        series = scalars(root, folder)
        written += [(f"{tag}/{folder[len(tag) + 1 :]}", *point) for tag, *point in series]
    run = offline_run(root)
    sent = {(name, step, float(float32(value))) for name, step, value in points(run.rows)}
    assert len(written) >= 16
    assert sent == set(written)
    assert len(run.ids) == 1
    assert run.config.items() >= SETTINGS.get(framework, {}).items()
    assert not done.warned()


@pytest.mark.parametrize("has_hp_metric", [True, False])
def test_lightnings_recipe_keeps_two_experiments_apart(has_hp_metric, spawn, server):
    logger = f'Logger("logs", version="main", default_hp_metric={has_hp_metric})'
    source = SCRIPT["lightning"].replace('Logger("logs")', logger)
    for lr in ("0.1", "0.01"):
        Path("train.py").write_text(source.replace("Model(0.1)", f"Model({lr})"))
        spawn("-m", "tbshim", "run", "--project=p", "train.py").ends()
    # Lightning leaves the first experiment's hparams.yaml in place.
    expected = [{"lr": 0.1}, {"lr": 0.01} if has_hp_metric else {}]
    assert [run.config for run in server.runs.values()] == expected
    assert [len(named(run.rows, "train_loss")) for run in server.runs.values()] == [8, 8]


def test_one_failed_trial_of_a_hydra_multirun_fails_alone(program, server):
    source = """
        import hydra

        @hydra.main(version_base=None)
        def main(cfg):
            writer = SummaryWriter(f"trial{cfg.n}")
            train(writer, range(3))
            assert cfg.n != 1

        main()
    """
    program(source, "--multirun", "+n=0,1,2").ends(1)
    ended = {run.fields["displayName"]: run.exit_code for run in server.runs.values()}
    assert ended == {"trial0": 0, "trial1": 1, "trial2": 0}


@pytest.mark.parametrize("module", ["tbshim", "tbshim.tensorboardX"])
def test_clearml_is_fed(module, program, monkeypatch):
    for name in ("API", "WEB", "FILES"):
        monkeypatch.setenv(f"CLEARML_{name}_HOST", "http://127.0.0.1:9")
    for name, value in {"OFFLINE_MODE": "1", "API_ACCESS_KEY": "a", "API_SECRET_KEY": "b"}.items():
        monkeypatch.setenv(f"CLEARML_{name}", value)
    source = f"""
        import clearml
        from {module} import SummaryWriter
        # ClearML's search for a repository can hang when it races with ClearML's own fork.
        options = dict(auto_connect_frameworks=dict(detect_repository=False))
        task = clearml.Task.init("project", "task", auto_resource_monitoring=False, **options)
        with SummaryWriter("logs", config=WandBConfig(mode="disabled")) as writer:
            train(writer, range(5))
        task.close()
    """
    assert len(program(source).ends().warned("clearml captures")) == 1
    (file,) = Path.home().rglob("metrics.jsonl")
    events = [event for line in file.read_text().splitlines() for event in json.loads(line)]
    assert [(e["variant"], e["iter"], e["value"]) for e in events] == losses(range(5))


def test_mlflow_gets_what_it_gets_from_torchs_writer(program, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    source = """
        import json, torch.utils.tensorboard
        ours = SummaryWriter("ours", config=WandBConfig(mode="disabled"))
        train(ours, range(100, 103))  # the fast path is open when MLflow comes
        import mlflow.pytorch
        from mlflow.utils.autologging_utils.metrics_queue import flush_metrics_queue
        mlflow.pytorch.autolog(log_every_n_step=2)
        client = mlflow.MlflowClient()
        for writer in (torch.utils.tensorboard.SummaryWriter("theirs"), ours):
            with mlflow.start_run() as run, writer:
                train(writer, range(5))
                writer.add_scalars("pair", {"a": torch.tensor(0.1)}, 2), writer.add_text("t", "x")
                writer.add_hparams({"lr": 0.1}, {"acc": 0.5})
            flush_metrics_queue()
            data = client.get_run(run.info.run_id).data
            series = [client.get_metric_history(run.info.run_id, key) for key in data.metrics]
            held = {(m.key, m.step, m.value) for history in series for m in history}
            print(json.dumps([data.params, sorted(held)]))
        print(len(mlflow.search_runs(output_format="list")))
    """
    done = program(source).ends()
    theirs, ours, runs = map(json.loads, done.stdout.splitlines())
    assert (ours, runs, done.warned()) == (theirs, 2, [])
    assert (ours[0], len(ours[1])) == ({"lr": "0.1"}, 5)
