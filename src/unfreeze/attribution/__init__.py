"""Which pixels, tokens or other parts of a tensor a score comes from. None of these changes the graph."""

from unfreeze.attribution.methods import Attribution, grad_cam, integrated_gradients, saliency

__all__ = ["Attribution", "grad_cam", "integrated_gradients", "saliency"]
