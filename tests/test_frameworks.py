"""Real frameworks, unedited, under `tbshim run`."""

from pathlib import Path

import pytest
from numpy import float32
from readback import event_files, offline_run, points, scalars

pytestmark = pytest.mark.frameworks

PROGRAMS = {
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
    "stable_baselines3": """
from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log="logs", device="cpu", seed=0)
model.learn(256)
""",
}
SETTINGS = {"transformers": "args", "accelerate": "lr", "lightning": "lr"}


@pytest.mark.parametrize("framework", PROGRAMS)
def test_wandb_holds_every_scalar_of_the_event_files(framework, spawn, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("train.py").write_text(PROGRAMS[framework])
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
    assert framework not in SETTINGS or SETTINGS[framework] in run.config
    assert not done.said()
