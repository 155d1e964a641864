"""Finds the secrets in settings' values, by their type, their name or their form. They are never stored or shown."""

import re
from collections.abc import Collection, Iterable, Iterator
from numbers import Number
from typing import Any

from dtrain.config.secret_names import Evidence, evidence
from dtrain.config.values import leaves
from dtrain.log import MASK

# Of a number that is a secret. A shorter one is more likely a count, or a place in a vocabulary.
_MIN_DIGITS = {Evidence.CREDENTIAL: 4, Evidence.TOKEN: 8}

# The group "secret" of each is one, wherever it stands.
_FORMS = [
    re.compile(form)
    for form in (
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
_PAIRS = [
    (re.compile(name), re.compile(rf""""[^"]+"|'[^']+'|\{{[^{{}}]+\}}|{character}+"""))
    for name, character in (
        (r"[?&]([\w.-]{1,100})=", r"[^&#\s\"']"),  # a URL's query
        (r"(?<![\w.?&-])([\w.-]{1,100}) ?= ?", r"[^;\s]"),  # a connection string
        (r"(?<!\S)--([\w-]{1,100}) +(?!-)", r"\S"),  # a command line
        (r"""(?m)(?:^|[{,"']) *+([\w-]{1,100})["']?:(?!//) *""", r"""[^,{}\n"']"""),  # a header, or JSON
    )
]
_SCHEME = re.compile(r"(?i)^(bearer|basic|token) +")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,100}\d)(?=\d{0,100}[A-Za-z])[A-Za-z\d]{16}")
_BRACKETED = re.compile(r"\s*(<.*>|\[.*\]|\W*)\s*")  # as a vocabulary's special tokens are


def find(key: str, value: Any) -> list[str]:
    """The text of each secret in a setting's value, at any depth, in order."""
    found: list[str] = []
    for names, leaf in leaves(value, (key,)):
        if hasattr(leaf, "get_secret_value"):
            found += [_text(inner) for _, inner in leaves(leaf.get_secret_value())]
        elif _is_named_as_one(names, leaf):
            found.append(_SCHEME.sub("", _text(leaf)))
        if not isinstance(leaf, Number | None):
            found += _within(_text(leaf))
    return list(dict.fromkeys(filter(None, found)))


def text_of(key: str, value: Any) -> str:
    """The first secret that a setting holds, or nothing if it holds none."""
    return next(iter(find(key, value)), "")


def holds(value: Any, secret: str) -> bool:
    """Whether a secret that is known from elsewhere is part of some text in a value."""
    return any(secret in _text(leaf) for _, leaf in leaves(value) if not isinstance(leaf, Number | None))


def masked_words(words: Iterable[str], secrets: Collection[str]) -> list[str]:
    """A command line without the values that are or that hold a secret: one of `secrets`, or any other."""
    masked, before = [], ""
    for word in words:
        # The name is in the word, as in --key=value or section.key=value, or else in the flag before it.
        named = re.fullmatch(r"((?:--set=)?([\w.-]+)=)(.*)", word, re.DOTALL)
        if named and (word.startswith("-") or before == "--set"):
            prefix, name, value = named.groups()
        else:
            prefix, name, value = "", "" if word.startswith("--") else before, word
        known = any(secret == value or (len(secret) >= 4 and secret in value) for secret in secrets)
        masked.append(prefix + MASK if known or find(name, _typed(value)) else word)
        before = word if word.startswith("-") and not prefix else ""
    return masked


def _text(leaf: Any) -> str:
    return leaf.decode(errors="replace") if isinstance(leaf, bytes) else str(leaf)


def _typed(text: str) -> Any:
    """A word of a command line, which may be a number."""
    return int(text) if re.fullmatch(r"[1-9]\d{0,30}|0", text) else text


def _evidence_of(names: Iterable[str]) -> Evidence:
    """Of a value under these names, the outermost first. All that is under `secrets` or `passwords` is secret."""
    *outer, own = [part for name in names for part in name.split(".")] or [""]
    if outer and own.lower() in ("key", "token"):  # as in wandb.key and pad.token
        own = f"{outer[-1]}_{own}"
    # A section named token is more likely about a vocabulary.
    inherited = [Evidence.WEAK if kind is Evidence.TOKEN else kind for kind in map(evidence, outer)]
    return max([evidence(own), *inherited])


def _is_named_as_one(names: Iterable[str], leaf: Any) -> bool:
    if not isinstance(leaf, str | bytes | int | float):
        return False
    kind, text = _evidence_of(names), _text(leaf)
    if text.lower() in ("true", "false", "none", "null"):
        return False
    if kind is Evidence.PASSWORD:
        return True
    if isinstance(leaf, int | float):
        return kind in _MIN_DIGITS and text.isdecimal() and len(text) >= _MIN_DIGITS[kind]
    if kind is Evidence.TOKEN:
        return not _BRACKETED.fullmatch(text)
    if kind is Evidence.WEAK:
        return bool(re.fullmatch(r"[\w+/=.:-]+", text) and _RANDOM.search(text))
    return kind is Evidence.CREDENTIAL


def _within(text: str) -> Iterator[str]:
    for form in _FORMS:
        yield from (match["secret"] for match in form.finditer(text))
    for name_form, value_form in _PAIRS:
        for name in name_form.finditer(text):
            if _evidence_of([name[1]]) > Evidence.NONE and (match := value_form.match(text, name.end())):
                value = match[0][1:-1] if match[0][0] + match[0][-1] in ('""', "''", "{}") else match[0].strip()
                if _is_named_as_one([name[1]], value):
                    yield _SCHEME.sub("", value)
