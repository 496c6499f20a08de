"""Readers of the checkpoints that DeepSpeed and FSDP write. They import neither, and run none of their code."""
