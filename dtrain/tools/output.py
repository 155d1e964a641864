"""A tool's output appears whole or not at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dtrain.errors import ConfigError, Error
from dtrain.utils.files import atomic, refuse_foreign


@contextmanager
def drafted(output: Path, signature: bytes) -> Iterator[Path]:
    """A path to write to. If all goes well it takes the place of `output`, with any files written beside it.

    A file that is there already must have a match for `signature`, as this tool's own do.
    """
    if output.exists() and not output.is_file():
        raise ConfigError(f"output = {output}: that is a folder or a device. Give a file's name.")
    refuse_foreign(output, signature)
    with _moved_to(output) as draft:
        yield draft


@contextmanager
def _moved_to(output: Path, sync: bool = False) -> Iterator[Path]:
    target = output.resolve()
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = stack.enter_context(atomic(target, sync))
        except OSError as error:
            raise ConfigError(f"output = {output}: {error.strerror}. Choose a folder that can be written to.") from None
        try:
            yield draft
            stack.close()
        except OSError as error:
            raise Error(f"{output} was not written: {error}.") from error


@contextmanager
def drafted_anew(output: Path) -> Iterator[Path]:
    """As `drafted`, for a file or a folder whose form dtrain does not know. So it replaces nothing."""
    if output.exists():
        raise ConfigError(f"output = {output}: that exists, and would be lost. Choose another name, or delete it.")
    with _moved_to(output, sync=True) as draft:
        yield draft
