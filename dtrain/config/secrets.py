"""Finds the secrets in settings' values, by their type, their name or their form. They are never stored or shown."""

import re
from collections.abc import Collection, Iterable, Iterator
from numbers import Number
from typing import Any

from dtrain.config.secret_names import Evidence, evidence_in
from dtrain.config.values import leaves
from dtrain.log import MASK

_MIN_SUBSTRING_LENGTH = 4  # a shorter secret masks only a word that equals it
# The fewest digits of a number that is a secret. A shorter one is more likely a count, or an index in a vocabulary.
_MIN_DIGITS = {Evidence.CREDENTIAL: 4, Evidence.TOKEN: 8}

# What the group "secret" of one of these matches is a secret, whatever the setting is named.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # A URL's password, which may hold / and @. But in host.org:8080/a@b, there is a port and a path.
        r"://(?!(?:localhost|[\w-]*\.[\w.-]*|\[[\w:]*\]):\d+[/?])[^/\s:]{0,200}:(?P<secret>(?:(?!://)\S)+)@",
        r"://(?P<secret>(?=[a-zA-Z_-]{0,500}\d)[\w-]{20,500})@",  # a token in place of the user
        r"^[\w.-]+:(?P<secret>[^\s/]\S{0,500})@(?:tcp\(|[\w.-]+:\d+\b)",  # a login with no scheme
        r"(?i)[?&](?:key|sig|auth|[\w-]{0,20}signature)=(?P<secret>[^&#\s\"']+)",
        r"\b(?:Bearer|Basic) +(?P<secret>(?=[a-zA-Z]*[\d=])[\w.~+/=-]{8,})",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks|api\.telegram\.org)/(?P<secret>[\w/:-]{20,})",
        r"(?<![\w-])(?P<secret>(?:hf_|gh[pousr]_)[A-Za-z\d]{30,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}"
        r"|(?:sk-|github_pat_|glpat-|xox[abps]-)(?=[\w-]{0,100}[A-Za-z\d]{16})[\w-]+|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*(?P<secret>[^-]*[^-\s])",
    )
]
# How a name stands before its value within text, and the characters of a value that is not in quotes or braces.
_NAME_VALUE_PATTERNS = [
    (re.compile(name), re.compile(rf""""[^"]+"|'[^']+'|\{{[^{{}}]+\}}|{character}+"""))
    for name, character in (
        (r"[?&]([\w.-]{1,100})=", r"[^&#\s\"']"),  # a URL's query
        (r"(?<![\w.?&-])([\w.-]{1,100}) ?= ?", r"[^;\s]"),  # a connection string
        (r"(?<!\S)--([\w-]{1,100}) +(?!-)", r"\S"),  # a command line
        (r"""(?m)(?:^|[{,"']) *+([\w-]{1,100})["']?:(?!//) *""", r"""[^,{}\n"']"""),  # a header, or JSON
    )
]
_AUTH_SCHEME = re.compile(r"(?i)^(bearer|basic|token) +")
_LOOKS_RANDOM = re.compile(r"(?=[A-Za-z]{0,100}\d)(?=\d{0,100}[A-Za-z])[A-Za-z\d]{16}")
_SPECIAL_TOKEN = re.compile(r"\s*(<.*>|\[.*\]|\W*)\s*")  # as a vocabulary's special tokens are


def find(key: str, value: Any) -> list[str]:
    """The text of each secret in a setting's value, at any depth, in order."""
    found: list[str] = []
    for names, leaf in leaves(value, (key,)):
        if hasattr(leaf, "get_secret_value"):
            found += [_as_text(inner) for _, inner in leaves(leaf.get_secret_value())]
        elif _is_secret_by_name(names, leaf):
            found.append(_AUTH_SCHEME.sub("", _as_text(leaf)))
        if not isinstance(leaf, Number | None):
            found += _find_in_text(_as_text(leaf))
    return list(dict.fromkeys(filter(None, found)))


def first_secret(key: str, value: Any) -> str:
    """The first secret that a setting's value holds, or "" if it holds none."""
    return next(iter(find(key, value)), "")


def contains(value: Any, secret: str) -> bool:
    """Whether a secret that is known from elsewhere is part of some text in a value."""
    return any(secret in _as_text(leaf) for _, leaf in leaves(value) if not isinstance(leaf, Number | None))


def mask_argv(words: Iterable[str], secrets: Collection[str]) -> list[str]:
    """Mask the values on a command line that are or that hold a secret: one of `secrets`, or any that is found."""
    masked = []
    previous_flag = ""
    for word in words:
        prefix, name, value = _split_argument(word, previous_flag)
        is_known = any(
            secret == value or (len(secret) >= _MIN_SUBSTRING_LENGTH and secret in value) for secret in secrets
        )
        masked.append(prefix + MASK if is_known or find(name, _parse_number(value)) else word)
        previous_flag = word if word.startswith("-") and not prefix else ""
    return masked


def _split_argument(word: str, previous_flag: str) -> tuple[str, str, str]:
    """Split a word of a command line into the text before its value, the value's name, and the value.

    The name is in the word, as in --key=value or section.key=value, or else in the flag before it.
    """
    assignment = re.fullmatch(r"((?:--set=)?([\w.-]+)=)(.*)", word, re.DOTALL)
    if assignment and (word.startswith("-") or previous_flag == "--set"):
        return assignment[1], assignment[2], assignment[3]
    name = "" if word.startswith("--") else previous_flag
    return "", name, word


def _as_text(leaf: Any) -> str:
    return leaf.decode(errors="replace") if isinstance(leaf, bytes) else str(leaf)


def _parse_number(text: str) -> Any:
    """A word of a command line as an int, if it spells one, and otherwise unchanged."""
    return int(text) if re.fullmatch(r"[1-9]\d{0,30}|0", text) else text


def _evidence_of(names: Iterable[str]) -> Evidence:
    """The evidence for a value nested under these names, the outermost first.

    All that is under `secrets` or `passwords` is secret.
    """
    *outer, innermost = [part for name in names for part in name.split(".")] or [""]
    if outer and innermost.lower() in ("key", "token"):  # as in wandb.key and pad.token
        innermost = f"{outer[-1]}_{innermost}"
    # A section named token is more likely about a vocabulary.
    inherited = [Evidence.WEAK if evidence is Evidence.TOKEN else evidence for evidence in map(evidence_in, outer)]
    return max([evidence_in(innermost), *inherited])


def _is_secret_by_name(names: Iterable[str], leaf: Any) -> bool:
    """Whether a single value is a secret, judged by the names that it is under and by how it looks."""
    if not isinstance(leaf, str | bytes | int | float):
        return False
    evidence = _evidence_of(names)
    text = _as_text(leaf)
    if text.lower() in ("true", "false", "none", "null"):
        return False
    if evidence is Evidence.PASSWORD:
        return True
    if isinstance(leaf, int | float):
        return evidence in _MIN_DIGITS and text.isdecimal() and len(text) >= _MIN_DIGITS[evidence]
    if evidence is Evidence.TOKEN:
        return not _SPECIAL_TOKEN.fullmatch(text)
    if evidence is Evidence.WEAK:
        return bool(re.fullmatch(r"[\w+/=.:-]+", text) and _LOOKS_RANDOM.search(text))
    return evidence is Evidence.CREDENTIAL


def _find_in_text(text: str) -> Iterator[str]:
    """The secrets embedded in longer text, such as a URL, a connection string or a header."""
    for pattern in _SECRET_PATTERNS:
        for match in pattern.finditer(text):
            yield match["secret"]
    for name_pattern, value_pattern in _NAME_VALUE_PATTERNS:
        for name_match in name_pattern.finditer(text):
            names = [name_match[1]]
            if _evidence_of(names) is Evidence.NONE:
                continue
            if value_match := value_pattern.match(text, name_match.end()):
                value = _strip_delimiters(value_match[0])
                if _is_secret_by_name(names, value):
                    yield _AUTH_SCHEME.sub("", value)


def _strip_delimiters(value: str) -> str:
    return value[1:-1] if value[0] + value[-1] in ('""', "''", "{}") else value.strip()
