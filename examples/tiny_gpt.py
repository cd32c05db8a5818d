"""A tiny GPT that learns Python's own documentation, and logs the way Megatron does.

Run it with: torchrun --standalone --nproc-per-node 2 examples/tiny_gpt.py
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it later, and it would then keep the group for good
from torch import nn

from tbshim import MEGATRON_AXES, WandBConfig, WandbTBShim


class TinyGPT(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        width = args.hidden_size
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(args.seq_length, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(
            layer, args.num_layers, nn.LayerNorm(width), enable_nested_tensor=False
        )
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.tokens(tokens) + self.positions[:length]
        return self.head(self.layers(hidden, mask, is_causal=True))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorboard-dir", default="runs/tiny-gpt")
    parser.add_argument("--wandb-project", default="tbshim-demo")
    parser.add_argument("--train-iters", type=int, default=300)
    parser.add_argument("--eval-interval", type=int, default=25)
    parser.add_argument("--num-layers", type=int, default=2)
    parser.add_argument("--hidden-size", type=int, default=64)
    parser.add_argument("--seq-length", type=int, default=64)
    parser.add_argument("--micro-batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=8e-3)
    args = parser.parse_args()
    args.rank, args.world_size = dist.get_rank(), dist.get_world_size()
    return args


def loss_on(model: nn.Module, text: torch.Tensor, args: argparse.Namespace) -> torch.Tensor:
    starts = torch.randint(len(text) - args.seq_length, (args.micro_batch_size, 1))
    batch = text[starts + torch.arange(args.seq_length + 1)]
    return nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])


def averaged(value: torch.Tensor) -> torch.Tensor:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def train(args: argparse.Namespace) -> None:
    is_last_rank = args.rank == args.world_size - 1

    # Every rank builds the writer and calls it. It does nothing except on the last.
    writer = WandbTBShim(WandBConfig.from_args(args, axes=MEGATRON_AXES))
    for name, value in vars(args).items():
        writer.add_text(name, str(value), global_step=0)

    text = torch.tensor(list("".join(topics.values()).encode()))
    train_text, valid_text = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(args.rank)
    model = nn.parallel.DistributedDataParallel(TinyGPT(args))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.train_iters)

    for iteration in range(1, args.train_iters + 1):
        loss = loss_on(model, train_text, args)
        loss.backward()
        metrics = {
            "lm loss": averaged(loss),
            "grad-norm": nn.utils.clip_grad_norm_(model.parameters(), 1.0),
            "learning-rate": schedule.get_last_lr()[0],
        }
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if iteration % args.eval_interval == 0:
            with torch.no_grad():
                valid = averaged(loss_on(model, valid_text, args)).item()
            metrics |= {"lm loss validation": valid, "lm loss validation ppl": math.exp(valid)}
            if is_last_rank:
                print(f"iteration {iteration:4}  validation loss {valid:.3f}", flush=True)
        samples = iteration * args.micro_batch_size * args.world_size
        for name, value in metrics.items():
            writer.add_scalar(name, value, iteration)
            writer.add_scalar(f"{name} vs samples", value, samples)
        writer.flush_all()

    writer.close()


def main() -> None:
    dist.init_process_group("gloo")
    train(parse_args())
    # gloo's threads end only if nothing holds the group any more, such as the model.
    # One that is still busy when Python exits aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
