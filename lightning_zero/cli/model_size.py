"""Counts a model's parameters from a number, a Hugging Face config or a checkpoint."""

import json
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_zero.checkpoint.errors import CheckpointNotFound
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.reader import read_checkpoint
from lightning_zero.cli.exits import Exit, Refusal
from lightning_zero.cli.reading import distinct_tensors, optimizers_in, weights_in
from lightning_zero.estimate import ModelSize

_COUNT = re.compile(r"\s*((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d\d?)?)\s*([kmbt]?)\s*", re.IGNORECASE)


def parse_count(text: str) -> int | None:
    if not (match := _COUNT.fullmatch(text)):
        return None
    return round(float(match[1].replace(",", "")) * 1000 ** " kmbt".index(match[2].lower() or " "))


def size_of(model: str, weights_only: bool) -> ModelSize:
    if count := parse_count(model):
        return ModelSize(count, count)
    place = Place.of(model)
    config = place / "config.json" if place.is_folder() else place
    if config.name.lower().endswith(".json") and config.is_file():
        return _counted(_build_on_meta(config))
    try:
        checkpoint = read_checkpoint(model, weights_only)
    except CheckpointNotFound as error:
        raise Refusal(
            f"{model!r} is neither a parameter count, such as 7B or 350M, nor the path of a config.json or a "
            "checkpoint.",
            Exit.NOT_FOUND,
        ) from error
    size = _counted([each for each in distinct_tensors(weights_in(checkpoint)) if each.is_floating_point()])
    entries = (entry for each in optimizers_in(checkpoint) for entry in each["state"].values())
    moments = [entry["exp_avg"].numel() for entry in entries if "exp_avg" in entry]
    return size._replace(trainable=sum(moments)) if moments else size


def _counted(tensors: Sequence[Tensor]) -> ModelSize:
    sizes = [tensor.numel() for tensor in tensors]
    if not sum(sizes):
        raise Refusal("It holds no weights. Give the parameter count instead, such as 7B.", Exit.FAILED)
    return ModelSize(sum(sizes), sum(sizes), max(sizes))


def _build_on_meta(place: Place) -> list[Tensor]:
    try:
        import transformers
    except ImportError as error:
        raise Refusal("Reading a config needs transformers. Install it, or give the parameter count.") from error
    file = OpenFile(place)
    try:
        fields = json.loads(file.read(0, file.size))
        if fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(f"version {transformers.__version__} knows no model_type {fields.get('model_type')!r}")
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        build = getattr(transformers, config.architectures[0]) if config.architectures else None
        with torch.device("meta"):
            return list((build or transformers.AutoModel.from_config)(config).parameters())
    except Exception as error:  # a model's constructor can raise anything
        raise Refusal(
            f"transformers cannot build a model from {place} ({type(error).__name__}: {error}). "
            "Give the parameter count instead, such as 7B.",
            Exit.FAILED,
        ) from error
