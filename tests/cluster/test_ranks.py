"""One set of tests over both back ends, under their real launchers."""

import json
import re
import subprocess

import pytest
import torch
from support.commands import launcher
from support.estimators import Noisy, Plain, Tokens, Wide, points
from support.repository import ROOT
from support.run_folders import assert_same, checkpoints, events, status
from support.scenarios import equality, resuming

import dtrain as dt

LAUNCHERS = ["horovodrun", "torchrun"]
OTHERS = """overlap noisy resumed scaled half_exchange overflow_on_one_rank gan_with_batchnorm sharded_stream steered
signalled stopped_by_one_rank late_change drifting diverging_on_one_rank scheduling straggling wide left_behind
rescued forked ungathered overlap_after_gather different_batchnorms change_then_save_on_one_rank random_commands
rollback_from_one_rank retested compiled"""


def launch(name, size, *scenes, folder=".", options=()):
    command = [*launcher(name, size, *options), ROOT / "tests/support/scenarios/run.py", *scenes]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


class Job:
    def __init__(self, launcher, size, folder, *names):
        self.size, self.folder = size, folder
        code, self.output = launch(launcher, size, *names, folder=folder)
        assert code == 0, "\n".join(line for line in self.output.splitlines() if "^^" not in line)[-9000:]

    def __truediv__(self, name):
        return self.folder / name

    def returned(self, name):
        return [json.loads((self / f"{name}.{rank}.json").read_text()) for rank in range(self.size)]


JOBS = [
    pytest.param((name, size), id=f"{name}-np{size}", marks=pytest.mark.slow if size == 3 else ())
    for name in LAUNCHERS
    for size in (2, 3)
]


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    return Job(*request.param, tmp_path_factory.mktemp("job"), *equality.EQUAL, *OTHERS.split())


@pytest.mark.parametrize("name", equality.EQUAL)
def test_several_ranks_give_the_weights_and_scores_of_one(job, name):
    with dt.ctx(model_dir="alone"):
        scores = equality.equal(name)
    assert_same(job / name, "alone", 1e-9)
    assert job.returned(name) == [pytest.approx(scores, rel=1e-7)] * job.size
    assert status(job / name)["workers"] == job.size


@pytest.mark.parametrize("name", ["overlap", "overlap_after_gather"])
def test_gradients_leave_while_the_backward_pass_goes_on(job, name):
    assert job.returned(name) == [[pytest.approx(3, abs=1)] * 18] * job.size
    assert_same(job / name, dt.train(Plain, samples=60), 1e-9)


def test_compiled_ranks_give_the_weights_of_one_eager_rank(job):
    assert job.returned("compiled") == [["passes"] * 14] * job.size
    assert_same(job / "compiled", dt.train(Tokens, samples=50, lr_initial=0.01), 1e-9)


def test_ranks_start_alike_draw_differently_and_log_the_saved_models_score(job):
    ranks = job.returned("noisy")
    assert [rank["place"] for rank in ranks] == [[r, job.size, r == 0] for r in range(job.size)]
    assert (len({rank["weight"] for rank in ranks}), len({rank["draw"] for rank in ranks})) == (1, job.size)
    assert dt.Trainer(Noisy, model_dir=job / "noisy").validate("latest") == pytest.approx(ranks[1]["valid"], rel=1e-6)


def test_on_the_same_ranks_resume_is_bit_identical(job):
    assert_same(job / "resumed", job / "unbroken")


def test_products_through_onednn_resume_exactly_and_agree_with_one_rank(job):
    assert_same(job / "wide", job / "wide_unbroken")
    assert_same(job / "wide", dt.train(Wide, matmul="torch"), 1e-5)


def test_shared_statistics_do_not_stay_on_the_model(job):
    assert job.returned("left_behind") == [[]] * job.size


def test_ranks_that_call_different_batchnorm_layers_are_stopped(job):
    assert all("called different BatchNorm layers" in message for message in job.returned("different_batchnorms"))


def test_an_exception_on_every_rank_or_in_validation_on_one_costs_no_training(job):
    chief, second, *_ = job.returned("rescued")
    assert chief == [["ZeroDivisionError", [3]], ["PeerFailed", [6]]]
    assert second == [["ZeroDivisionError", [3]], ["ZeroDivisionError", [6]]]
    assert_same(job / "rescued", job / "never_failed")


def test_a_fork_from_a_step_that_was_not_kept_ends_as_its_parent(job):
    assert_same(job / "forked", job / "forked_parent")


def test_a_loss_that_couples_samples_is_refused_without_gather(job):
    assert all("take them through dt.gather" in message for message in job.returned("ungathered"))


def test_the_division_is_tested_again_in_mid_run_and_that_leaves_no_trace(job):
    assert all("after step 4" in message for message in job.returned("retested"))
    assert_same(job / "retested", job / "untested")
    assert (job / "retested/log.txt").read_text().count("its rehearsal raised AssertionError") == 1


def test_the_header_says_whose_statistics_batchnorm_takes(job):
    assert all(words in job.output for words in ("shared BatchNorm", "BatchNorm by rank"))


def test_only_the_engines_threads_give_way(job):
    assert job.returned("scheduling") == [[True, True]] * job.size


def test_a_profile_names_the_slow_rank(job):
    assert "The bottleneck is rank 1, which works for" in job.returned("straggling")[0]


def test_the_closing_line_names_the_launcher(job):
    assert re.search("To resume, under (torchrun|horovodrun) as before: model_dir=", job.output)


def test_linear_scaling_happens_once(job):
    finished = dt.train(Plain, model_dir=job / "scaled", batch_size=5, lr_initial=0.01)
    assert_same(finished, dt.train(Plain, batch_size=5 * job.size, lr_initial=0.01 * job.size), 1e-9)


def test_gradients_in_16_bits_come_close(job):
    assert_same(job / "half_exchange", exact := dt.train(Plain), 1e-3)
    with pytest.raises(AssertionError):
        assert_same(job / "half_exchange", exact, 1e-7)


def test_all_ranks_skip_the_step_that_overflows_on_one(job):
    first, *others = job.returned("overflow_on_one_rank")
    assert others == [first] * len(others)
    assert first[1] == first[2] != first[-1]


def test_a_gan_with_batchnorm_trains(job):
    losses = job.returned("gan_with_batchnorm")[0]
    assert min(losses) < losses[0] / 2


def test_streams_that_end_apart_lose_no_sample_and_resume_exactly(job):
    ranks = job.returned("sharded_stream")
    assert sorted(x for rank in ranks for x in rank["seen"]) == sorted(
        points(200, 0, torch.float64)[0][:97, 0].tolist()
    )
    assert len({rank["step"] for rank in ranks}) == 1
    assert_same(job / "sharded_again", job / "sharded_stream")
    assert "The training stream differs by rank" in job.output


def check_steered(job, name):
    chief, *others = job.returned(name)
    assert all(ack["ok"] for ack in chief["acks"]), chief["acks"]
    step = chief["acks"][0]["s"]
    assert chief["rates"] == [0.05] * step + [0.02] * (len(chief["rates"]) - step)
    assert all(other["rates"] == chief["rates"] for other in others)
    assert_same(job / f"{name}_replayed", job / name)


def test_commands_reach_every_rank_at_one_step(job):
    check_steered(job, "steered")
    assert len(events(job / "steered", "sys")[-1]["ranks"]) == job.size
    assert len(list((job / "steered").glob("profiles/*/trace-rank*.json"))) == job.size


def test_a_signal_to_one_rank_saves_and_stops_all(job):
    assert job.returned("signalled") == ["interrupted"] * job.size
    assert (status(job / "signalled")["state"], checkpoints(job / "signalled")[-1]) == (
        "stopped",
        status(job / "signalled")["step"],
    )


def test_a_hook_on_any_rank_can_stop_all(job):
    assert job.returned("stopped_by_one_rank") == [6] * job.size


def test_a_command_on_one_rank_does_not_cancel_the_sync_point_of_a_change(job):
    assert [ack["s"] for ack in events(job / "change_then_save_on_one_rank", "ack") if ack["a"] == "save"] == [
        3,
        4,
        8,
        9,
    ]
    assert_same(job / "change_then_save_on_one_rank", dt.train(Plain), 1e-9)


def test_a_hook_that_asks_for_a_rollback_on_one_rank_keeps_its_state_on_all(job):
    assert job.returned("rollback_from_one_rank") == [18] * job.size


def test_no_mix_of_commands_parts_the_ranks(job):
    chief, *others = job.returned("random_commands")
    assert others == [chief] * len(others)
    obeyed = {ack["key"] or ack["a"] for ack in events(job / "random_commands", "ack") if ack["ok"]}
    assert obeyed >= {"accumulate", "max_steps", "scale", "save", "validate", "pause", "rollback", "stop"}


def test_a_rank_that_waits_for_the_others_to_make_its_change_says_so(job):
    assert "`set max_steps 4` at step 3, and this rank waits for the others" in job.output
    assert job.returned("late_change") == [4] * job.size


def test_replicas_that_differ_stop_the_run_and_are_not_saved(job):
    assert all("Ranks 0 and 1 hold different values of 2.bias" in message for message in job.returned("drifting"))
    assert checkpoints(job / "drifting") == [6]


def test_a_nan_on_one_rank_rolls_all_back(job):
    assert_same(job / "diverging_on_one_rank", dt.train(Plain, schedule=[[1, "scale", 0.5]]), 1e-9)


@pytest.mark.slow
def test_a_run_moves_from_horovod_to_torchrun_to_one_process(tmp_path):
    seen = []
    for name, size in [("horovodrun", 2), ("torchrun", 3)]:
        seen += [x for rank in Job(name, size, tmp_path, "travelling").returned("travelling") for x in rank]
    assert status("travelling")["step"] == 13
    with dt.ctx(model_dir="travelling"):
        seen += resuming.travelling()
    with dt.ctx(model_dir="alone"):
        alone = [x for _ in range(3) for x in resuming.travelling()]
    assert sorted(seen) == pytest.approx(sorted(alone), abs=1e-7)
    assert len(seen) == 3 * 53
    assert_same("travelling", dt.train(Plain, optim="AdamW", clip_norm=0.5), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_pause_may_outlast_the_engines_time_out(launcher, tmp_path):
    check_steered(Job(launcher, 2, tmp_path, "long_pause"), "long_pause")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("name", ["raising", pytest.param("dying", marks=pytest.mark.slow)])
def test_trouble_on_one_rank_ends_all(launcher, name):
    code, output = launch(launcher, 2, name)
    assert code != 0
    assert name == "dying" or "ZeroDivisionError" in output
    assert checkpoints(name) == [6]
    assert dt.train(Noisy, model_dir=name, max_ep=2).state == "finished"
