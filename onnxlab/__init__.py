"""diff, blame, grep and sed for ONNX models, inside Jupyter."""

from importlib import import_module

from onnxlab.errors import ModelError, OnnxLabError, OptionError, PatternError, RewriteError, RunError

__version__ = "0.1.0"

# Names load on first use, and even `typing` is left out, so that `import onnxlab` costs nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from onnxlab.checking import Check, check
    from onnxlab.comparing import Comparison, Variants, bisect_optimizers, compare, compare_all
    from onnxlab.diffing import Diff, diff
    from onnxlab.graph import Graph
    from onnxlab.patterns import Matches, Pattern, Rewrite, rewrite
    from onnxlab.profiling import Profile, profile
    from onnxlab.repairing import Repair
    from onnxlab.repairing.repair import repair
    from onnxlab.runners import Runtime
    from onnxlab.widgets import PatternLab, explore

__all__ = [
    "Check",
    "Comparison",
    "Diff",
    "Graph",
    "Matches",
    "ModelError",
    "OnnxLabError",
    "OptionError",
    "Pattern",
    "PatternError",
    "PatternLab",
    "Profile",
    "Repair",
    "Rewrite",
    "RewriteError",
    "RunError",
    "Runtime",
    "Variants",
    "bisect_optimizers",
    "check",
    "compare",
    "compare_all",
    "diff",
    "explore",
    "profile",
    "repair",
    "rewrite",
]

_MODULES = ("compat", "examples", "rules", "testing")
_HOMES = {
    "graph": ("Graph",),
    "checking": ("Check", "check"),
    "comparing": ("Comparison", "Variants", "bisect_optimizers", "compare", "compare_all"),
    "patterns": ("Matches", "Pattern", "Rewrite", "rewrite"),
    "profiling": ("Profile", "profile"),
    "repairing": ("Repair", "repair"),
    "runners": ("Runtime",),
    "diffing": ("Diff", "diff"),
    "widgets": ("PatternLab", "explore"),
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"onnxlab.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxlab.{home}"), name)
    raise AttributeError(f"module 'onnxlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register `%onnxdiff` and `%%onnxmatch`; `%load_ext onnxlab` calls this."""
    shell.register_magics(import_module("onnxlab.magics").OnnxMagics)
