"""Treadle's front door. The public names are in `__init__.pyi` and load on first use."""

import lazy_loader

from treadle.shadowing import refuse_shadowed_packages

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

refuse_shadowed_packages()
