"""The engines that have a name: in the worker itself, or under another environment's interpreter."""

import importlib
import os
import pickle
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxlab.runners.engines.engine import Description
from onnxlab.runners.engines.file_engine import FileEngine, Loaded, cause_of
from onnxlab.runners.engines.standalone import serve
from onnxlab.runners.runner import Crash, Unavailable
from onnxlab.runners.settings import ENGINES, Runtime

_children: dict[tuple[str, str], subprocess.Popen[bytes]] = {}  # of the worker, by interpreter and engine


def standalone_file(runtime: Runtime) -> Path:
    """The file that runs a model on this engine without onnxlab."""
    return Path(serve.__file__).with_name(f"on_{runtime.engine}.py")


class Installed(FileEngine):
    """An engine of this environment."""

    def describe(self) -> Description:
        try:
            return Description(*self._call("describe", self.runtime.settings))
        except ImportError as error:
            raise Unavailable(
                f"The engine {self.runtime.engine} is missing ({error}). {self._remedy}"
            ) from None
        except (Unavailable, Crash):
            raise
        except Exception as error:
            raise Unavailable(
                f"The engine {self.runtime.engine} cannot start: {cause_of(error)}. Check its config."
            ) from None

    def open(self, path: str) -> Loaded:
        return self._call("load", path, self.runtime.settings)

    @property
    def _remedy(self) -> str:
        return f'Install it with: pip install "onnxlab[{self.runtime.engine}]"'

    def _call(self, function: str, *arguments: Any) -> Any:
        module = importlib.import_module(f"{serve.__package__}.{standalone_file(self.runtime).stem}")
        return getattr(module, function)(*arguments)


class Elsewhere(Installed):
    """An engine of another environment. Its process is the worker's child, and so ends with the worker."""

    def describe(self) -> Description:
        name, how = super().describe()
        return Description(name, f"{how}, in another environment")

    def open(self, path: str) -> Loaded:
        settings = self.runtime.settings
        self._call("load", path, settings)
        return lambda feed: self._call("run", path, settings, feed)

    def release(self, path: str) -> None:
        if self._key in _children:
            with suppress(Crash):
                self._call("close", path)

    @property
    def _key(self) -> tuple[str, str]:
        return str(self.runtime.python), standalone_file(self.runtime).stem

    @property
    def _remedy(self) -> str:
        return (
            f"Install it with: {self.runtime.python} -m pip install numpy {ENGINES[str(self.runtime.engine)]}"
        )

    def _call(self, function: str, *arguments: Any) -> Any:
        child = _children.get(self._key) or self._start()
        assert child.stdin and child.stdout
        try:
            serve.send(child.stdin, (function, *arguments))
            error, result = serve.Unpickler(child.stdout).load()
        except (OSError, EOFError, pickle.UnpicklingError):
            del _children[self._key]
            child.kill()
            if function == "describe":
                raise Unavailable(f"{self.runtime.python} is no Python with NumPy. {self._remedy}") from None
            raise Crash(f"the runtime crashed (exit code {child.wait()})") from None
        if error:
            raise error(result)
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        python, module = self._key
        # This environment's packages must not shadow those that the user wants to try.
        own = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        _children[self._key] = subprocess.Popen(
            [python, "-B", serve.__file__, module], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=own
        )
        return _children[self._key]
