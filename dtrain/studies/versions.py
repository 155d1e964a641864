"""The versions of an app's code that a study's folder has seen, and whose trials may be ranked together."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from dtrain import log
from dtrain.errors import Error, some_of
from dtrain.estimator import Estimator
from dtrain.state import code, digest
from dtrain.state.code import CodeDigests
from dtrain.utils import private
from dtrain.utils.files import replace_file, writing

VERSIONS = ".code"


class Version(BaseModel):
    name: str
    parts: dict[str, str]
    previous: str = ""  # the version that the study had when this one came
    kept: list[str] = []  # the earlier ones whose trials count as this one's, oldest first

    @property
    def accepted(self) -> list[str]:
        return [*self.kept, self.name]


def code_of(estimator: type[Estimator]) -> CodeDigests:
    digests = CodeDigests(own=[estimator])
    digests.add("the estimator", estimator)
    validators = private.validators(estimator.Settings)
    digests.add("the settings' validators", [getattr(own, "__func__", own) for own in validators])
    return digests


def register(estimator: type[Estimator], root: Path, keep_trials: bool) -> Version:
    """Record the app's present code in the study's folder, and say how it differs from that of the last start."""
    digests, known = code_of(estimator), _read(root)
    name = digest.of(digests.digests)[:10]
    last = next(reversed(known.values()), None)
    version = known.get(name) or Version(name=name, parts=digests.digests, previous=last.name if last else "")
    if keep_trials and version.previous in known:
        version.kept = known[version.previous].accepted
    if last and last.name not in version.accepted:
        way_back = " If no result depends on that, give keep_trials to rank them together." if name not in known else ""
        log.std.warning(
            "The app's code has changed since the study's last start (%s), so the trials of that code are left out.%s",
            some_of(code.changed(last.parts, version.parts) or sorted(last.parts.keys() ^ version.parts.keys())),
            way_back,
        )
    elif last and digests.unknown:
        message = "Whether the app's code has changed cannot be told: %s. If it has, use another model_dir."
        log.std.warning(message, some_of(list(digests.unknown.values())))
    with writing(root):
        (root / VERSIONS).mkdir(exist_ok=True)
        replace_file(root / VERSIONS / f"{name}.json", version.model_dump_json().encode())
    return version


def _read(root: Path) -> dict[str, Version]:
    """By name, in the order of their last use."""
    versions = {}
    for path in sorted((root / VERSIONS).glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns):
        try:
            versions[path.stem] = Version.model_validate_json(path.read_bytes())
        except ValidationError:
            raise Error(f"{path} is damaged. Restore it, or delete it.") from None
    return versions
