"""The public graph: thin doors to the layers below."""
