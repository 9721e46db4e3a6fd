"""What the user said about training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """What is None is chosen."""

    task: str | None = None
    epochs: int | None = None
    lr: float | None = None
    optimizer: str = "adamw"
    batch_size: int | None = None
    validation: float | None = None
    seed: int = 0
    train: Sequence[str] = ()
    lora: int | None = None
    scores: str | None = None
    device: str = "cpu"
    workers: int | None = None
    classes: Sequence[str] = ()
    classes_beside: Sequence[str] = ()
    """Those that a file beside the model names."""
    class_weights: str | None = None
    keep_outputs: bool = False
    keep_sparse: bool = False
    keep_quantized: bool = False
    keeps_structure: bool = False
    """Whether the saved model is to have the file's own nodes, inputs and outputs."""
