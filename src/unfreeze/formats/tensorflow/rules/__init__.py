"""What each TensorFlow op means in ours. Importing this package registers the rules of all its modules."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
