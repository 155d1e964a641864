import json
import logging
from pathlib import Path

import pytest
from support.tiny_lm import END, byte_tokenizer
from transformers import AutoTokenizer

import dtrain as dt
from dtrain.data.folds import Fold
from dtrain.data.sets import text_file

CHAT = (
    "{% for m in messages %}{{ raise_exception('No tools.') if m.role == 'tool' }}{{ m.role }}:{{ m.content }};"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
# As a reasoning model's, it writes the last answer otherwise than those before.
FORGETFUL = CHAT.replace("{{ m.content }}", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}")
TALK = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "e")]
MESSAGES = {"messages": [{"role": role, "content": content} for role, content in TALK]}
PAIR = '{"prompt": "é?", "completion": "yes"}'


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def load(content, name="a.jsonl", template=None, tokenizer=None, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dt.data.Text(tokenizer or byte_tokenizer(chat_template=template), name, **{"valid_fraction": 0} | options)


def shown(data, split="train"):
    """Each sample as its whole text and what is learnt of it, with $ for the end token."""
    texts = []
    for tokens, targets in getattr(data, f"{split}_samples"):
        assert ((targets[:-1] == tokens[1:]) | (targets[:-1] == -100)).all()
        parts = [*tokens, targets[-1]], targets[targets >= 0]
        texts.append(tuple(data.tokenizer.decode(part).replace(END, "$") for part in parts))
    return texts


@pytest.fixture
def warnings(caplog):
    return lambda: [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "abc", "id": 7}, ("abc$", "bc$")),
        ({"prompt": "q", "completion": "a"}, ("q\na$", "\na$")),
        ({"prompt": "q:", "completion": " a"}, ("q: a$", " a$")),
        ({"Question": "q", "Answer": 0, "text": "other"}, ("q\n0$", "\n0$")),
        ({"input": "q", "target": "a", "output": None}, ("q\na$", "\na$")),
        ({"input": "i", "instruction": "q", "output": "a"}, ("q\n\ni\na$", "\na$")),
        ({"instruction": "q", "context": "", "response": "a", "system": "s"}, ("s\n\nq\na$", "\na$")),
    ],
)
def test_only_answers_are_learnt_where_there_are_prompts(record, expected):
    assert shown(load(lines(record))) == [expected]


def test_a_token_that_spans_the_seam_is_the_answers():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    data = load(lines({"prompt": "Capital: ", "completion": "Paris"}), tokenizer=tokenizer)
    assert shown(data) == [("Capital: Paris$", " Paris$")]


def test_conversations_and_pairs_go_through_the_chat_template():
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    share_gpt = {"conversations": [{"from": names[role], "value": content} for role, content in TALK]}
    talk = "system:s;user:a;assistant:b;user:c;assistant:d;", "b;d;"
    assert shown(load(lines(MESSAGES, share_gpt) + PAIR, template=CHAT)) == [
        talk,
        talk,
        ("user:é?;assistant:yes;", "yes;"),
    ]
    assert shown(load(PAIR, template=CHAT, use_template=False)) == [("é?\nyes$", "\nyes$")]


def test_a_prompt_to_show_ends_before_the_first_answer_or_halfway_through_a_text():
    data = load(lines(MESSAGES, {"text": "abcd"}), template=CHAT, valid_text="a.jsonl")
    texts = [tuple(map(data.tokenizer.decode, pair)) for pair in data.prompts(5)]
    assert texts == [("system:s;user:a;assistant:", "b;"), ("abc", f"d{END}")]


def test_each_answer_is_learnt_as_it_is_generated_where_the_template_rewrites_history():
    assert shown(load(lines(MESSAGES), template=FORGETFUL)) == [
        ("system:s;user:a;assistant:~b;", "~b;"),
        ("system:s;user:a;assistant:b;user:c;assistant:~d;", "~d;"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", f"\ufeff\r\n{PAIR}\r\n  \r\n\ufeff{PAIR}", {}),
        ("a.txt", f"{PAIR}\n{PAIR}\n", {}),
        ("a.json", json.dumps([json.loads(PAIR)] * 2, indent=2), {}),
        ("a.jsonl", f"{PAIR}\n{PAIR}".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_records_are_the_same_however_they_were_saved(name, content, options):
    assert shown(load(content, name, **options)) == [("é?\nyes$", "\nyes$")] * 2


def test_a_text_is_read_by_paragraphs_and_loses_nothing_to_max_length(warnings):
    data = load("\ufeffab \r\n c\r\n \r\n\r\n0123456789\r\n", "a.txt", max_length=6)
    assert shown(data) == [("ab\n c$", "b\n c$"), ("012345", "12345"), ("56789$", "6789$")]
    assert not warnings()


def test_records_that_are_cut_or_left_out_are_counted(warnings):
    pairs = [("q", "a"), ("q", " "), ("q", "long answer"), ("long prompt", "a"), ("prompt", "a")]
    data = load(lines(*({"prompt": q, "completion": a} for q, a in pairs)), max_length=6)
    assert shown(data) == [("q\na$", "\na$"), ("q\nlong", "\nlong")]
    assert warnings() == [
        "Records with no text or no answer are left out: 1, the first in a.jsonl, line 2.",
        "Records whose answer begins after max_length = 6 tokens are left out: 2, the first in a.jsonl, line 4.",
        "Records of over max_length = 6 tokens lose their end: 1, the first in a.jsonl, line 3.",
    ]


def test_whole_records_are_held_out_by_the_seed_or_given_as_a_file():
    content = "\n\n".join(letter * 9 for letter in "abcdefghijklmnopqrst")

    def letters(split, **options):
        return {text[0] for text, _ in shown(load(content, "a.txt", max_length=4, **options), split)}

    held = letters("valid", valid_fraction=0.25)
    assert len(held) == 5 and held.isdisjoint(letters("train", valid_fraction=0.25))
    assert held == letters("valid", valid_fraction=0.25) != letters("valid", valid_fraction=0.25, random_seed=1)
    assert len(letters("valid", valid_fraction=0.001)) == 1
    Path("b.txt").write_text("zz")
    assert letters("valid", valid_text="b.txt") == {"z"}
    assert len(letters("train", valid_text="b.txt", valid_fraction=0.5)) == 20


def test_passes_are_of_like_length_and_padding_is_no_target():
    data = load("\n\n".join("x" * size for size in (3, 90, 4, 5, 100, 2)), "a.txt")
    assert [(tuple(tokens.shape), int((targets >= 0).sum())) for tokens, targets in data.train] == [
        ((2, 100), 190),
        ((4, 5), 14),
    ]


@pytest.mark.parametrize(
    ("third_line", "message"),
    [
        (b'{"prompt": "q", "completion": "a"\n' + PAIR.encode(), "is not JSON"),
        (b"{'text': 'a'}", "is not JSON"),
        (b'"words"', "there should be an object"),
        (b'{"text": "\xe9"}', "not text in utf-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "q", "text": "a"}', "it has values for prompt, text"),
        (b'{"problem": "q", "solution": "a", "answer": "b"}', "answer and solution could each"),
        (b'{"prompt": "q", "completion": ["a"]}', "completion should be text"),
        (b'{"messages": "hello"}', "should be a list"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "the role 'asistant'"),
        (b'{"messages": [{"role": "user", "text": "a"}]}', "has no content"),
        (b'{"messages": [{"role": "tool", "content": "a"}, {"role": "gpt", "content": "b"}]}', "refuses it: No tools"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(third_line, message):
    with pytest.raises(dt.ConfigError, match=f"^a.jsonl, line 3: .*{message}"):
        load(PAIR.encode() + b"\n\n" + third_line, template=CHAT)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (" \n", {}, "a.jsonl is empty"),
        (PAIR, {"max_length": 2}, "every answer begins after max_length = 2"),
        (PAIR, {"valid_fraction": 0.1}, "none can be held out"),
        (PAIR, {"valid_text": "absent.txt"}, "absent.txt cannot be read"),
        (PAIR.encode("utf-16"), {}, "line 1: .* set encoding"),
        (lines(MESSAGES), {}, "line 1: messages need a chat template"),
        ("prompt,completion\nq,a", {"name": "a.csv"}, "is a table"),
        ("x" * 1001, {}, "over the limit"),
    ],
)
def test_a_file_that_cannot_be_learnt_from_is_refused(content, options, message, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 1000)
    with pytest.raises(dt.ConfigError, match=message):
        load(content, **options)


def test_nan_is_an_empty_cell():
    record = {"instruction": "a", "input": float("nan"), "output": "NaN"}
    assert shown(load(lines(record))) == [("a\nNaN$", "\nNaN$")]


ASKED = {"prompt": "c", "completion": "d"}


@pytest.mark.parametrize("system", ["system", "system_prompt", "System_Message"])
@pytest.mark.parametrize("history", [[["a", "b"]], MESSAGES["messages"][1:3]])
def test_a_system_prompt_and_a_history_are_read_and_not_learnt(system, history, warnings):
    content = lines(ASKED | {system: "s", "history": history})
    assert shown(load(content, template=CHAT)) == [("system:s;user:a;assistant:b;user:c;assistant:d;", "d;")]
    assert shown(load(content)) == [("s\n\na\n\nb\n\nc\nd$", "\nd$")]
    assert not warnings()


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "False"}, {"kto_tag": False}, {"is_correct": False}])
def test_an_answer_that_is_marked_as_false_is_not_learnt(mark, warnings):
    data = load(lines(ASKED | {"label": True}, ASKED | mark, MESSAGES | mark), template=CHAT)
    assert shown(data) == [("user:c;assistant:d;", "d;")]
    assert warnings() == ["Records whose answer is marked as false are left out: 2, the first in a.jsonl, line 2."]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}])
def test_a_turn_that_is_marked_is_read_and_not_learnt(mark):
    messages = [message | mark if message["content"] == "b" else message for message in MESSAGES["messages"]]
    data = load(lines({"messages": messages}), template=CHAT)
    assert shown(data) == [("system:s;user:a;assistant:b;user:c;assistant:d;", "d;")]


def test_the_keys_that_are_passed_over_are_named_once(warnings):
    load(lines(ASKED | {"id": 1, "hint": "h"}, ASKED | {"id": 2}, {"text": "t", "title": "x", "label": False}))
    assert warnings() == [
        "a.jsonl: these keys are passed over, so the model does not see them: id, hint, title, label."
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines(ASKED | {"choices": ["x", "y"]}), "line 1: the model would not see its choices"),
        ("a.jsonl", lines(ASKED | {"options": {"A": "x"}}), "would not see its options"),
        ("a.jsonl", lines(ASKED | {"history": "before"}), "history should list"),
        ("a.jsonl", lines(ASKED | {"label": 0}), "may mark a wrong answer or be a class"),
        ("a.jsonl", lines(ASKED | {"label": False}), "every answer is marked as false"),
        ("a.json", f"[{PAIR},\n{PAIR}", "seems to be cut off"),
        ("a.json", f"[{PAIR},\n", "seems to be cut off"),
        ("a.json", f"{PAIR},\n{PAIR}]", "seems to be cut off"),
        ("a.txt", f"{ASKED}\n{ASKED}\n", "a dict that Python has printed"),
        ("a.txt", str([ASKED]), "a dict that Python has printed"),
        ("a.txt", f"My data\n{PAIR}\n{PAIR}\n", "line 1: 'My data.* is not JSON"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(name, content, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        load(content, name)


def test_the_samples_of_one_record_are_in_one_fold():
    data = load(lines(*[MESSAGES] * 5), template=FORGETFUL)
    data.use_fold(Fold(0, 2))
    by_record = data.held_out.mask.reshape(5, -1)
    assert by_record.shape[1] > 1 and (by_record.any(1) == by_record.all(1)).all()
