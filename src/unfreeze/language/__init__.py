"""Language models: generate text from a decoder's file."""

from unfreeze.language.model import Model, load

__all__ = ["Model", "load"]
