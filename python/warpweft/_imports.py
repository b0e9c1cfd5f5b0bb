"""Putting off work until the program imports a module that is slow to import, and that it may never need."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class AfterImport:
    """An action that needs a module."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module, self._action = module, action
        self._is_searching = False

    def request(self) -> None:
        """Runs it now if the module has been imported, and otherwise once, as soon as it has been."""
        if self._module in sys.modules:
            self._action()
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """What the other finders give for the module, with a loader that also runs the action."""
        if name != self._module or self._is_searching:
            return None
        # Removing itself from `sys.meta_path` instead could make another thread's import skip a finder.
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
