"""Reading a split as one of several ranks would."""

from dtrain.cluster.local import Cluster
from dtrain.data.placement import Placement


def as_rank(rank, size):
    cluster = Cluster()
    cluster.rank, cluster.size = rank, size
    return cluster


def read(data, rank=0, size=1, batch=10, accumulate=1, epoch=0, position=0, split="train", workers=0):
    data.connect(Placement(3, accumulate, workers, cluster=as_rank(rank, size)), batch, batch)
    try:
        return list(getattr(data, split).read(epoch, position))
    finally:
        data.close()


def rows(batch):
    return [row for inputs, _ in batch.passes for row in inputs.tolist()]
