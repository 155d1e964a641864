"""Parsing a text or JSON Lines file into records: plain texts, prompts with their answers, and conversations."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dtrain import log
from dtrain.config.paths import local_path
from dtrain.errors import ConfigError

MAX_BYTES = 1 << 30
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "context", "input")  # joined in this order
ANSWER_KEYS = ("completion", "response", "output", "answer", "target", "solution")
CONVERSATION_KEYS = ("messages", "conversations")
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
CHOICE_KEYS = ("choices", "options")
VERDICT_KEYS = ("label", "kto_tag", "correct", "is_correct")  # false says that a record's answer is a bad one
LOSS_MASK_KEYS = ("weight", "train", "label", "loss")  # false or 0 says that a message is not to be learnt
HEAD_CHARACTERS = 1 << 16  # so many tell lines of objects from prose
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")  # so one array of them is read too, and files that were joined

ChatMessage = dict[str, Any]


class Record(NamedTuple):
    """One paragraph or JSON object. It has either `text` or `messages`, unless it is `rejected`."""

    location: str  # the file and the line
    text: str = ""
    messages: tuple[ChatMessage, ...] = ()
    learnt_turns: Sequence[int] = ()  # the indices of the messages at which an answer is to be learnt
    is_pair: bool = False  # whether the messages are one prompt and its answer, which need no chat template
    tools: Any = None
    rejected: bool = False  # whether its answer is marked as a bad one
    unused_keys: tuple[str, ...] = ()


def read_records(path: Path | str, encoding: str | None = None) -> list[Record]:
    """Read a record for each JSON object, or in any other file for each paragraph."""
    path = local_path(path, "The text").expanduser()
    content = _read_text(path, encoding or "utf-8")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _looks_like_objects(content):
        records = [_parse_record(f"{path}, line {line}", fields) for line, fields in _parse_objects(path, content)]
    else:
        records = [Record(f"{path}, line {line}", text) for line, text in _split_paragraphs(content)]
    if not records:
        raise ConfigError(f"{path} is empty.")
    if unused := dict.fromkeys(key for record in records for key in record.unused_keys):
        log.data.warning(
            "%s: these keys are passed over, so the model does not see them: %.500s.", path, ", ".join(unused)
        )
    return records


def _read_text(path: Path, encoding: str) -> str:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise ConfigError(f"{path} is a table. Save it as JSON Lines, with an object for each row.")
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise ConfigError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES:,}. Use a part of it.")
        content = path.read_text(encoding, "surrogateescape")
    except (OSError, LookupError, UnicodeError) as error:
        raise ConfigError(f"{path.absolute()} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if bad := re.search("[\0\udc80-\udcff]", content):
        line = content.count("\n", 0, bad.start()) + 1
        raise ConfigError(f"{path}, line {line}: this is not text in {encoding}. Save it as UTF-8, or set encoding.")
    return content.removeprefix("\ufeff")


def _split_paragraphs(content: str) -> Iterator[tuple[int, str]]:
    """Yield each paragraph, after the number of its first line."""
    lines: list[str] = []
    for number, line in enumerate([*content.split("\n"), ""], 1):
        if line.strip():
            lines.append(line.rstrip())
        elif lines:
            yield number - len(lines), "\n".join(lines)
            lines = []


def _looks_like_objects(content: str) -> bool:
    """Whether a text begins as JSON or as Python's dicts do, or most of its lines are such objects."""
    if re.match(r"""\s*(\[\s*)?\{\s*("|'[^'\n]*'\s*:)""", content):
        return True
    lines = [line.strip() for line in content[:HEAD_CHARACTERS].split("\n") if line.strip()]
    return 2 * sum(bool(re.fullmatch(r"""\{\s*["'].*\},?""", line)) for line in lines) > len(lines)


def _parse_objects(path: Path, content: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value, after the number of its first line. NaN, pandas's empty cell, is read as null."""
    decoder = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
    line = 1
    start = 0  # of the last value
    end = 0
    open_arrays = 0
    while gap := _BETWEEN_OBJECTS.match(content, end):
        open_arrays += gap[0].count("[") - gap[0].count("]")
        if gap.end() == len(content):
            break
        line += content.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            if re.match(r"\{\s*'", content[start : start + 30]):
                cause = "It looks like a dict that Python has printed. Write each record with json.dumps"
            raise ConfigError(
                f"{path}, line {line}: {content[start : start + 30]!r}... is not JSON. {cause}."
            ) from None
        yield line, value
    if open_arrays:
        lack = "a [ that is never closed" if open_arrays > 0 else "a ] that was never opened"
        raise ConfigError(f"{path} has {lack}, so it seems to be cut off. Copy or write it again.")


def _parse_record(location: str, value: Any) -> Record:
    """Parse one JSON object. Each key is popped from the fields as it is used, so that the unused ones are left."""
    fields = _normalize_fields(location, value)
    prompt_keys = [key for key in PROMPT_KEYS if key in fields]
    answer_keys = [key for key in ANSWER_KEYS if key in fields]
    chat_keys = [key for key in CONVERSATION_KEYS if key in fields]
    if chat_keys:
        messages = _pop_conversation(location, fields, chat_keys[0])
    elif prompt_keys and answer_keys:
        messages = _pop_prompt_and_answer(location, fields, prompt_keys, answer_keys)
    elif "text" in fields and not (prompt_keys or answer_keys):
        text = _as_text(location, "text", fields.pop("text"))
        return Record(location, text, unused_keys=tuple(fields))
    else:
        raise ConfigError(
            f"{location}: it has values for {', '.join(fields) or 'no key':.200}. Give text, or messages, or a prompt"
            f" ({', '.join(PROMPT_KEYS)}) with its answer ({', '.join(ANSWER_KEYS)})."
        )
    if choices := next((key for key in CHOICE_KEYS if fields.get(key)), None):
        raise ConfigError(
            f"{location}: the model would not see its {choices}. Write them into the prompt, as you will when you use"
            " the model, and delete the key."
        )
    context = _pop_system_message(location, fields)
    context += _parse_history(location, fields.pop("history", None))
    if _is_marked_bad(location, fields):
        return Record(location, rejected=True)
    # An earlier turn, and one that is marked, is read by the model and not learnt.
    learnt_turns = [len(context) + turn for turn, message in enumerate(messages) if not _is_masked(message)]
    tools = fields.pop("tools", None)
    return Record(
        location,
        messages=(*context, *messages),
        learnt_turns=learnt_turns,
        is_pair=not chat_keys,
        tools=tools,
        unused_keys=tuple(fields),
    )


def _pop_conversation(location: str, fields: dict[str, Any], key: str) -> list[ChatMessage]:
    turns = fields.pop(key)
    if not isinstance(turns, list):
        raise ConfigError(f"{location}: {key} should be a list, not {turns!r:.60}.")
    return [_parse_message(location, turn) for turn in turns]


def _pop_prompt_and_answer(
    location: str, fields: dict[str, Any], prompt_keys: list[str], answer_keys: list[str]
) -> list[ChatMessage]:
    if len(answer_keys) > 1:
        raise ConfigError(f"{location}: {' and '.join(answer_keys)} could each be the answer. Rename all but one.")
    prompt_parts = [_as_text(location, key, fields.pop(key)) for key in prompt_keys]
    prompt = "\n\n".join(filter(None, prompt_parts))
    answer = _as_text(location, answer_keys[0], fields.pop(answer_keys[0]))
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _pop_system_message(location: str, fields: dict[str, Any]) -> list[ChatMessage]:
    """Return a list with one message that joins the distinct system prompts, or an empty list."""
    distinct = dict.fromkeys(_as_text(location, key, fields.pop(key, None)) for key in SYSTEM_KEYS)
    content = "\n\n".join(filter(None, distinct))
    return [{"role": "system", "content": content}] if content else []


def _parse_history(location: str, turns: Any) -> list[ChatMessage]:
    """Parse the turns before the prompt, which are given as [prompt, answer] pairs or as messages."""
    if not isinstance(turns, list):
        turns = [turns] if turns else []
    messages = []
    for turn in turns:
        if isinstance(turn, dict):
            messages.append(_parse_message(location, turn))
        elif isinstance(turn, list) and len(turn) == 2:
            pair = zip(("user", "assistant"), turn, strict=True)
            messages += [{"role": role, "content": _as_text(location, "history", text)} for role, text in pair]
        else:
            raise ConfigError(f"{location}: history should list [prompt, answer] pairs or messages, not {turn!r:.60}.")
    return messages


def _is_marked_bad(location: str, fields: dict[str, Any]) -> bool:
    """Whether the answer is an example of what not to say, as data for preference training has them."""
    for key in [key for key in VERDICT_KEYS if key in fields]:
        verdict = str(fields[key]).strip().lower()
        if verdict in ("0", "0.0", "-1"):
            raise ConfigError(
                f"{location}: {key} is {verdict}, which may mark a wrong answer or be a class. Write false to leave the"
                " record out, or rename the key."
            )
        if verdict in ("true", "false"):
            del fields[key]
        if verdict == "false":
            return True
    return False


def _is_masked(message: ChatMessage) -> bool:
    """Whether a message is marked as not to be learnt."""
    return any(str(message.get(key)).lower() in ("false", "0", "0.0") for key in LOSS_MASK_KEYS)


def _normalize_fields(location: str, value: Any) -> dict[str, Any]:
    """Return an object's fields under lower-case keys. A null counts as absent, as in an export of mixed records."""
    if not isinstance(value, dict):
        raise ConfigError(f"{location}: there should be an object in braces, not {value!r:.60}.")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _parse_message(location: str, value: Any) -> ChatMessage:
    """Parse a message. ShareGPT's `from` and `value` become `role` and `content`; other keys go to the template."""
    fields = _normalize_fields(location, value)
    role = str(fields.pop("role", fields.pop("from", ""))).strip().lower()
    role = ROLE_ALIASES.get(role, role)
    if role not in KNOWN_ROLES:
        raise ConfigError(f"{location}: a message has the role {role!r:.60}. Use one of {', '.join(KNOWN_ROLES)}.")
    if not fields.keys() & {"content", "value", "tool_calls"}:
        raise ConfigError(f"{location}: a message of the {role} has no content.")
    return fields | {"role": role, "content": _as_text(location, "content", fields.get("content", fields.get("value")))}


def _as_text(location: str, key: str, value: Any) -> str:
    """Return a field as text. A number or a boolean is written as in JSON, and None is empty."""
    if value is None:
        return ""
    if isinstance(value, list | dict):
        raise ConfigError(f"{location}: {key} should be text, not {value!r:.60}.")
    text = value if isinstance(value, str) else json.dumps(value)
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise ConfigError(f"{location}: {key} has {surrogate[0]!a}, which is half of a character. Delete it.")
    return text
