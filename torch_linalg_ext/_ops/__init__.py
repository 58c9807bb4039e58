"""The ops, one file for each family: schema, checks, shapes, derivatives and public function."""

import importlib
import pkgutil

# Importing a file defines its ops, and routing needs them all.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
