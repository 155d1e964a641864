"""The tutorial works when it is followed from top to bottom, and its output is the real one but for the numbers."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.repository import ROOT
from support.run_folders import status
from support.waiting import wait_for

from dtrain.utils import seeding

BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)


def shape(text):
    """Without what depends on the machine: numbers, and with them alignment and the mark of a new best; the device."""
    text = re.sub(r"\d+([,.]\d+)*(e-\d+)?", "0", re.sub(r"^device .*", "device", text, flags=re.MULTILINE))
    return [" ".join(line.replace("*", "").split()) for line in text.splitlines()]


def fits(shown, real):
    """A line of three dots stands for any lines, and three dots within a line for any text."""
    lines = (r"(.*\n)*?" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + "\n" for line in shape(shown))
    return re.fullmatch("".join(lines), "".join(f"{line}\n" for line in shape(real)))


class Reader:
    """Does what each block says. Scripts run in this process, which has imported torch already."""

    def __init__(self, monkeypatch, capfd, stack):
        self.monkeypatch, self.capfd, self.stack = monkeypatch, capfd, stack
        self.other_terminal = None

    def follow(self, language, block):
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", block, re.MULTILINE):
                real = self.type(shlex.split(command), shown)
                assert fits(shown, real), f"$ {command}\n{real}"
        elif language == "diff":
            first, *lines = block.splitlines(keepends=True)
            file = Path(first.split()[1])
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        else:
            Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)

    def type(self, words, shown):
        if words[0] == "dtrain" or "--dashboard" in words:
            return self.in_a_process(words, shown)
        self.monkeypatch.setattr(sys, "argv", words[1:])
        self.monkeypatch.setattr(sys, "orig_argv", words)
        try:
            runpy.run_path(words[1], run_name="__main__")
        except SystemExit as exit_:
            assert exit_.code == ("FAILED" in shown), self.capfd.readouterr()
        finally:
            sys.modules.pop("digits", None)
        return self.capfd.readouterr().out

    def in_a_process(self, words, shown):
        """A command whose output trails off is left running, as in a terminal of its own."""
        command = [sys.executable, *["-m", "dtrain"] * (words[0] == "dtrain"), *words[1:]]
        if not shown.endswith("...\n"):
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            if words[-1] == "stop":
                assert self.other_terminal.wait() == 0
            return printed
        with Path("terminal.txt").open("w") as terminal:
            self.other_terminal = self.stack.enter_context(subprocess.Popen(command, stdout=terminal))
        self.stack.callback(self.other_terminal.terminate)
        screen = Path("terminal.txt").read_text
        wait_for(lambda: fits(shown, screen()) or self.other_terminal.poll() is not None)
        return screen()


@pytest.mark.slow
def test_the_tutorial(monkeypatch, capfd):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with ExitStack() as stack, seeding.fork_rng():
        reader = Reader(monkeypatch, capfd, stack)
        for language, block in BLOCKS:
            reader.follow(language, block)
    assert [status(f"runs/{run}")["state"] for run in ("a", "b", "final")] == ["stopped", "finished", "finished"]
    assert status("runs/final")["best"]["top1"] > 0.9


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        ("run a/b\nskipped\nloss  1e-05 at 1,200\n", True),
        ("run a/b\ncost 0.5 at 3\n", False),
        ("run a/b\nloss nan at 3\n", False),
        ("run a/b\nloss 0.5 at 3\nmore\n", False),
    ],
)
def test_only_numbers_and_what_is_left_out_may_differ(real, expected):
    assert bool(fits("run .../b\n...\nloss 0.5 * at 3\n", real)) == expected
