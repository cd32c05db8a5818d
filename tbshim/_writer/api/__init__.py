"""The `SummaryWriter` classes."""
