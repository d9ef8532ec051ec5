"""Tells whether a restored or upscaled video flickers, and whether the model caused it."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `flickerlab --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
