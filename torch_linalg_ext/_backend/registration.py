"""Makes the backend's name known to torch.compile, without importing Dynamo."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._dispatch import private

NAME = "torch_linalg_ext"


def backend(module: Any, inputs: Sequence[Any], **settings: Any) -> Any:
    """The entry point."""
    from .compiler import compile_graph

    return compile_graph(module, inputs, **settings)


class _AfterImport:
    """A finder of Dynamo's registry alone, which adds the backend once that module has run."""

    _is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != private.BACKEND_REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        loader: Any = self._loader
        module.__loader__ = module.__spec__.loader = loader
        loader.exec_module(module)
        private.register_backend(module, NAME, backend)


def register() -> None:
    registry: ModuleType | None = sys.modules.get(private.BACKEND_REGISTRY)
    if registry is None:
        sys.meta_path.insert(0, _AfterImport())
    else:
        private.register_backend(registry, NAME, backend)
