"""Check that a checkpoint is complete, and read its tensors against their checksums."""

import argparse

from lightning_zero.checkpoint.formats import LegacyFile
from lightning_zero.checkpoint.reader import open_checkpoint
from lightning_zero.checkpoint.storages import Storage
from lightning_zero.cli.reading import add_source, progress_bar
from lightning_zero.engine.options import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)


def run(arguments: argparse.Namespace) -> None:
    source = open_checkpoint(arguments.source)
    # What is not a `Storage` was read, and so checked, while the checkpoint was unpickled.
    storages = [each for each in source.packed(not arguments.trust).storages if isinstance(each, Storage)]
    total = sum(each.nbytes for each in storages)
    with progress_bar(total, "Verifying") as bar:
        for storage in storages:
            for block in storage.blocks():
                bar.update(len(block))
    if isinstance(source, LegacyFile):
        print(f"{source.place} opens, but its format has no checksums.")
    else:
        print(f"{source.place} is whole: {format_bytes(total)} of tensors read.")
