"""Fine-tune a Hugging Face causal model, with LoRA or whole: python apps/finetune_lm.py -c configs/finetune_lm.ini

For a file of your own, add --text FILE. It needs transformers and peft.
"""

import sys
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Conv1D

import dtrain as dt

# Why a setting is fixed, for the error that a resume with another value gets.
WEIGHTS = "the weights depend on it"
SAMPLES = "the samples depend on it"


class FinetuneEstimator(dt.Estimator):
    """Fine-tunes a causal language model on text, on prompts with answers, or on chats."""

    data: dt.data.Text
    cannot_predict = "Its answers are generated a token at a time. Use export, and load the result in transformers."

    class Settings(dt.Settings):
        model_name: str = dt.setting("HuggingFaceTB/SmolLM2-360M-Instruct", "On the Hub, or a folder.", fixed=WEIGHTS)
        text: Path | None = dt.setting(None, "The text or JSON Lines file to learn from.")
        valid_text: Path | None = dt.setting(None, "A file to validate on (default: records held out of text).")
        valid_fraction: float = dt.setting(0.1, "The share of the records that is held out.", ge=0, lt=1, fixed=SAMPLES)
        max_length: int = dt.setting(1024, "The most tokens in a sample, if the model allows.", ge=2, fixed=SAMPLES)
        use_template: bool = dt.setting(True, "Put prompts in the model's chat template, if it has one.", fixed=SAMPLES)
        encoding: str | None = dt.setting(None, "The files' encoding, such as cp1252 (default: UTF-8).")
        lora_rank: int = dt.setting(16, "The rank of the adapters; 0 trains the whole model.", ge=0, fixed=WEIGHTS)
        lora_alpha: int = dt.setting(32, "Their output is scaled by lora_alpha / lora_rank.", gt=0, fixed=WEIGHTS)
        lora_dropout: float = dt.setting(0.0, "Dropout on their input.", ge=0, lt=1)
        lora_layers: dt.Names = dt.setting(
            [], "Which get one, as in q_proj,v_proj (default: all linear).", fixed=WEIGHTS
        )
        show_samples: int = dt.setting(4, "Prompts that are answered in the dashboard at each validation.", ge=0)
        show_tokens: int = dt.setting(48, "The tokens that are generated for each.", ge=1)
        export: Literal["adapter", "merged", "none"] = dt.setting("adapter", "What is written of the best checkpoint.")
        optim: str = "AdamW"
        batch_size: int = 8
        lr_initial: float = 2e-4

    def build_data(self) -> dt.data.Data:
        config = self.load_pretrained(AutoConfig).get_text_config()
        max_positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
        # Its other arguments come from the settings of the same names.
        return dt.data.Text(self.load_pretrained(AutoTokenizer), max_length=min(self.ctx.max_length, max_positions))

    def build_model(self) -> Any:
        ctx = self.ctx
        # Only frozen weights are held in 16 bits.
        dtype = torch.bfloat16 if ctx.lora_rank and ctx.precision == "bf16" else torch.float32
        model = self.load_pretrained(AutoModelForCausalLM, dtype=dtype).train()  # or frozen parts would have no dropout
        if not ctx.lora_rank:
            return model
        sizes = {"r": ctx.lora_rank, "lora_alpha": ctx.lora_alpha, "lora_dropout": ctx.lora_dropout}
        transposed = any(isinstance(layer, Conv1D) for layer in model.modules())  # as GPT-2's weights are
        layers = ctx.lora_layers or "all-linear"
        config = peft.LoraConfig("CAUSAL_LM", target_modules=layers, fan_in_fan_out=transposed, **sizes)
        try:  # get_peft_model's subclass would change the model's attributes whenever it generates
            return peft.PeftModel(model, config)
        except ValueError as error:
            raise dt.ConfigError(f"lora_layers = {ctx.lora_layers}: {error}") from None

    def load_pretrained(self, kind: Any, **options: Any) -> Any:
        """Load the config, tokenizer or model of `model_name` with one of transformers' Auto classes."""
        try:
            return kind.from_pretrained(self.ctx.model_name, **options)
        except (OSError, ValueError) as error:
            raise dt.ConfigError(f"model_name = {self.ctx.model_name}: {error!s:.400}") from None

    def step(self, batch: tuple[Tensor, Tensor]) -> dt.Step:
        tokens, targets = batch
        scored = (targets >= 0).nonzero(as_tuple=True)
        # The projection onto the vocabulary is the costliest layer, so it gets only the positions that have a loss.
        select = torch.compiler.disable(lambda _, inputs: inputs[0][scored][None])
        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            logits = self.model(input_ids=tokens, use_cache=False).logits  # padding comes last, and needs no mask
        losses = F.cross_entropy(logits.squeeze(0).float(), targets[scored], reduction="none")
        return dt.Step(losses.mean(), count=len(losses), output=losses.detach(), target=targets[scored])

    def build_metrics(self) -> dict[str, Any]:
        if set(self.ctx.metrics) - {"perplexity"}:
            raise dt.ConfigError(
                f"metrics = {self.ctx.metrics}: the step keeps no logits, so there is only perplexity."
            )
        return {"perplexity": lambda losses, _: losses.double().mean().exp()}

    def build_hooks(self) -> list[dt.Hook]:
        return [ShowSamples(), ExportBest()]

    @property
    def merges_adapters(self) -> bool:
        return bool(self.ctx.lora_rank) and self.ctx.export == "merged"

    def export(self, output: Path) -> None:
        self.save(self.model, output)

    def save(self, model: Any, folder: Path, weights: Any = None) -> None:
        """Write the model and tokenizer for `from_pretrained`, with `weights` in place of the model's if given."""
        if self.merges_adapters:
            model = model.merge_and_unload()
        model.save_pretrained(folder, state_dict=weights)
        self.load_pretrained(AutoTokenizer).save_pretrained(folder)


class ShowSamples(dt.Hook):
    """Shows the model's answers to a few held-out prompts in the dashboard, after each validation.

    Every rank generates, and as many tokens, since a sharded model needs them all in step.
    """

    def post_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.phase != "valid":
            return
        data = trainer.estimator.data
        pairs = data.prompts(trainer.ctx.show_samples)
        if not pairs:
            return
        answers = self.generate(trainer, [prompt for prompt, _ in pairs])
        decode = data.tokenizer.decode
        rows = [
            {"prompt": decode(prompt), "generated": decode(answer), "expected": decode(rest, skip_special_tokens=True)}
            for (prompt, rest), answer in zip(pairs, answers, strict=True)
        ]
        trainer.show("samples", rows)

    def generate(self, trainer: dt.Trainer, prompts: list[Any]) -> list[list[int]]:
        """The tokens of the greedy answer to each prompt, up to its first end-of-sequence token."""
        data = trainer.estimator.data
        new_tokens = min(trainer.ctx.show_tokens, data.max_length // 2)
        max_prompt = data.max_length - new_tokens
        truncated = [torch.tensor(prompt[-max_prompt:], device=trainer.estimator.device) for prompt in prompts]
        tokens = pad_sequence(truncated, batch_first=True, padding_value=-1, padding_side="left")
        generated = trainer.model.generate(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
            use_cache=True,
        )
        eos_ids = {data.tokenizer.eos_token_id, *np.ravel(trainer.model.generation_config.eos_token_id)}
        return [list(takewhile(lambda token: token not in eos_ids, row)) for row in generated[:, -new_tokens:].tolist()]


class ExportBest(dt.Hook):
    """Exports the best weights after training, into a new folder in the run that is named after their checkpoint."""

    def end(self, trainer: dt.Trainer) -> None:
        if trainer.ctx.export == "none" or not trainer.is_training or sys.exception() or not dt.is_chief():
            return
        run_dir = trainer.run_dir
        if not (run_dir and (run_dir / "model_latest.pt").exists()):  # it ended before its first checkpoint
            return
        estimator = trainer.estimator
        best = dt.find_checkpoint(run_dir, "best")
        kind = "adapter" if trainer.ctx.lora_rank and not estimator.merges_adapters else "model"
        folder = run_dir / f"{kind}-{best.name}"
        if not folder.exists():
            weights = dt.read_weights(best)
            with dt.atomic_output(folder) as draft:
                if estimator.merges_adapters:  # into a copy, since the live model may be sharded
                    model = estimator.build_model()
                    model.load_state_dict(weights)
                    estimator.save(model, draft)
                else:
                    estimator.save(trainer.model, draft, weights)
        dt.log.std.info("from_pretrained reads the best weights from %s", folder)


if __name__ == "__main__":
    dt.main(FinetuneEstimator)
