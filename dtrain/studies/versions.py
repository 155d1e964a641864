"""The versions of an app's code that a study's folder has seen, and whose trials may be ranked together."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from dtrain import log
from dtrain.errors import Error, join_names
from dtrain.estimator import Estimator
from dtrain.state import code, digest
from dtrain.state.code import CodeDigests
from dtrain.utils import private
from dtrain.utils.files import explain_write_errors, replace_file

VERSIONS_FOLDER = ".code"
NAME_LENGTH = 10


class CodeVersion(BaseModel):
    """One version of the app's code, as the study's folder stores it."""

    name: str  # the start of a digest of `parts`
    parts: dict[str, str]  # a digest for each piece of the code
    previous: str = ""  # the version that the study had when this one came
    kept: list[str] = []  # the earlier versions whose trials count as this one's, oldest first

    @property
    def accepted_names(self) -> list[str]:
        """The versions whose trials are ranked together, oldest first."""
        return [*self.kept, self.name]


def digest_app_code(estimator: type[Estimator]) -> CodeDigests:
    """Digest the code of an estimator class, and of its settings' validators."""
    digests = CodeDigests(user_objects=[estimator])
    digests.add("the estimator", estimator)
    if estimator.made_from:
        digests.add("what the estimator is made from", estimator.made_from)
    validators = private.validators(estimator.Settings)
    digests.add("the settings' validators", [getattr(validator, "__func__", validator) for validator in validators])
    return digests


def register(estimator: type[Estimator], root: Path, keep_trials: bool) -> CodeVersion:
    """Record the app's present code in the study's folder, and warn if it differs from that of the last start."""
    digests = digest_app_code(estimator)
    known = _read_versions(root)
    name = digest.of_object(digests.digests)[:NAME_LENGTH]
    last = next(reversed(known.values()), None)
    version = known.get(name) or CodeVersion(name=name, parts=digests.digests, previous=last.name if last else "")
    if keep_trials and version.previous in known:
        version.kept = known[version.previous].accepted_names

    if last and last.name not in version.accepted_names:
        _warn_of_change(last, version, is_new=name not in known)
    elif last and digests.unknown:
        message = "Whether the app's code has changed cannot be told: %s. If it has, use another model_dir."
        log.std.warning(message, join_names(list(digests.unknown.values())))

    with explain_write_errors(root):
        (root / VERSIONS_FOLDER).mkdir(exist_ok=True)
        replace_file(root / VERSIONS_FOLDER / f"{name}.json", version.model_dump_json().encode())
    return version


def _warn_of_change(last: CodeVersion, version: CodeVersion, is_new: bool) -> None:
    added_or_removed = sorted(last.parts.keys() ^ version.parts.keys())
    changed = code.changed(last.parts, version.parts) or added_or_removed
    hint = " If no result depends on that, give keep_trials to rank them together." if is_new else ""
    log.std.warning(
        "The app's code has changed since the study's last start (%s), so the trials of that code are left out.%s",
        join_names(changed),
        hint,
    )


def _read_versions(root: Path) -> dict[str, CodeVersion]:
    """Read a study's versions, by name and in the order of their last use."""
    versions = {}
    for path in sorted((root / VERSIONS_FOLDER).glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns):
        try:
            versions[path.stem] = CodeVersion.model_validate_json(path.read_bytes())
        except ValidationError:
            raise Error(f"{path} is damaged. Restore it, or delete it.") from None
    return versions
