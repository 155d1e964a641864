"""A text or JSON Lines file as records: plain texts, prompts with their answers, and conversations."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dtrain import log
from dtrain.config.paths import local_path
from dtrain.errors import ConfigError

MAX_BYTES = 1 << 30
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "context", "input")  # joined in this order
ANSWERS = ("completion", "response", "output", "answer", "target", "solution")
CONVERSATIONS = ("messages", "conversations")
SYSTEMS = ("system", "system_prompt", "system_message")
CHOICES = ("choices", "options")
VERDICTS = ("label", "kto_tag", "correct", "is_correct")  # false says that a record's answer is a bad one
TURN_MARKS = ("weight", "train", "label", "loss")  # false or 0 says that a message is not to be learnt
HEAD = 1 << 16  # characters that tell lines of objects from prose
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")  # so one array of them is read too, and files that were joined

ChatMessage = dict[str, Any]


class Record(NamedTuple):
    """It has either `text` or `messages`, unless it is `rejected`."""

    place: str  # the file and the line
    text: str = ""
    messages: tuple[ChatMessage, ...] = ()
    learnt: Sequence[int] = ()  # the places among the messages at which an answer is to be learnt
    is_pair: bool = False  # whether the messages are one prompt and its answer, which need no chat template
    tools: Any = None
    rejected: bool = False  # whether its answer is marked as a bad one
    passed_over: tuple[str, ...] = ()  # its keys that are not used


def read_records(path: Path | str, encoding: str | None = None) -> list[Record]:
    """Each JSON object is a record. In any other file each paragraph is one."""
    path = local_path(path, "The text").expanduser()
    content = _content(path, encoding or "utf-8")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _looks_like_objects(content):
        records = [_record(f"{path}, line {line}", fields) for line, fields in _objects(path, content)]
    else:
        records = [Record(f"{path}, line {line}", text) for line, text in _paragraphs(content)]
    if not records:
        raise ConfigError(f"{path} is empty.")
    if unused := dict.fromkeys(key for record in records for key in record.passed_over):
        log.data.warning(
            "%s: these keys are passed over, so the model does not see them: %.500s.", path, ", ".join(unused)
        )
    return records


def _content(path: Path, encoding: str) -> str:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise ConfigError(f"{path} is a table. Save it as JSON Lines, with an object for each row.")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ConfigError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES:,}. Use a part of it.")
        content = path.read_text(encoding, "surrogateescape")
    except (OSError, LookupError, UnicodeError) as error:
        raise ConfigError(f"{path.absolute()} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if bad := re.search("[\0\udc80-\udcff]", content):
        line = content.count("\n", 0, bad.start()) + 1
        raise ConfigError(f"{path}, line {line}: this is not text in {encoding}. Save it as UTF-8, or set encoding.")
    return content.removeprefix("\ufeff")


def _paragraphs(content: str) -> Iterator[tuple[int, str]]:
    lines: list[str] = []
    for number, line in enumerate([*content.split("\n"), ""], 1):
        if line.strip():
            lines.append(line.rstrip())
        elif lines:
            yield number - len(lines), "\n".join(lines)
            lines = []


def _looks_like_objects(content: str) -> bool:
    """It begins as JSON or as Python's dicts do, or most of its lines are such objects."""
    if re.match(r"""\s*(\[\s*)?\{\s*("|'[^'\n]*'\s*:)""", content):
        return True
    lines = [line.strip() for line in content[:HEAD].split("\n") if line.strip()]
    return 2 * sum(bool(re.fullmatch(r"""\{\s*["'].*\},?""", line)) for line in lines) > len(lines)


def _objects(path: Path, content: str) -> Iterator[tuple[int, Any]]:
    """Each with the line that it begins on. NaN is null, since that is how pandas has an empty cell."""
    decoder = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
    line, start, end, open_arrays = 1, 0, 0, 0
    while gap := _BETWEEN_OBJECTS.match(content, end):
        open_arrays += gap[0].count("[") - gap[0].count("]")
        if gap.end() == len(content):
            break
        line, start = line + content.count("\n", start, gap.end()), gap.end()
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


def _record(place: str, value: Any) -> Record:
    """Each key is taken out of the fields as it is used. What is left has been passed over."""
    fields = _fields(place, value)
    prompts, answers, chats = ([key for key in keys if key in fields] for keys in (PROMPTS, ANSWERS, CONVERSATIONS))
    if chats:
        if not isinstance(turns := fields.pop(chats[0]), list):
            raise ConfigError(f"{place}: {chats[0]} should be a list, not {turns!r:.60}.")
        messages = [_message(place, turn) for turn in turns]
    elif prompts and len(answers) > 1:
        raise ConfigError(f"{place}: {' and '.join(answers)} could each be the answer. Rename all but one.")
    elif prompts and answers:
        prompt = "\n\n".join(filter(None, [_text(place, key, fields.pop(key)) for key in prompts]))
        answer = _text(place, answers[0], fields.pop(answers[0]))
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    elif "text" in fields and not (prompts or answers):
        return Record(place, _text(place, "text", fields.pop("text")), passed_over=tuple(fields))
    else:
        raise ConfigError(
            f"{place}: it has values for {', '.join(fields) or 'no key':.200}. Give text, or messages, or a prompt"
            f" ({', '.join(PROMPTS)}) with its answer ({', '.join(ANSWERS)})."
        )
    if choices := next((key for key in CHOICES if fields.get(key)), None):
        raise ConfigError(
            f"{place}: the model would not see its {choices}. Write them into the prompt, as you will when you use the"
            " model, and delete the key."
        )
    systems = dict.fromkeys(_text(place, key, fields.pop(key, None)) for key in SYSTEMS)
    before = [{"role": "system", "content": system}] if (system := "\n\n".join(filter(None, systems))) else []
    before += _history(place, fields.pop("history", None))
    if _is_marked_bad(place, fields):
        return Record(place, rejected=True)
    # An earlier turn, and one that is marked, is read by the model and not learnt.
    learnt = [len(before) + turn for turn, message in enumerate(messages) if not _is_masked(message)]
    tools = fields.pop("tools", None)
    return Record(
        place, messages=(*before, *messages), learnt=learnt, is_pair=not chats, tools=tools, passed_over=tuple(fields)
    )


def _history(place: str, turns: Any) -> list[ChatMessage]:
    """The turns before the prompt, as [prompt, answer] pairs or as messages."""
    messages = []
    for turn in turns if isinstance(turns, list) else filter(None, [turns]):
        if isinstance(turn, dict):
            messages.append(_message(place, turn))
        elif isinstance(turn, list) and len(turn) == 2:
            pair = zip(("user", "assistant"), turn, strict=True)
            messages += [{"role": role, "content": _text(place, "history", text)} for role, text in pair]
        else:
            raise ConfigError(f"{place}: history should list [prompt, answer] pairs or messages, not {turn!r:.60}.")
    return messages


def _is_marked_bad(place: str, fields: dict[str, Any]) -> bool:
    """Whether the answer is an example of what not to say, as data for preference training has them."""
    for key in [key for key in VERDICTS if key in fields]:
        verdict = str(fields[key]).strip().lower()
        if verdict in ("0", "0.0", "-1"):
            raise ConfigError(
                f"{place}: {key} is {verdict}, which may mark a wrong answer or be a class. Write false to leave the"
                " record out, or rename the key."
            )
        if verdict in ("true", "false"):
            del fields[key]
        if verdict == "false":
            return True
    return False


def _is_masked(message: ChatMessage) -> bool:
    return any(str(message.get(key)).lower() in ("false", "0", "0.0") for key in TURN_MARKS)


def _fields(place: str, value: Any) -> dict[str, Any]:
    """Keys match whatever their letter case. A null is a key that is not there, as in an export of mixed records."""
    if not isinstance(value, dict):
        raise ConfigError(f"{place}: there should be an object in braces, not {value!r:.60}.")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _message(place: str, value: Any) -> ChatMessage:
    """ShareGPT's `from` and `value` become `role` and `content`. Other keys are left to the chat template."""
    fields = _fields(place, value)
    role = str(fields.pop("role", fields.pop("from", ""))).strip().lower()
    if (role := ROLES.get(role, role)) not in KNOWN_ROLES:
        raise ConfigError(f"{place}: a message has the role {role!r:.60}. Use one of {', '.join(KNOWN_ROLES)}.")
    if not fields.keys() & {"content", "value", "tool_calls"}:
        raise ConfigError(f"{place}: a message of the {role} has no content.")
    return fields | {"role": role, "content": _text(place, "content", fields.get("content", fields.get("value")))}


def _text(place: str, key: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ConfigError(f"{place}: {key} should be text, not {value!r:.60}.")
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    if half := re.search("[\ud800-\udfff]", text):
        raise ConfigError(f"{place}: {key} has {half[0]!a}, which is half of a character. Delete it.")
    return text
