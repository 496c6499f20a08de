"""Fine-tune flan-t5-small with ZeRO stage 3 and offload, test it, then load it without the strategy.

The task is to translate the English names of countries, languages and currencies into French and German.
The names come from the Unicode Common Locale Data Repository (https://cldr.unicode.org, Unicode License v3,
copyright Unicode, Inc.), as the Babel package ships it.
"""

import argparse
import random

import lightning as L
import torch
from babel import Locale
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, BatchEncoding, T5ForConditionalGeneration

from lightning_zero import ZeroStrategy

MODEL = "google/flan-t5-small"
Pair = tuple[str, str]


def load_splits() -> tuple[list[Pair], list[Pair], list[Pair]]:
    """Training, validation and test pairs. No English name is in two of them."""
    by_name: dict[str, list[Pair]] = {}
    for locale in (Locale("fr"), Locale("de")):
        for kind in ("territories", "languages", "currencies"):
            translations = getattr(locale, kind)
            for code, name in getattr(Locale("en"), kind).items():
                if code in translations:
                    prompt = f"Name in {locale.english_name}: {name}"
                    by_name.setdefault(name, []).append((prompt, translations[code]))
    names = sorted(by_name)
    random.Random(0).shuffle(names)
    train, validation, test = (
        [pair for name in part for pair in by_name[name]] for part in (names[128:], names[:64], names[64:128])
    )
    return train, validation, test


class Translator(L.LightningModule):
    def __init__(self, learning_rate: float = 5e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def configure_model(self) -> None:
        # Built here, each weight is sharded as it loads. Lightning calls this hook again for every test.
        if not hasattr(self, "t5"):
            self.t5 = T5ForConditionalGeneration.from_pretrained(MODEL).train()  # it loads in eval mode

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"])

    def training_step(self, batch: BatchEncoding) -> torch.Tensor:
        loss = self.t5(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: BatchEncoding) -> None:
        self.log("val_loss", self.t5(**batch).loss, batch_size=len(batch["labels"]), sync_dist=True, prog_bar=True)

    def on_validation_end(self) -> None:
        self.print(f"step {self.global_step}: validation loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def test_step(self, batch: BatchEncoding) -> None:
        self.log("test_loss", self.t5(**batch).loss, batch_size=len(batch["labels"]), sync_dist=True)

    def collate(self, pairs: list[Pair]) -> BatchEncoding:
        prompts, targets = map(list, zip(*pairs, strict=True))
        batch = self.tokenizer(prompts, text_target=targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == self.tokenizer.pad_token_id] = -100
        return batch

    def loader(self, pairs: list[Pair], shuffle: bool = False) -> DataLoader:
        return DataLoader(pairs, batch_size=16, shuffle=shuffle, collate_fn=self.collate)  # type: ignore[arg-type]

    def translate(self, prompts: list[str]) -> list[str]:
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.device)
        return self.tokenizer.batch_decode(self.t5.generate(**inputs, max_new_tokens=24), skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="optimizer steps")
    parser.add_argument("--out", default="lightning_logs/t5", help="folder for the checkpoints")
    args = parser.parse_args()

    L.seed_everything(0)
    model = Translator()
    train, validation, test = load_splits()
    best = ModelCheckpoint(args.out, filename="best", monitor="val_loss", enable_version_counter=False)
    # A callback of its own, because Lightning writes "last" only when that callback's top-k writes.
    last = ModelCheckpoint(args.out, filename="latest", save_last="link", enable_version_counter=False)
    accumulate = 2
    trainer = L.Trainer(
        strategy=ZeroStrategy(stage=3, offload=True),
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=torch.cuda.device_count() or 2,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        accumulate_grad_batches=accumulate,
        max_steps=args.steps,
        val_check_interval=accumulate * max(args.steps // 4, 1),
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[best, last],
        logger=False,
    )
    trainer.validate(model, model.loader(validation), verbose=False)
    trainer.fit(model, model.loader(train, shuffle=True), model.loader(validation))
    trainer.test(model, model.loader(test), ckpt_path="best")
    trainer.test(model, model.loader(test), ckpt_path="last")

    if trainer.is_global_zero:
        # An ordinary checkpoint: one process opens it, with no strategy.
        trained = Translator.load_from_checkpoint(best.best_model_path, map_location="cpu").eval()
        examples = test[:6]
        for (prompt, target), output in zip(examples, trained.translate([pair[0] for pair in examples]), strict=True):
            print(f"{prompt} -> {output}  (CLDR: {target})")


if __name__ == "__main__":
    main()
