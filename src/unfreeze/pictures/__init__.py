"""Pictures of explanations, graphs and training. Each shows in a notebook, and has a `save` method."""

from unfreeze.pictures.diagram import Diagram
from unfreeze.pictures.heat import Highlights, highlight, overlay
from unfreeze.pictures.markup import Page
from unfreeze.pictures.selection import graph
from unfreeze.pictures.training_report import report

__all__ = ["Diagram", "Highlights", "Page", "graph", "highlight", "overlay", "report"]
