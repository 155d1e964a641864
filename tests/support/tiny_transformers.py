"""Tiny transformers models of each kind, made from configs, and samples of uneven length for them."""

import random

import torch
import transformers as tf

from support.tiny_lm import byte_tokenizer

VOCABULARY = 258  # the bytes, the end and the padding
PAD = 257


def tokenizer():
    return byte_tokenizer(pad_token="<pad>")


def _bert(dropout, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return tf.BertConfig(vocab_size=VOCABULARY, pad_token_id=PAD, **sizes, **dropouts, **options)


def _gpt2(dropout):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return tf.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes, **dropouts)


def _t5(dropout):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    ids = {"pad_token_id": PAD, "decoder_start_token_id": PAD, "eos_token_id": 0}
    return tf.T5Config(vocab_size=VOCABULARY, dropout_rate=dropout, **sizes, **ids)


def _bart(dropout):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    return tf.BartConfig(vocab_size=VOCABULARY, dropout=dropout, pad_token_id=PAD, **sizes)


MODELS = {
    "classifier": lambda p: tf.BertForSequenceClassification(_bert(p, id2label={0: "a", 1: "b", 2: "c"})),
    "regressor": lambda p: tf.BertForSequenceClassification(_bert(p, num_labels=1)),
    "multi-label": lambda p: tf.BertForSequenceClassification(
        _bert(p, num_labels=3, problem_type="multi_label_classification")
    ),
    "tagger": lambda p: tf.BertForTokenClassification(_bert(p, num_labels=3)),
    "masked": lambda p: tf.BertForMaskedLM(_bert(p)),
    "answers": lambda p: tf.BertForQuestionAnswering(_bert(p)),
    "causal": lambda p: tf.GPT2LMHeadModel(_gpt2(p)),
    "unshifted": lambda p: tf.BartForCausalLM(_bart(p)),
    "t5": lambda p: tf.T5ForConditionalGeneration(_t5(p)),
}


def model(kind, dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return MODELS[kind](dropout)


def samples(kind, count=24, seed=0):
    """Each has a column that no model takes."""
    draw = random.Random(seed)

    def sample():
        tokens = [draw.randrange(1, 12) for _ in range(draw.choice([3, 4, 6, 9, 20, 33]))]
        prompt = draw.choice([0, 2])
        targets = {
            "classifier": {"label": tokens[0] % 3},
            "regressor": {"label": tokens[0] / 10},
            "multi-label": {"labels": [float(token % 2) for token in tokens[:3]]},
            "tagger": {"labels": [-100] + [token % 3 for token in tokens[1:]]},
            "masked": {"labels": [token if token < 3 else -100 for token in tokens]},
            "answers": {"start_positions": 1, "end_positions": 2},
            "t5": {"labels": [*tokens[::2], 0]},
        }.get(kind, {"labels": [-100] * prompt + tokens[prompt:]})
        return {"input_ids": tokens, "attention_mask": [1] * len(tokens), "source": "made up", **targets}

    return [sample() for _ in range(count)]


def collator(kind):
    if kind in ("classifier", "regressor", "multi-label", "answers"):
        return tf.DataCollatorWithPadding(tokenizer())
    return tf.DataCollatorForSeq2Seq(tokenizer())


def collated(kind, rows):
    return collator(kind)([{name: value for name, value in row.items() if name != "source"} for row in rows])
