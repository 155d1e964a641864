"""Whether a name, such as a setting's, a header's or a query parameter's, says that its value is a secret."""

import re
from enum import IntEnum, auto
from functools import lru_cache

# These make a credential of "key", "token" or "secret": api_key, hf_token.
_SERVICE_WORDS = (
    "api|access|secret|private|license|auth|oauth|bearer|refresh|app|signing|encryption|subscription|ssh|bot|hub|wandb"
    "|comet|neptune|mlflow|hf|huggingface|github|gh|gitlab|slack|kaggle|openai|anthropic|gemini|google|azure|aws"
)
# These make "token" a tokenizer's: pad_token, eos_token.
_VOCABULARY_WORDS = (
    "pad|padding|eos|bos|eot|eod|sos|unk|unknown|oov|mask|cls|sep|start|end|stop|blank|space|special|image|img|video"
    "|audio|placeholder|initializer|prefix|suffix|prompt|response|class|text|word|newline|ignore|think|answer|null"
    "|first|last|next|per"
)
# After these, "pass" is no password: second_pass, low_pass.
_WORDS_BEFORE_COMPUTE_PASS = (
    "first|second|third|last|final|next|each|per|a|one|two|single|double|multi|extra|full|forward|backward|fwd|bwd"
    "|train|training|valid|eval|test|warmup|low|high|band|all|compiler|render|to|must"
)
# Suffixes that leave a secret a secret: password_2, token_prod.
_QUALIFIERS = r"(_(\d+|read|write|ro|rw|admin|prod|dev|test|staging|backup|old|new|value|str|string|b_64|base_64))*"

# The setting is about a secret, and does not hold it: password_file, num_secrets.
_DESCRIBES_A_SECRET = re.compile(
    r"^(n|num|max|min|use|has|no)_(?!auth_token)|_(file|path|dir|env|var|name|url|uri|endpoint|header|type|kind|mode"
    r"|column|col|field|length|len|size|dim|bits|count|limit|ttl|timeout|expiry|weight|rate|prob|ids?)$"
)
_PASSWORD = re.compile(rf"pass_?(word|wd|phrase|code)s?{_QUALIFIERS}$")
_CREDENTIAL = re.compile(
    "password|passwd|passphrase"
    rf"|(^|_)({_SERVICE_WORDS})_?(key|token|secret)s?(_|$)"
    rf"|(^|_)(secrets?|credentials?|creds|auth|authorization|cookies?|pwd|pw){_QUALIFIERS}$"
    rf"|(^|^db|^pg|(^|_)(?!({_WORDS_BEFORE_COMPUTE_PASS})_)[a-z\d]+_)pass{_QUALIFIERS}$"
)
_TOKEN = re.compile(rf"(^|_)token{_QUALIFIERS}$")
_VOCABULARY_TOKEN = re.compile(rf"(^|_)({_VOCABULARY_WORDS})_tokens?(_|$)")
_AMBIGUOUS = re.compile(r"(^|_)(keys?|tokens?|secrets?|credentials?|auth|pat|sig|signature|jwt|pass)(_|$)")


class Evidence(IntEnum):
    """How strongly a name suggests that its value is a secret, from the least to the most."""

    NONE = auto()
    WEAK = auto()  # sort_key and token_mixer hold no secret, and mapbox_key does: only the value can tell
    TOKEN = auto()  # text is a secret, unless it looks like a tokenizer's token, and so is a very long number
    CREDENTIAL = auto()  # text is a secret, and so is a number of some length
    PASSWORD = auto()  # any text or number is a secret


@lru_cache(maxsize=4096)
def evidence_in(name: str) -> Evidence:
    """Classify a name by its words, so that db_pass, dbPass, DB-PASS and db.pass are the same."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name[-200:])).lower()
    if _VOCABULARY_TOKEN.search(words):
        return Evidence.NONE
    if not _DESCRIBES_A_SECRET.search(words):
        if _PASSWORD.search(words):
            return Evidence.PASSWORD
        if _CREDENTIAL.search(words):
            return Evidence.CREDENTIAL
        if _TOKEN.search(words):
            return Evidence.TOKEN
    return Evidence.WEAK if _AMBIGUOUS.search(words) else Evidence.NONE
