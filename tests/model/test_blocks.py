"""Finding blocks, checkpointing their activations, and building on `meta`: all that one process can show."""

import copy

import peft
import pytest
import torch
import torchvision
import transformers
from support.devices import on_cpu
from support.estimators import Noisy, Plain
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from support.tiny_gpt import Gpt, Text
from torch import nn

import dtrain as dt
from dtrain.model import blocks


def gpt2(**options):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=13, n_positions=64, **options)
    return transformers.GPT2LMHeadModel(config)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, **sizes))


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return nn.Sequential(nn.Embedding(5, 8), layers, nn.Linear(8, 2))


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.first, self.second = nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1024)


def tied():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (gpt2, ["transformer.h.0", "transformer.h.1"]),
        (encoder, ["0", "1.layers.0", "1.layers.1", "2"]),
        (
            torchvision.models.resnet18,
            [f"layer{stage}.{n}" for stage in (1, 2, 3) for n in (0, 1)] + ["layer4.0", "layer4.1"],
        ),
        (Unlisted, ["first", "second"]),
        (tied, ["1"]),
    ],
)
def test_the_default_blocks(make, expected):
    with torch.device("meta"):
        assert list(blocks.find({"model": make()})) == expected


def test_named_blocks_do_not_nest():
    assert list(blocks.find({"model": Gpt(4, 0)}, ["blocks.1*", "MultiheadAttention"])) == [
        "blocks.0.attention",
        "blocks.1",
        "blocks.2.attention",
    ]


class Stateful(Noisy):
    """Its blocks draw random numbers, and change buffers that their output depends on."""

    def build_model(self):
        def block(inputs):
            linear = nn.utils.parametrizations.spectral_norm(nn.Linear(inputs, 12))
            return nn.Sequential(linear, nn.BatchNorm1d(12), nn.Dropout(0.3), nn.Tanh())

        return nn.Sequential(block(6), block(12), block(12), block(12), nn.Linear(12, 3))


class Twice(Noisy):
    """The older spectral norm leaves its weight in an attribute, which the second call replaces."""

    def build_model(self):
        return nn.Sequential(*(nn.utils.spectral_norm(nn.Linear(6, n)) for n in (6, 6, 3)))

    def forward(self, x):
        return self.model(x) + self.model(-2 * x)


class Pretrained(Text):
    make = staticmethod(gpt2)

    def build_model(self):
        with torch.device("meta" if self.ctx.on_meta else "cpu"):
            return self.make()

    def step(self, batch):
        return dt.Step(self.model(batch, labels=batch).loss, batch[:, 1:].numel())


@pytest.mark.parametrize(("estimator", "tolerance"), [(Stateful, 0), (Twice, 0), (Pretrained, 1e-6)])
def test_checkpointed_activations_give_the_same_weights(estimator, tolerance):
    """A Hugging Face model goes without its cache, which rounds otherwise."""
    result = dt.train(estimator, checkpoint_activations=True)
    assert_same(result, dt.train(estimator), tolerance)
    assert not any("forward" in vars(layer) for layer in result.model.modules())


def test_checkpointing_keeps_less_for_the_backward_pass():
    def kept(**settings):
        sizes = []

        class Counted(Text):
            def step(self, batch):
                with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
                    return super().step(batch)

        dt.train(Counted, max_steps=1, **settings)
        return sum(sizes)

    assert kept(checkpoint_activations=True) < kept() / 5


def test_checkpointing_without_blocks_is_refused():
    with pytest.raises(dt.ConfigError, match="shard_blocks"):
        dt.fit(nn.Linear(2, 2), (torch.zeros(4, 2), torch.zeros(4).long()), checkpoint_activations=True)


@pytest.mark.parametrize("make", [gpt2, llama])
def test_a_model_on_meta_starts_as_its_class_would_start_it(make):
    estimator = type("Built", (Pretrained,), {"make": staticmethod(make)})
    late, usual = (dt.train(estimator, on_meta=meta, lr_initial=0, max_steps=1).model for meta in (True, False))
    assert (late.lm_head.weight.data_ptr() == late.get_input_embeddings().weight.data_ptr()) == (make is gpt2)
    torch.testing.assert_close(dict(late.named_buffers()), dict(usual.named_buffers()))
    for ours, theirs in zip(late.parameters(), usual.parameters(), strict=True):
        assert ours.square().mean().sqrt().item() == pytest.approx(theirs.square().mean().sqrt().item(), rel=0.3)


def test_lora_on_meta_starts_as_the_pretrained_model(capsys):
    (base := gpt2().eval()).save_pretrained("base")
    adapters = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    estimator = type("Adapted", (Pretrained,), {"make": staticmethod(lambda: peft.get_peft_model(gpt2(), adapters))})
    model = dt.train(estimator, on_meta=True, init_from="base", lr_initial=0, max_steps=1).model
    tokens = torch.arange(5)[None]
    torch.testing.assert_close(on_cpu(model)(tokens).logits, base(tokens).logits)
    assert all(param.any() for name, param in model.named_parameters() if "lora_A" in name)
    assert "lm_head" not in capsys.readouterr().err


class Initialized(nn.Module):
    """Sets its weights in `__init__`, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(7))
        self.apply(self._init_weights)
        self.layers[1].weight.data.mul_(100)
        nn.init.trunc_normal_(self.layers[2].weight, std=0.3, a=-0.1, b=0.1)
        nn.init.orthogonal_(self.layers[3].weight, gain=5)
        self.layers[4].weight = nn.Parameter(torch.eye(64))
        self.layers[5].bias.data = torch.full([64], 3.0)
        with torch.no_grad():
            self.layers[6].bias[:2] = torch.tensor([1.0, 2.0])
        self.twin = copy.deepcopy(self.layers[1])
        self.head = nn.Linear(64, 64, bias=False)
        self.position = nn.Parameter(0.1 * torch.randn(64, 64))
        self.late = nn.Parameter(torch.zeros(3))
        self.mask = nn.Buffer(torch.ones(4, 4, dtype=torch.bool).tril())
        if not self.late.is_meta:
            self.reset_parameters()

    def _init_weights(self, layer):
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def reset_parameters(self):
        nn.init.ones_(self.late)

    def forward(self, x):
        return self.head(x.repeat(1, 11)[:, :64])


def test_on_meta_what_the_constructor_sets_is_kept():
    class Own(Plain):
        def build_model(self):
            with torch.device("meta"):
                return Initialized().double()

    late = weights(dt.train(Own, lr_initial=0, max_steps=1))
    for name, usual in Initialized().double().state_dict().items():
        if name in ("layers.4.weight", "late", "mask") or name.endswith("bias"):
            assert late[name].cpu().equal(usual), name
        else:
            assert late[name].std().item() == pytest.approx(usual.std().item(), rel=0.1), name
    assert late["twin.weight"].equal(late["layers.1.weight"])
    assert not late["layers.0.weight"].equal(late["layers.6.weight"])


def test_a_model_that_came_on_meta_is_told_what_it_has_lost(capsys):
    dt.fit(nn.Linear(2, 2, device="meta"), (torch.zeros(4, 2), torch.zeros(4).long()), max_steps=1)
    assert "Only reset_parameters initialises weight" in " ".join(capsys.readouterr().err.split())


def test_on_meta_blocks_differ_the_seed_counts_and_a_resume_is_exact():
    first, other = (weights(dt.train(Text, on_meta=True, lr_initial=0, max_steps=1, random_seed=s)) for s in (0, 1))
    assert not first["blocks.0.mlp.0.weight"].equal(first["blocks.1.mlp.0.weight"])
    assert not first["embed.weight"].equal(other["embed.weight"])
    dt.train(hooked(Text, stop_at(3)), on_meta=True, model_dir="run")
    assert_same(dt.train(Text, on_meta=True, model_dir="run"), dt.train(Text, on_meta=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_on_meta_a_value_that_nothing_sets_is_refused_unless_it_is_loaded(dtype):
    class Own(Plain):
        place = "meta"

        def build_model(self):
            with torch.device(self.place):
                model = super().build_model()
                model.extra = nn.Buffer((torch.empty if self.place == "meta" else torch.ones)(3, dtype=dtype))
            return model

    with pytest.raises(dt.ConfigError, match="nothing gives extra a value"):
        dt.train(Own)
    whole = type("Whole", (Own,), {"place": "cpu"})
    source = dt.train(whole).run_dir
    assert_same(dt.train(Own, init_from=source), dt.train(whole, init_from=source))
