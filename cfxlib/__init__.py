"""Visual counterfactual explanations: what in a photo must change for another class to win."""

import lazy_loader

__version__ = "0.3.0"

# PyTorch takes seconds to import, and `cfx --help` should not wait for it. The stub file beside
# this one lists the public names.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
