"""Transforms from graph to graph, on one copier (`copying`) and one matcher (`matching`)."""
