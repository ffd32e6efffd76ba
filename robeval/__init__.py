"""How robust is a classifier behind a purification defense?"""

import lazy_loader

__version__ = "0.4.0"

# The public names are those of __init__.pyi, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
