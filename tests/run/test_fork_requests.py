"""A live run starts forks of itself, and the commands that it prints run in a fresh shell."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.commands import ctl, exit_status, start
from support.estimators import Noisy
from support.fork_app import APP, LAST_STEP, PAUSE_STEP, in_fresh_shell, paused_app
from support.hooks import At, by_hand, hooked
from support.run_folders import assert_same, events, weights
from support.waiting import wait_for

import dtrain as dt
from dtrain.errors import ConfigError
from dtrain.link.address import Link
from dtrain.link.client import Client
from dtrain.link.folders import find_runs, status_of
from dtrain.link.messages import MAX_FORKS, Command
from dtrain.run.invocation import Invocation


def wait_until(folder, state):
    wait_for(lambda: status_of(Path(folder))["state"] == state)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    with paused_app(tmp_path_factory.mktemp("project"), "--api_key", "hunter2hunter2") as process:
        yield process


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["nois=1"], "nois is not a setting. Did you mean noise?"),
        (["noise=3"], "less than or equal to 2"),
        (["lr=-1"], "greater than or equal to 0"),
        (["noise=1 --model_dir=b"], "valid number"),
        (["--model_dir=b"], "not a setting and its value"),
        (["flavour=a\nb"], "not a setting and its value"),
        (["config=b.ini"], "config is not a setting"),
        (["model_dir=b"], "is a path"),
        (["table=b"], "is a path"),
        (["init_from=b"], "is a path"),
        (["host=localhost"], "where or how a run is carried out"),
        (["fork_at=1"], "where or how a run is carried out"),
        (["api_key=b"], "is a secret"),
        (["flavour=../b"], "could be a path or code"),
        (["flavour=print(1)"], "could be a path or code"),
        (["flavour=runs"], "could be a path or code"),
        (["dataset=other/b"], "could be a path or code"),
        (["7"], "there is no checkpoint of step 7"),
        (["6@5"], "the run has no line 5"),
        (["noise"], "fork takes now, best or the step"),
    ],
)
def test_nothing_starts_for_a_bad_request(parent, words, why, capsys):
    assert ctl(parent.folder, "fork", *words) == 2
    assert why in capsys.readouterr().err
    assert not psutil.Process(parent.pid).children()
    assert list(parent.folder.parent.iterdir()) == [parent.folder]


@pytest.mark.parametrize("value", [None, "now", {"at": 5}, {"settings": {"noise": [1]}}, {"words": ["sh"]}])
def test_a_malformed_order_is_no_command(value):
    with pytest.raises(ConfigError):
        Command.read({"a": "fork", "val": value})


def test_nothing_starts_without_the_token(parent):
    with pytest.raises(ConfigError, match="the token is wrong"):
        Client(Link.load(parent.folder).address, "guess").send("fork")
    assert not psutil.Process(parent.pid).children()


@pytest.mark.slow
def test_forks_are_limited_say_why_they_fail_and_outlive_a_killed_parent(tmp_path, capsys):
    with paused_app(tmp_path, "--keep=1") as parent:
        assert ctl("runs/a", "fork", "flavour=sour") == 2
        assert "could not start: RuntimeError: no sour models. Its output is in" in capsys.readouterr().err

        Path("hold forks").touch()
        for _ in range(MAX_FORKS):
            assert ctl("runs/a", "fork") == 0
        assert f"runs/a-fork-2 trains from step {PAUSE_STEP}" in capsys.readouterr().out
        wait_until("runs/a-fork-2", "paused")
        assert ctl("runs/a", "fork") == 2
        assert "Stop one of a-fork-2, a-fork-3, a-fork-4" in capsys.readouterr().err

        assert ctl("runs/a", "resume") == 0
        wait_for(lambda: status_of(parent.folder)["step"] == LAST_STEP - 1)
        parent.kill()
        wait_until("runs/a", "dead")
        assert ctl("runs/a-fork-2", "resume") == 0
        wait_until("runs/a-fork-2", "finished")


@pytest.mark.slow
@pytest.mark.parametrize(("under", "flags"), [("torchrun", []), ("", ["--nproc=2"])], ids=["torchrun", "nproc"])
def test_a_fork_of_two_ranks_has_two_and_the_bits_of_one_by_hand(tmp_path, under, flags, capsys):
    with paused_app(tmp_path, *flags, under=under) as parent:
        changes = ["lr=0.02", "momentum=0.5"]
        assert ctl("runs/a", "fork", *changes) == 0
        assert ctl("runs/a", "set", "momentum", "0.7") == 0
        assert ctl("runs/a", "stop") == 0
        assert parent.wait() == 0
        wait_until("runs/a-fork-1", "finished")

        capsys.readouterr()
        assert ctl("runs/a", "fork", PAUSE_STEP, *changes) == 0
        in_fresh_shell(capsys.readouterr().out.splitlines()[-1])
        (by_command,) = Path("runs").glob("a-at-*")
        assert_same(weights(by_command), weights("runs/a-fork-1"))

        in_fresh_shell(re.search("To resume: (.*)", parent.printed())[1])
        for folder in ("runs/a", "runs/a-fork-1", by_command):
            assert (status_of(Path(folder))["step"], events(folder, "start")[-1]["workers"]) == (LAST_STEP, 2)


@pytest.mark.slow
def test_a_fork_of_a_run_in_object_storage_lies_beside_it_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url = f"file://{tmp_path}/bucket/a"
    with paused_app(tmp_path, "--model_dir", url, run=url):
        assert ctl(url, "fork", "lr=0.02") == 0
        fork = re.search(r"(file://\S+) trains", capsys.readouterr().out)[1]
        wait_for(lambda: ctl(fork, "status") == 0 and "finished" in capsys.readouterr().out)
        assert Path(fork.removeprefix("file://")).parent == tmp_path / "bucket"
        wait_for(Path(fork.removeprefix("file://")).is_dir)


@pytest.mark.slow
def test_secrets_reach_a_fork_and_a_resume_and_no_file(tmp_path):
    Path("keys.ini").write_text("[args]\napi_key = hunter2hunter2\nlr_initial = 0.03\n")
    with paused_app(tmp_path, "-c", "keys.ini", "--set", "db.password=swordfish99") as parent:
        assert ctl("runs/a", "fork") == 0
        wait_until("runs/a-fork-1", "finished")
        assert ctl("runs/a", "stop") == 0
        parent.wait()
    Path("keys.ini").write_text("[args]\napi_key = hunter2hunter2\nlr_initial = 5\n")
    in_fresh_shell(re.search("To resume: (.*)", parent.printed())[1], DB_PASSWORD="swordfish99")
    assert_same(weights("runs/a"), weights("runs/a-fork-1"))
    for file in filter(Path.is_file, Path("runs").rglob("*")):
        assert not re.search(b"hunter2|swordfish", file.read_bytes()), file


@pytest.mark.slow
def test_a_script_that_chooses_the_folder_starts_no_fork(tmp_path, capsys):
    script = APP.replace("dt.main(App, parser.parse_known_args()[1])", "dt.main(App, ['--model_dir', 'runs/a'])")
    with paused_app(tmp_path, script=script) as parent:
        starts = events(parent.folder, "start")
        assert ctl("runs/a", "fork") == 2
        assert "does not take model_dir from its command line" in capsys.readouterr().err
        assert events(parent.folder, "start") == starts


@pytest.mark.slow
def test_under_horovodrun_the_commands_have_its_words(tmp_path, capsys):
    with paused_app(tmp_path, under="horovodrun") as parent:
        assert ctl("runs/a", "fork") == 0
        why, fork = capsys.readouterr().out.splitlines()
        assert "Nothing was started: horovodrun has placed the run's ranks" in why
        in_fresh_shell(fork)
        assert ctl("runs/a", "stop") == 0
        parent.wait()
    in_fresh_shell(re.search("To resume: (.*)", parent.printed())[1])
    assert [events(run, "start")[-1]["workers"] for run in Path("runs").iterdir()] == [2, 2]
    assert_same(weights("runs/a"), weights(f"runs/a-at-{PAUSE_STEP}"))


@pytest.mark.slow
def test_a_parent_keeps_the_checkpoint_of_a_starting_fork_and_may_finish_first(tmp_path):
    gate = "import sys, time\nwhile '--fork_at=12@0' in sys.argv and not Path('go').exists():\n    time.sleep(0.05)\n"
    script = APP.replace("class PauseParent", f"{gate}class PauseParent")
    with paused_app(tmp_path, "--keep=1", script=script) as parent, ThreadPoolExecutor() as pool:
        with Client(parent.folder) as client:
            answer = pool.submit(client.send, "fork", timeout=600)
            try:
                wait_for(Path("runs/a-fork-1").exists)
                assert ctl("runs/a", "resume") == 0
                assert parent.wait() == 0
            finally:
                Path("go").touch()
            assert answer.result()["starting"]
        assert "These forks train on" in parent.printed()
        wait_until("runs/a-fork-1", "finished")
    assert [start["s"] for start in events("runs/a-fork-1", "start")] == [PAUSE_STEP]
    assert_same(weights("runs/a-fork-1"), weights("runs/a"))


@pytest.mark.slow
def test_a_trial_is_forked_by_a_command_without_its_study(capsys):
    Path("app.py").write_text(APP)
    Path("study.ini").write_text("[sweep]\nmomentum = [0.5]\n")
    study = start("app.py", "sweep", "--own=1", "-c", "study.ini", "--model_dir=study", "--keep=9")
    assert study.wait() == 0, study.stdout.read()
    study.stdout.close()
    (trial,) = find_runs(Path("study"))
    assert "is a trial" in events(trial, "start")[-1]["no_forks"]
    assert ctl(trial, "fork", 12) == 0
    in_fresh_shell(capsys.readouterr().out.splitlines()[-1])
    assert_same(weights(f"{trial}-at-12"), weights(trial))


def test_a_run_from_python_says_why_it_starts_no_fork_and_gives_the_keywords(capsys):
    def ask(trainer):
        assert ctl("a", "fork", "6", "lr=0.5") == 0

    dt.train(hooked(Noisy, At(14, ask), by_hand(15, "fork")), model_dir="a", max_ep=3, keep=9)
    printed = capsys.readouterr().out
    assert "Nothing was started: the run was started from Python" in printed
    assert (
        f"fork_lr='0.5', model_dir='{Path.cwd()}/a-at-6-lr=0.5', fork_from='{Path.cwd()}/a', fork_at='6@0'" in printed
    )
    assert [ack["ok"] for ack in events("a", "ack") if ack["a"] == "fork"] == [False]


@pytest.mark.parametrize(
    ("typed", "parsed", "words"),
    [
        ("app.py -c a.ini --lr_initial 5", "-c a.ini --lr_initial 5", "app.py"),
        ("-O -X dev app.py train", "train", "-O -X dev app.py"),
        ("-m project.app --own 1 --max_ep 1", "--max_ep 1", "-m project.app --own 1"),
        ("app.py --max_ep 1", "-c a.ini --max_ep 1", "app.py"),
        ("app.py --max_ep 1", "--max_ep 1 --model_dir a", None),
        ("app.py", "--model_dir a", None),
        ("app.py fast", "--max_ep 1", None),
        ("-c pass", "", None),
    ],
)
def test_an_invocation_has_the_words_that_are_not_dtrains(monkeypatch, typed, parsed, words):
    monkeypatch.setattr(sys, "orig_argv", ["python", *typed.split()])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/elsewhere/main.py", raising=False)
    invocation = Invocation.of_process(parsed.split())
    assert (invocation and invocation.words) == (words and [sys.executable, *words.split()])


def test_under_srun_the_command_has_as_many_tasks(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "app.py"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/elsewhere/main.py", raising=False)
    for name, value in {"PROCID": "0", "STEP_NUM_TASKS": "4", "STEP_NUM_NODES": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert Invocation.of_process([]).words == ["srun", "--nodes=2", "--ntasks=4", sys.executable, "app.py"]


def test_a_place_means_the_same_weights_after_a_rollback_and_without_its_checkpoint():
    dt.train(Noisy, model_dir="a", max_ep=3, keep=9)
    expected = dt.train(Noisy, fork_from="a", fork_at="12@0", model_dir="before")
    assert ctl("a", "rollback", "6") == 0
    dt.train(Noisy, model_dir="a", lr_initial=0.5)
    assert_same(dt.train(Noisy, fork_from="a", fork_at="12@0", model_dir="after"), weights(expected))
    shutil.rmtree("a/checkpoints/step-00000012")
    assert_same(dt.train(Noisy, fork_from="a", fork_at="12@0", model_dir="replayed"), weights(expected))
    with pytest.raises(ConfigError, match="no step 19 on line 0"):
        dt.train(Noisy, fork_from="a", fork_at="19@0")


def test_fork_lr_is_the_command_lr_and_a_flag_undoes_the_parents_steering():
    dt.train(hooked(Noisy, by_hand(3, "set momentum 0.5")), model_dir="a", max_ep=3, momentum=0.8, keep=9)
    steering = by_hand(3, "set momentum 0.5"), by_hand(12, "set momentum 0.8"), by_hand(12, "lr 0.02")
    expected = dt.train(hooked(Noisy, *steering), model_dir="b", max_ep=3, momentum=0.8)
    assert (
        exit_status(Noisy, "--model_dir=c", "--fork_from=a", "--fork_at=12@0", "--fork_lr=0.02", "--momentum=0.8") == 0
    )
    assert_same(weights("c"), weights(expected))
