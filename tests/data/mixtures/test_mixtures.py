"""Zip and Mix: what they give, that it is exact, and what they refuse."""

import math
from copy import deepcopy
from itertools import chain, repeat

import pytest
import torch
import torch.nn.functional as F
from support import mixtures
from support.estimators import Plain, points
from support.hooks import At, by_hand, hooked, stop_at
from support.mixtures import CASES, Mixed, Points, Shuffled, Zipped
from support.run_folders import answers, assert_same
from torch import nn
from torch.utils import data as tud

import dtrain as dt
from dtrain.data import Data, Mix, Zip

A, B = torch.arange(6), torch.arange(100, 120)


def with_hooks(*hooks):
    return lambda estimator: hooked(estimator, *hooks)


def said(folder):
    return (folder / "log.txt").read_text()


@pytest.mark.quick
def test_a_shorter_source_starts_again_in_a_new_order():
    batches = list(Data(Zip({"a": Data(A, batch_size=4), "b": B}), batch_size=6).train)
    a, b = (torch.cat([batch[name] for batch in batches]).tolist() for name in "ab")
    assert (len(a), len(b)) == (16, 24)
    assert sorted(a[:6]) == sorted(a[6:12]) == A.tolist()
    assert a[:6] != a[6:12]
    assert sorted(b[:20]) == B.tolist()


def test_a_list_of_loaders_equals_the_plain_loop():
    short, long = (
        tud.DataLoader(tud.TensorDataset(*points(n, n)), size, drop_last=True) for n, size in [(9, 4), (43, 8)]
    )
    model = nn.Linear(6, 3)
    plain = deepcopy(model)
    dt.fit(model, [short, long], points(9), optimizer=torch.optim.SGD(model.parameters(), 0.1), max_ep=2)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        for batch in zip(chain.from_iterable(repeat(short)), long, strict=False):
            optimizer.zero_grad()
            sum(F.cross_entropy(plain(x), y) for x, y in batch).backward()
            optimizer.step()
    assert_same(model.state_dict(), plain.state_dict(), 1e-7)


@pytest.mark.quick
def test_a_mix_draws_by_its_weights_and_goes_through_each_source():
    drawn = torch.cat(list(Data(Mix({"a": A, "b": torch.arange(100, 4094)}, {"b": 1, "a": 3}), batch_size=50).train))
    a, b = drawn[drawn < 100], drawn[drawn >= 100]
    assert len(drawn) == 4000
    assert len(a) / 4000 == pytest.approx(0.75, abs=0.03)
    assert sorted(a[6:12].tolist()) == A.tolist()
    assert len(b.unique()) == len(b)


@pytest.mark.parametrize("case", CASES)
def test_resumed_at_every_step_equals_unbroken(case, tmp_path):
    unbroken = mixtures.train(case, tmp_path / "a", max_ep=2)
    for step in range(1, unbroken.step + 1):
        resumed = mixtures.train(case, tmp_path / "b", wrap=with_hooks(stop_at(step)), max_ep=2)
    assert resumed.step == unbroken.step
    assert_same(unbroken, resumed)
    assert "WARNING" not in said(tmp_path / "b")


@pytest.mark.parametrize("case", CASES)
def test_workers_and_accumulate_change_nothing(case, tmp_path):
    alone = mixtures.train(case, tmp_path / "a")
    assert_same(alone, mixtures.train(case, tmp_path / "b", num_workers=2))
    assert_same(alone, mixtures.train(case, tmp_path / "c", accumulate=2), 1e-12)
    assert "not tested" not in said(tmp_path / "c")


def test_a_loader_with_workers_over_a_stream_resumes(tmp_path):
    class Streamed(Zipped):
        def build_data(self):
            return Data({"a": tud.DataLoader(Shuffled(22, 0), 4, num_workers=2), "b": tud.DataLoader(Points(9, 1), 2)})

    unbroken = dt.train(Streamed, model_dir=tmp_path / "a", max_ep=2)
    assert unbroken.step == 12
    dt.train(hooked(Streamed, stop_at(8)), model_dir=tmp_path / "b", max_ep=2)
    assert_same(unbroken, dt.train(Streamed, model_dir=tmp_path / "b", max_ep=2))


def test_passes_of_unequal_size_keep_each_share_or_are_refused(tmp_path):
    settings = {"batch_size": 16, "sources": "streamed", "max_ep": 1}
    with pytest.raises(dt.ConfigError, match=r"4 of stream, 8 of seekable, 16 of dataset.*multiple of 5"):
        dt.train(Zipped, accumulate=5, **settings)
    run = dt.train(hooked(Zipped, by_hand(2, "set accumulate 5")), **settings)
    assert "multiple of 5" in answers(run)[0][2]

    class Wider(Zipped):
        def build_data(self):
            return Data({"a": tud.DataLoader(Points(30, 0), 8), "b": tud.DataLoader(Points(70, 1), 24)})

    assert_same(dt.train(Wider), dt.train(Wider, accumulate=3), 1e-12)


@pytest.mark.parametrize("base", [Zipped, Mixed])
def test_a_coupled_loss_is_still_refused(base):
    class Coupled(base):
        def step(self, batch):
            x = batch["dataset"][0] if isinstance(batch, dict) else batch[0]
            return self.model(x).mean(0).square().sum()

    with pytest.raises(dt.ConfigError, match="of their parts"):
        dt.train(Coupled, accumulate=2)


class Labelled(Plain):
    """Each source has one label, so a batch shows where its samples come from."""

    def build_data(self):
        sources = {name: [(x, label) for x in points(40, label, torch.float64)[0]] for label, name in enumerate("ab")}
        return Data(Mix(sources, {"a": 1, "b": 0}))

    def step(self, batch):
        Labelled.seen[self.progress.step] = set(batch[1].tolist())
        return super().step(batch)


class Before(dt.Hook):
    def pre_step(self, trainer):
        if trainer.step == 3:
            trainer.command("set", "mix", {"a": 0, "b": 1})


@pytest.mark.parametrize(
    "hook", [Before(), At(3, lambda trainer: trainer.command("set", "mix", [0, 1])), by_hand(3, "set mix {a:0,b:2}")]
)
def test_a_change_holds_from_its_step_and_is_replayed(hook, tmp_path):
    Labelled.seen = {}
    run = dt.train(hooked(Labelled, deepcopy(hook)), num_workers=1, max_ep=2, model_dir=tmp_path / "a")
    assert list(Labelled.seen.values()) == [{0}] * 3 + [{1}] * 13
    scheduled = dt.train(Labelled, schedule=[["3 steps", "set", "mix", {"a": 0, "b": 1}]], max_ep=2)
    assert_same(run, scheduled)
    dt.train(Labelled, max_steps=3, model_dir=tmp_path / "b")
    assert_same(run, dt.train(Labelled, max_steps=16, mix={"a": 0, "b": 1}, model_dir=tmp_path / "b"))
    if type(hook).__name__ == "Once":
        assert_same(run, dt.train(Labelled, replay=tmp_path / "a", max_ep=2))


@pytest.mark.parametrize("sources", ["indexed", "streamed"])
def test_a_rollback_undoes_a_change(sources, tmp_path):
    hooks = by_hand(4, "set mix [1,0,0]"), by_hand(6, "rollback 4")
    run = dt.train(hooked(Mixed, *hooks), sources=sources, model_dir=tmp_path / "a")
    assert [why for *_, why in answers(run)] == [None, None]
    assert_same(run, dt.train(Mixed, sources=sources))
    assert "WARNING" not in said(tmp_path / "a")


@pytest.mark.parametrize("case", ["zip", "mix", "mix-streams"])
def test_a_hook_that_reads_the_data_changes_nothing(case, tmp_path):
    class Looks(dt.Hook):
        def post_step(self, trainer):
            next(iter(trainer.estimator.data.train))

        post_epoch = post_step

    looked = mixtures.train(case, tmp_path / "a", wrap=with_hooks(Looks()), num_workers=1)
    assert_same(looked, mixtures.train(case, tmp_path / "b"))


@pytest.mark.parametrize("kind", [Zip, Mix])
def test_what_a_hook_changes_in_the_sources_is_resumed(kind, tmp_path):
    class Edited(Zipped if kind is Zip else Mixed):
        def build_data(self):
            self.given = mixtures.indexed()
            return Data(kind(self.given), batch_size=8)

        def build_hooks(self):
            return [At(2, edit)]

    def edit(trainer):
        roots = trainer.estimator.data.roots
        roots["data.train.tensors"][0].mul_(2)
        roots["data.train.dataset"].y.zero_()
        roots["data.train.sampled"].sampler.weights[:5] = 0

    unbroken = dt.train(Edited)
    dt.train(hooked(Edited, stop_at(3)), model_dir=tmp_path / "b")
    assert_same(unbroken, dt.train(hooked(Edited, stop_at(0)), model_dir=tmp_path / "b"))


@pytest.mark.parametrize("case", ["zip", "mix", "zip-streams", "mix-streams"])
def test_forks_limits_and_tools(case, tmp_path):
    estimator, settings = CASES[case]
    parent = mixtures.train(case, tmp_path / "a")
    assert_same(parent, mixtures.train(case, tmp_path / "b", fork_from=tmp_path / "a", fork_at="4 steps"))
    assert mixtures.train(case, tmp_path / "c", fork_from=tmp_path / "a", fork_at="4 steps", batch_size=4).step > 4
    assert mixtures.train(case, tmp_path / "d", limit_train=40, max_ep=1).step in (2, 3, 5)
    trainer = dt.Trainer(estimator, sources=settings.get("sources", "indexed"))
    assert [found for found in trainer.check().findings if found.passed is False and found.name != "data"] == []
    assert trainer.summary().layers[0].parameters == 123


@pytest.mark.parametrize("kind", [Zip, Mix])
def test_cache_and_fingerprint(kind, tmp_path):
    def fit(folder, seed=1, **settings):
        torch.manual_seed(0)
        sources = {"a": list(zip(*points(20), strict=True)), "b": list(zip(*points(30, seed), strict=True))}
        return dt.fit(nn.Linear(6, 3), kind(sources), batch_size=8, model_dir=tmp_path / folder, **settings)

    assert_same(fit("a", max_ep=3), fit("b", max_ep=3, cache=True))
    with pytest.raises(dt.ConfigError, match="data"):
        fit("a", seed=2, max_ep=4)


class Frozen(Labelled):
    """With a rate of 0, each source's loss is that of the model as it was built."""

    class Settings(Plain.Settings):
        lr_initial: float = 0
        max_ep: int = 1

    def build_data(self):
        x = points(2, 0, torch.float64)[0]
        return Data(Mix({name: [(x[label], label)] * 50 for label, name in enumerate("ab")}, [1, 3]))

    def step(self, batch):
        return Plain.step(self, batch)


class BySample(Frozen):
    def step(self, batch):
        losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        return dt.Step(losses.mean(), sample_losses=losses)


@pytest.mark.parametrize("estimator", [Frozen, BySample])
def test_each_source_has_its_true_loss_and_share(estimator):
    run = dt.train(estimator, accumulate=2)
    found = run.history[0]["train"]
    losses = F.cross_entropy(run.model(points(2, 0, torch.float64)[0]), torch.arange(2), reduction="none").tolist()
    assert [found["a/loss"], found["b/loss"]] == pytest.approx(losses, rel=1e-5)
    assert found["a/share"] * losses[0] + found["b/share"] * losses[1] == pytest.approx(found["loss"])


@pytest.mark.parametrize(
    "alter", [lambda step: step.loss, lambda step: dt.Step(step.loss + 1, None, None, step.output, step.target)]
)
def test_a_loss_that_cannot_be_known_is_said_once(alter, tmp_path):
    class Own(Frozen):
        def step(self, batch):
            return alter(super().step(batch))

    run = dt.train(Own, max_ep=2, model_dir=tmp_path / "a")
    assert {name for name in run.history[0]["train"] if "/" in name} == {"a/share", "b/share"}
    assert said(tmp_path / "a").count("sample_losses") == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "loss", [None, nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]), ignore_index=2), lambda o, t: F.cross_entropy(o, t)]
)
def test_fit_reports_each_loss(loss, precision):
    model = nn.Linear(6, 3)
    sources = {"a": points(1, 2), "b": points(1, 5)}
    run = dt.fit(
        model,
        Mix({name: (x.repeat(40, 1), y.repeat(40) % 2) for name, (x, y) in sources.items()}),
        loss=loss,
        lr_initial=0,
        max_ep=1,
        precision=precision,
    )
    for name, (x, y) in sources.items():
        assert run.history[0]["train"][f"{name}/loss"] == pytest.approx(
            F.cross_entropy(model(x), y % 2).item(), rel=0.02
        )


def test_a_zip_takes_ready_batches_in_one_pass(tmp_path):
    def fit(**settings):
        torch.manual_seed(0)
        batches = tud.BatchSampler(tud.RandomSampler(range(11)), 4, drop_last=False)
        ready = tud.DataLoader(Points(11, 0), batch_sampler=batches)
        return dt.fit(nn.Linear(6, 3).double(), {"a": ready, "b": tud.DataLoader(Points(40, 1), 8)}, **settings)

    fit(max_steps=7, model_dir=tmp_path / "a")
    assert_same(fit(max_steps=12, model_dir=tmp_path / "a"), fit(max_steps=12))
    with pytest.raises(dt.ConfigError, match="ready batches of a"):
        fit(accumulate=2)


def test_an_app_keeps_its_own_mix():
    class Own(Plain):
        class Settings(Plain.Settings):
            mix: list[float] = [0.1, -1]  # noqa: RUF012

        def build_data(self):
            seen.append(self.ctx.mix)
            return super().build_data()

    class Section(Plain):
        def build_data(self):
            seen.append(self.ctx.mix)
            return super().build_data()

    seen = []
    dt.train(Own, max_steps=1)
    dt.train(Section, max_steps=1, mix={"kind": "cut"})
    dt.train(Section, max_steps=1, mix={"alpha": 0.2})
    assert seen == [[0.1, -1], {"kind": "cut"}, {"alpha": 0.2}]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Zip({}), "no sources"),
        (lambda: Mix([]), "no sources"),
        (lambda: Zip({"a": A, "b": B[:0]}), "source b is empty"),
        (lambda: Mix({"a": [], "b": B}), "source a is empty"),
        (lambda: Mix({"a": Shuffled(0, 0), "b": B}), "source a gave no samples"),
        (lambda: Mix({"a": A, "b": B}, [1, -1]), "weight of b is negative"),
        (lambda: Mix({"a": A, "b": B}, [math.nan, 1]), "weight of a is not a finite"),
        (lambda: Mix({"a": A, "b": B}, [0, 0]), "sum to zero"),
        (lambda: Mix({"a": A, "b": B}, {"a": 1, "c": 1}), "no source is named c"),
        (lambda: Mix({"a": A, "b": B}, {"a": 1}), "no weight for b"),
        (lambda: Mix({"a": A, "b": B}, [1]), "one weight for each of a, b"),
        (lambda: Mix({"a": A, "b": B[:, None]}), "sources a and b cannot be collated together"),
        (lambda: Mix({"a": (A, A), "b": (B, B, B)}), "2 fields, and the other 3"),
        (lambda: Mix({"a": A, "b": dt.data.Batches([B])}), "source b makes its own batches"),
        (lambda: Zip({"a": A, "b": Mix([A, B])}), "do not nest"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(dt.ConfigError, match=message):
        list(Data(make()).train)


def test_bad_weights_in_the_setting_are_named():
    with pytest.raises(dt.ConfigError, match=r"mix.*sum to zero"):
        dt.train(Mixed, mix=[0, 0, 0])
    with pytest.raises(dt.ConfigError, match=r"schedule.*no source is named x"):
        dt.train(Mixed, schedule=[[1, "set", "mix", {"x": 1}]])
    assert "no dt.data.Mix" in answers(dt.train(hooked(Plain, by_hand(2, "set mix [1,2]"))))[0][2]


@pytest.mark.medium
def test_a_model_that_was_trained_on_a_zip_is_exported():
    from support.methods import FixMatch

    trainer = dt.Trainer(FixMatch, max_ep=1)
    model, x = trainer.train().model, torch.randn(4, 6).double()
    torch.testing.assert_close(torch.export.load(trainer.export("model.pt2")).module()(x), model(x))


def two_sources(weights=None):
    return Mix({"a": Points(30, 0), "b": Points(20, 1)}, weights)


def by_first_input(samples):
    return tud.default_collate(sorted(samples, key=lambda sample: sample[0][0]))


@pytest.mark.quick
@pytest.mark.parametrize("reordered_by", ["collate", "step", ""])
def test_a_sources_loss_is_reported_only_if_the_rows_are_known_to_be_in_order(reordered_by, tmp_path):
    class App(Plain):
        def build_data(self):
            return Data(two_sources(), collate=by_first_input if reordered_by == "collate" else None)

        def step(self, batch):
            x, y = (part.flip(0) for part in batch) if reordered_by == "step" else batch
            return super().step((x, y))

    train = dt.train(App, model_dir=tmp_path / "run").history[0]["train"]
    assert ("a/share" in train, "a/loss" in train) == (True, not reordered_by)
    assert ("loss is not reported" in said(tmp_path / "run")) == bool(reordered_by)


@pytest.mark.quick
def test_a_sources_own_collate_is_not_dropped_for_the_outer_one():
    loader = tud.DataLoader(Points(30, 0), 4, collate_fn=by_first_input)
    with pytest.raises(dt.ConfigError, match="that of its source a would be ignored"):
        Data(Mix({"a": loader, "b": Points(20, 1)}), collate=list)


@pytest.mark.quick
def test_a_zip_needs_a_step_and_a_valid_step_that_know_of_it():
    class Default(Plain):
        def build_data(self):
            return Data(Zip([Points(30, 0), Points(20, 1)]), Points(10, 2))

    class Summed(Default):
        def step(self, batch):
            return sum(Plain.step(self, part).loss for part in batch)

    for app, message in ((Default, "needs a step of its own"), (Summed, "Write a valid_step")):
        with pytest.raises(dt.ConfigError, match=message):
            dt.train(app)


@pytest.mark.quick
def test_weights_in_the_code_are_the_setting_and_a_change_of_them_is_recorded(tmp_path):
    def app(weights):
        return type("App", (Plain,), {"build_data": lambda self: Data(two_sources(weights))})

    def triple_a(trainer):
        trainer.command("set", "mix", {"a": torch.tensor(trainer.ctx.mix["a"] * 3), "b": trainer.ctx.mix["b"]})

    dt.train(hooked(app([1, 1]), stop_at(7)), model_dir=tmp_path / "run")
    resumed = dt.train(hooked(app([3, 1]), stop_at(7)), model_dir=tmp_path / "run")
    assert "mix changes from" in said(tmp_path / "run") and "is not the one" not in said(tmp_path / "run")
    assert_same(resumed, dt.train(hooked(app([1, 1]), At(7, triple_a))))
