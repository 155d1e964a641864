"""The journal's one reader: tailing, torn lines, and a file that is replaced."""

import random
from pathlib import Path

import pytest

from dtrain.link import journal
from dtrain.link.journal import JOURNAL, Journal, Reader
from dtrain.link.messages import encode
from dtrain.link.view import View, pop_after_step

pytestmark = pytest.mark.quick

RUN = Path()


class Steps(View):
    IGNORED = ("sys",)

    def clear(self):
        super().clear()
        self.steps = []

    def _add(self, messages):
        self.steps += [message["s"] for message in messages if message["t"] in ("tb", "sys")]

    def _rewind(self, step, cause):
        pop_after_step(self.steps, step, int)


def lines(*steps, kind="tb"):
    return b"".join(encode(kind, s=step, ts=0) for step in steps)


def append(content):
    with Path(JOURNAL).open("ab") as file:
        file.write(content)


def steps(messages):
    return [message["s"] for message in messages]


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_gets_each_message_once_however_the_writes_are_cut(seed):
    draw, content, reader, seen = random.Random(seed), lines(*range(200)), Reader(RUN), []
    while content:
        seen += reader.messages()
        cut = draw.randint(1, 100)
        append(content[:cut])
        content = content[cut:]
    assert steps([*seen, *reader.messages()]) == list(range(200))
    assert reader.offset == Path(JOURNAL).stat().st_size


def test_a_line_torn_at_any_byte_costs_no_other_and_reads_the_same_after_the_next_start():
    line = encode("tb", s=2, losses=[1.5, 2], note="a, b")
    for length in range(len(line)):
        Path(JOURNAL).write_bytes(lines(1) + line[:length])
        before = steps(journal.read(RUN))
        assert before == ([1, 2] if length == len(line) - 1 else [1])
        (writer := Journal(RUN)).append(lines(3, 4))
        writer.close()
        assert steps(journal.read(RUN)) == steps(Reader(RUN).messages(("tb",))) == [*before, 3, 4]


def test_lines_that_are_no_message_are_passed_over():
    append(lines(1) + b'3\n\n["tb"]\n\xff\x00\n' + lines(2))
    assert steps(journal.read(RUN)) == [1, 2]


def test_a_reader_begins_with_the_line_that_holds_its_offset():
    append(lines(1, 2) + lines(3)[:9])
    length = len(lines(1))
    offsets = [0, length - 1, length, length + 1, None, 10 * length]
    readers = [Reader(RUN, offset) for offset in offsets]
    append(lines(3)[9:])
    assert [steps(reader.messages())[0] for reader in readers] == [1, 1, 2, 2, 3, 1]


@pytest.mark.parametrize("other", [(), (7,), (7, 8, 9), (7, 8, 9, 10)])
def test_a_view_starts_over_when_the_journal_is_replaced_or_shortened(other):
    append(lines(1, 2, 3))
    reader, view = Reader(RUN), Steps()
    assert reader.feed(view) and not reader.feed(view)
    Path("other").write_bytes(lines(*other))
    Path("other").replace(JOURNAL)
    reader.feed(view)
    assert view.steps == list(other)


def test_a_start_a_rollback_and_a_rewind_abandon_the_steps_beyond_theirs():
    reader, view = Reader(RUN), Steps()
    append(lines(1, 2, 3, 4) + lines(4, kind="sys"))
    for line, left in [
        (encode("ack", s=0, a="rollback", ok=False), [1, 2, 3, 4]),
        (encode("ack", s=0, a="save", ok=True), [1, 2, 3, 4]),
        (encode("start", s=3), [1, 2, 3]),
        (encode("ack", s=2, a="rollback", ok=True), [1, 2]),
        (encode("rewind", s=1) + lines(2), [1, 2]),
    ]:
        append(line)
        reader.feed(view)
        assert view.steps == left


@pytest.mark.parametrize(("kind", "steps"), [("", [1, 2]), ((), [1, 2]), ("tm", [2]), (("tb", "sys"), [1])])
def test_an_empty_kind_reads_every_message(kind, steps):
    append(lines(1) + lines(2, kind="tm"))
    assert [message["s"] for message in journal.read(RUN, kind)] == steps
