"""Whether a name, such as a setting's, a header's or a query parameter's, says that its value is a secret."""

import re
from enum import IntEnum, auto
from functools import lru_cache

_SERVICES = (
    "api|access|secret|private|license|auth|oauth|bearer|refresh|app|signing|encryption|subscription|ssh|bot|hub|wandb"
    "|comet|neptune|mlflow|hf|huggingface|github|gh|gitlab|slack|kaggle|openai|anthropic|gemini|google|azure|aws"
)
_VOCABULARY = (
    "pad|padding|eos|bos|eot|eod|sos|unk|unknown|oov|mask|cls|sep|start|end|stop|blank|space|special|image|img|video"
    "|audio|placeholder|initializer|prefix|suffix|prompt|response|class|text|word|newline|ignore|think|answer|null"
    "|first|last|next|per"
)
_PASSES = (
    "first|second|third|last|final|next|each|per|a|one|two|single|double|multi|extra|full|forward|backward|fwd|bwd"
    "|train|training|valid|eval|test|warmup|low|high|band|all|compiler|render|to|must"
)
_QUALIFIERS = r"(_(\d+|read|write|ro|rw|admin|prod|dev|test|staging|backup|old|new|value|str|string|b_64|base_64))*"

# The setting is about a secret, and does not hold it: password_file, num_secrets.
_ABOUT_ONE = re.compile(
    r"^(n|num|max|min|use|has|no)_(?!auth_token)|_(file|path|dir|env|var|name|url|uri|endpoint|header|type|kind|mode"
    r"|column|col|field|length|len|size|dim|bits|count|limit|ttl|timeout|expiry|weight|rate|prob|ids?)$"
)
_PASSWORD = re.compile(rf"pass_?(word|wd|phrase|code)s?{_QUALIFIERS}$")
_CREDENTIAL = re.compile(
    "password|passwd|passphrase"
    rf"|(^|_)({_SERVICES})_?(key|token|secret)s?(_|$)"
    rf"|(^|_)(secrets?|credentials?|creds|auth|authorization|cookies?|pwd|pw){_QUALIFIERS}$"
    rf"|(^|^db|^pg|(^|_)(?!({_PASSES})_)[a-z\d]+_)pass{_QUALIFIERS}$"
)
_TOKEN = re.compile(rf"(^|_)token{_QUALIFIERS}$")
_WORD_OF_A_VOCABULARY = re.compile(rf"(^|_)({_VOCABULARY})_tokens?(_|$)")
_AMBIGUOUS = re.compile(r"(^|_)(keys?|tokens?|secrets?|credentials?|auth|pat|sig|signature|jwt|pass)(_|$)")


class Evidence(IntEnum):
    """What a name says of its value, from the least to the most."""

    NONE = auto()
    WEAK = auto()  # sort_key and token_mixer hold no secret, and mapbox_key does: only the value can tell
    TOKEN = auto()  # text is one, unless it looks like a word of a vocabulary, and so is a very long number
    CREDENTIAL = auto()  # text is one, and so is a number of some length
    PASSWORD = auto()  # any text or number is one


@lru_cache(maxsize=4096)
def evidence(name: str) -> Evidence:
    """The same for db_pass, dbPass, DB-PASS and db.pass."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name[-200:])).lower()
    if _WORD_OF_A_VOCABULARY.search(words):
        return Evidence.NONE
    if not _ABOUT_ONE.search(words):
        if _PASSWORD.search(words):
            return Evidence.PASSWORD
        if _CREDENTIAL.search(words):
            return Evidence.CREDENTIAL
        if _TOKEN.search(words):
            return Evidence.TOKEN
    return Evidence.WEAK if _AMBIGUOUS.search(words) else Evidence.NONE
