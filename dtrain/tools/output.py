"""A tool's output appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dtrain.errors import ConfigError, Error


@contextmanager
def drafted(output: Path) -> Iterator[Path]:
    """A path to write to. If all goes well it takes the place of `output`, with any files written beside it."""
    target = output.resolve()
    if target.exists() and not target.is_file():
        raise ConfigError(f"output = {output}: that is a folder or a device. Give a file's name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".draft-", dir=target.parent)
    except OSError as error:
        raise ConfigError(f"output = {output}: {error.strerror}. Choose a folder that can be written to.") from None
    with scratch as folder:
        draft = Path(folder, target.name)
        try:
            yield draft
            for path in sorted(draft.parent.iterdir(), key=lambda path: path == draft):
                path.replace(target.with_name(path.name))
        except OSError as error:
            raise Error(f"{output} was not written: {error}.") from error
