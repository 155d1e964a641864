"""Sending a run to object storage while it trains. The chief sends the folder, and each other rank its own shards."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from dtrain.cluster.keepalive import on_each
from dtrain.cluster.local import Cluster
from dtrain.config.paths import url_of
from dtrain.link.status import is_locked
from dtrain.remote.parcels import Outbox, new_parcel_name
from dtrain.remote.working_copy import PRIVATE
from dtrain.storage.run_dir import RunDir
from dtrain.utils.files import explain_write_errors


class Sender:
    """Keeps the remote folder of a run up to date. For a local run it does nothing.

    Every rank calls its methods, apart from `offer`. Only the chief has a `run_dir`. `folder` is the
    working copy on this rank's host, or None in a dry run.
    """

    def __init__(self, cluster: Cluster, folder: Path | None, run_dir: RunDir | None, sharded: bool) -> None:
        self._cluster = cluster
        self._store = run_dir.checkpoints if run_dir else None
        self._mirror = mirror = run_dir.mirror if run_dir else None
        url = url_of(folder) if folder else None
        self.is_remote = bool(url)
        self.has_parcels = self.is_remote and sharded and cluster.size > 1
        self._outbox: Outbox | None = None
        if self.has_parcels:
            assert folder and url
            self._shares_chiefs_disk = is_locked(folder)
            term = cluster.broadcast(mirror.term if mirror else "")
            if not all(cluster.all_gather(self._shares_chiefs_disk)) and mirror:
                mirror.spans_disks()
            if not mirror:
                self._outbox = Outbox(folder / PRIVATE / f"outbox-{cluster.rank}", url, term)

    def hand_over(self, draft: Path, own_files: Iterable[Path]) -> None:
        """Have each rank but the chief keep its files of a folder of shards, to send them itself."""
        if not self.has_parcels:
            return
        parcel = self._cluster.broadcast(new_parcel_name())
        entries = {}

        def keep_files() -> None:
            if self._outbox:
                with explain_write_errors(draft):
                    entries.update(self._outbox.add(parcel, own_files, move=not self._shares_chiefs_disk))

        on_each(self._cluster, keep_files)
        merged = {name: entry for own in self._cluster.all_gather(entries) for name, entry in own.items()}
        if self._mirror:
            with explain_write_errors(draft):
                self._mirror.parcels.add(draft, parcel, merged)

    def offer(self) -> None:
        """On the chief, start to send what is new, unless a checkpoint is being written or the link is busy."""
        if self._mirror and self._store and self._store.idle:
            latest = self._store.tree.latest()
            self._mirror.find_parcels()
            self._mirror.offer(urgent=bool(latest and latest.name != self._mirror.checkpoint))

    def poll(self) -> None:
        """Keep the sending going, at a sync point. It does not wait for the network."""
        self.offer()
        if self.has_parcels:
            self._exchange()

    def _exchange(self) -> None:
        """Tell the other ranks which shards to send, and the chief which have arrived."""
        if self._mirror:
            _, *receipts = self._cluster.all_gather(self._mirror.parcels.orders())
            self._mirror.parcels.take_receipts(receipts)  # type: ignore[arg-type]
        elif self._outbox:
            orders, *_ = self._cluster.all_gather(self._outbox.receipt())
            self._outbox.follow(orders)  # type: ignore[arg-type]

    def flush(self) -> None:
        """Wait until the store has all that the folder has. No save may be under way."""
        if not self.has_parcels:
            if self.is_remote:
                self._cluster.on_chief(lambda: self._mirror.flush() if self._mirror else None)
            return
        waits: Iterator[None] = self._mirror.flushing() if self._mirror else iter(())
        while self._cluster.from_chief(lambda: next(waits, True) is None):
            self._exchange()
        self._exchange()
