"""Folders to sync, and what a sync has made of them."""

from torch.utils.tensorboard import SummaryWriter as TorchWriter


def write(folder, steps, writer=TorchWriter, **options):
    with writer(folder, **options) as opened:
        for step in steps:
            opened.add_scalar("loss", step / 4, step)
    return next(folder.glob(f"*tfevents*{options.get('filename_suffix', '')}"))


def by_name(server):
    return {run.fields["displayName"]: run for run in server.runs.values()}


def table(done):
    return [line.split() for line in done.stdout.splitlines()]
