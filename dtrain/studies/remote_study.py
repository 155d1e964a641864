"""A study in object storage. Its trials are runs, which send themselves; this sends the study's own files."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dtrain.cluster import launch
from dtrain.config.paths import url_of
from dtrain.errors import ConfigError, Error
from dtrain.remote import mirror
from dtrain.remote.working_copy import Layout, WorkingCopy
from dtrain.storage import remote_runs
from dtrain.storage.lock import Lock
from dtrain.summaries.study_index import CLAIMS_FOLDER
from dtrain.utils.files import explain_write_errors


class _StudyLayout(Layout):
    def owns(self, name: str) -> bool:
        return super().owns(name) and name != CLAIMS_FOLDER


@contextmanager
def mirrored(root: Path) -> Iterator[None]:
    """If a study's folder is a working copy, hold its lease and keep sending it for the duration of the block."""
    url = url_of(root)
    if not url:
        yield
        return
    if launch.size() > 1:
        raise ConfigError(f"A study in {url} is run by one host at a time. For several, use a folder that they share.")
    remote_runs.refresh(root)
    with ExitStack() as stack:
        with explain_write_errors(root):
            root.mkdir(parents=True, exist_ok=True)
            stack.callback(Lock(root).release)
        study = mirror.Mirror(WorkingCopy(root, _StudyLayout()))
        stack.callback(study.release)
        stack.callback(study.send_rest)
        ended = threading.Event()

        def keep_sending() -> None:
            with suppress(Error):  # `send_rest` meets it again
                study.offer()
                while not ended.wait(mirror.ROUND_SECONDS):
                    study.offer()

        thread = threading.Thread(target=keep_sending, name="dtrain-study", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(ended.set)
        yield
        study.check_lease()
