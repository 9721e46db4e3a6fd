"""Edits that prepare a loaded model for fine-tuning."""

from unfreeze.passes.heads import replace_head
from unfreeze.passes.lora import add_lora, merge_lora
from unfreeze.passes.scores import logits

__all__ = ["add_lora", "logits", "merge_lora", "replace_head"]
