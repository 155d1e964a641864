"""Writing a tool's output atomically, without replacing a file that the tool did not write."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dtrain.errors import ConfigError, Error
from dtrain.utils.files import atomic_write, check_safe_to_overwrite


@contextmanager
def drafted(output: Path, signature: bytes) -> Iterator[Path]:
    """Yield a temporary path that replaces `output` on success, along with any files written beside it.

    An existing file is replaced only if it has a match for the regular expression `signature`, as this tool's files do.
    """
    if output.exists() and not output.is_file():
        raise ConfigError(f"output = {output}: that is a folder or a device. Give a file's name.")
    check_safe_to_overwrite(output, signature)
    with _atomic_output(output) as draft:
        yield draft


@contextmanager
def _atomic_output(output: Path, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path that is moved to `output` on success. An OSError becomes an error that names `output`."""
    target = output.resolve()
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = stack.enter_context(atomic_write(target, sync))
        except OSError as error:
            raise ConfigError(f"output = {output}: {error.strerror}. Choose a folder that can be written to.") from None
        try:
            yield draft
            stack.close()  # the move, which may fail too
        except OSError as error:
            raise Error(f"{output} was not written: {error}.") from error


@contextmanager
def drafted_anew(output: Path) -> Iterator[Path]:
    """Yield a temporary path as `drafted` does, for a file or folder of unknown form. `output` must not exist."""
    if output.exists():
        raise ConfigError(f"output = {output}: that exists, and would be lost. Choose another name, or delete it.")
    with _atomic_output(output, sync=True) as draft:
        yield draft
