"""Pictures of explanations, graphs and training. Each shows in a notebook, and has a `save` method."""

from unfreeze.api.diagrams import graph
from unfreeze.drawing.diagram import Diagram
from unfreeze.drawing.heat import Highlights, highlight, overlay
from unfreeze.drawing.markup import Page
from unfreeze.drawing.report import report

__all__ = ["Diagram", "Highlights", "Page", "graph", "highlight", "overlay", "report"]
