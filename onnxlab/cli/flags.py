"""The flags that the `onnxdiff` command and the `%onnxdiff` magic share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from onnxlab.cli import functions
from onnxlab.errors import OptionError
from onnxlab.runners.settings import ENGINES, LEVELS, Runtime

_PASSED_ON = (
    *("seed", "inputs", "atol", "rtol", "max_rel_l2", "min_cosine"),
    *("search", "batch_size", "labels", "require", "metrics", "class_axis", "threshold", "steps"),
)
_FOR_TWO = (
    *("no_run", "layers", "repair", "profile", "minimize", "labels", "require", "metrics", "class_axis"),
    *("holdout", "restore_only", "threshold", "postprocess", "steps", "engine_a"),
)


class Parser(argparse.ArgumentParser):
    """The shared flags. A mistake raises `OptionError`; the caller adds the models and handles `help`."""

    def __init__(self, name: str, description: str, epilog: str | None = None) -> None:
        super().__init__(name, description=description, epilog=epilog, add_help=False, allow_abbrev=False)
        add = self.add_argument
        add("-h", "--help", action="store_true", help="show this text")
        add("--no-run", action="store_true", help="only diff the graphs")
        add("--layers", action="store_true", help="also compare inner tensors, and name the culprits")
        add("--seed", type=int, metavar="N", help="seed of the generated inputs (default 0)")
        add("--dim", type=_dimension, action="append", metavar="NAME=N", help="size of a dynamic dimension")
        add("--inputs", metavar="PATH", help="real inputs: an .npz or .npy file, or a folder")
        add("--atol", type=float, metavar="X", help="absolute tolerance (default: rtol × median magnitude)")
        add("--rtol", type=float, metavar="X", help="relative tolerance (default 1e-4; 2e-2 for float16)")
        add("--max-rel-l2", type=float, metavar="X", help="judge whole outputs by relative L2 error instead")
        add("--min-cosine", type=float, metavar="X", help="also require this cosine similarity")
        add("--search", type=int, metavar="N", help="at most N further samples in the search; 0 is no search")
        add("--batch-size", type=int, metavar="N", help="cut the given inputs into samples of N rows")
        add("--labels", metavar="KEY", help="the entry of the inputs that holds the right classes")
        add(
            "--require",
            type=_requirement,
            action="append",
            metavar="TEST",
            help='judge by a metric, such as "top1 >= 0.98" or "logits: kl < 0.1"',
        )
        add("--metric", dest="metrics", action="append", metavar="NAME", help="also measure this metric")
        add("--class-axis", type=int, metavar="N", help="the axis of the classes, if the graph does not tell")
        add("--threshold", type=float, metavar="X", help="the least score of a yes or a box (default 0.5)")
        add("--preprocess", metavar="FILE.py[:NAME]", help="makes a feed from each file of --inputs")
        add("--postprocess", metavar="FILE.py[:NAME]", help="maps the outputs to those that are judged")
        add("--steps", type=_steps, metavar="N", help='generate N tokens from each prompt; or "stream"')
        add("--prompt", action="append", metavar="TEXT", help="a prompt; --inputs also takes a .txt file")
        add("--tokenizer", metavar="NAME", help="a tokenizer's folder, or its name on the Hugging Face Hub")
        add("--state", type=_link, action="append", metavar="OUT=IN", help="an output that feeds an input")
        add("--optimization", choices=LEVELS, help="ONNX Runtime's optimization level for B")
        for side in "ab":
            add(f"--engine-{side}", choices=list(ENGINES), help=f"the engine that runs {side.upper()}")
        add("--config-b", type=_setting, action="append", metavar="KEY=VALUE", help="such as device=GPU")
        add("--python-b", metavar="PATH", help="run B under the interpreter of another environment")

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See {self.prog} --help.")


def compare_options(flags: argparse.Namespace, value: Callable[[str], Any] = str) -> dict[str, Any]:
    """The options of `compare` that were given as flags. `value` finds the object that a word stands for."""
    options = {name: getattr(flags, name) for name in _PASSED_ON}
    options["state"] = dict(flags.state) if flags.state else None
    if flags.tokenizer:
        options["tokenizer"] = (
            _tokenizer(given) if isinstance(given := value(flags.tokenizer), str) else given
        )
    if flags.prompt:
        if flags.inputs or not flags.tokenizer:
            raise OptionError("--prompt needs --tokenizer, and takes the place of --inputs.")
        options["inputs"] = flags.prompt
    elif flags.inputs and flags.tokenizer:
        options["inputs"] = Path(flags.inputs)  # With a tokenizer, a string could be a prompt.
    for name in ("preprocess", "postprocess"):
        if word := getattr(flags, name):
            options[name] = functions.load(given, name) if isinstance(given := value(word), str) else given
    options["dims"] = dict(flags.dim) if flags.dim else None
    options["runtime_a"] = Runtime(engine=flags.engine_a) if flags.engine_a else None
    for_b = {"optimization": flags.optimization, "engine": flags.engine_b, "python": flags.python_b}
    for_b = {name: given for name, given in (for_b | {"config": dict(flags.config_b or ())}).items() if given}
    options["runtime_b"] = Runtime(**for_b) if for_b else None
    return {name: value for name, value in options.items() if value is not None}


def check_options(flags: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    """The options of `check`, from those of `compare`. The flags for B's runtime set the only one."""
    for name in _FOR_TWO:
        if getattr(flags, name, None) or (name == "no_run" and not getattr(flags, "ort", 1)):
            spelt = "metric" if name == "metrics" else name.replace("_", "-")
            raise OptionError(f"--{spelt} is for two models. Leave it out, or give a second model.")
    return {"runtime" if name == "runtime_b" else name: value for name, value in options.items()}


def refuse_for_variants(flags: argparse.Namespace) -> None:
    """These flags look into one pair. The magic has only some of them."""
    given = {"no_run": not getattr(flags, "ort", True)}
    for name in ("no_run", "layers", "repair", "profile", "minimize"):
        if getattr(flags, name, None) or given.get(name):
            raise OptionError(
                f"--{name.replace('_', '-')} is for two models. Leave it out, or give one variant."
            )


def _steps(text: str) -> int | bool:
    if text != "stream" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f'expected a number of tokens, or "stream", not {text!r}')
    return text == "stream" or int(text)


def _link(text: str) -> tuple[str, str]:
    output, _, name = text.partition("=")
    if not (output and name):
        raise argparse.ArgumentTypeError(f"expected OUT=IN, such as stateN=state, not {text!r}")
    return output, name


def _tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise OptionError(
            "--tokenizer needs transformers. Install it with: pip install transformers"
        ) from error
    try:
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"--tokenizer cannot load {name!r}: {str(error)[:300]}") from error


def _requirement(text: str) -> str | dict[str, str]:
    output, _, condition = text.rpartition(":")
    return {output.strip(): condition.strip()} if output else text


def _setting(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as device=GPU, not {text!r}")
    return key, value


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=2, not {text!r}")
    return name, int(size)
