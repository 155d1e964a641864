"""One interface over one process, Horovod and torch.distributed."""
