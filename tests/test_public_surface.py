"""The names, arguments and columns that programs may rely on. They only ever grow."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pandas as pd
from support import parse

import onnxlab
from onnxlab import examples
from onnxlab.cli import command

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ["", ".examples", ".rules", ".testing", ".compat.onnxdiff", ".compat.onnx_matcher"]
RULE = "y = Relu(x)\n=>\ny = Abs(x)"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members(owner):
    """What a class defines itself, leaving out what it inherits from other libraries."""
    ours = [base for base in owner.__mro__ if base.__module__.startswith("onnxlab")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(owner, name, None)
        yield f"{owner.__name__}.{name}{signature(member) if callable(member) else ''}"


def names():
    # These are made by calls.
    results = "Check", "Comparison", "Diff", "Matches", "Profile", "Repair", "Rewrite", "Variants"
    for suffix in MODULES:
        module = import_module(f"onnxlab{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            plain = (
                name in results
                or isinstance(value, str)
                or (inspect.isclass(value) and issubclass(value, Exception))
            )
            yield f"{module.__name__}.{name}{'' if plain else signature(value)}"
            yield from members(value) if inspect.isclass(value) else ()
    model = examples.yolo()
    returned = [
        onnxlab.Graph(model)[0],
        onnxlab.Pattern("y = Sigmoid(x)").find(model)[0],
        onnxlab.explore(model, model, run=False),
        onnxlab.testing.compare_strict(model, model),
    ]
    for value in returned:
        yield from members(type(value))
    yield "flags: " + " ".join(sorted(command._parser()._option_string_actions))


def tables(a, b):
    result, comparison, pattern = onnxlab.diff(a, b), onnxlab.compare(a, b), onnxlab.Pattern(RULE)
    found = {
        f"{type(owner).__name__}.{name}": getattr(owner, name)
        for owner in (
            result,
            comparison,
            onnxlab.rewrite(a, RULE),
            onnxlab.repair(a, b),
            onnxlab.profile(a, b, runs=1),
            onnxlab.check(a, properties="sizes"),
        )
        for name in dir(owner)
        if not name.startswith("_")
    }
    found |= {
        "Comparison.impact()": comparison.impact(),
        "Graph.to_frame()": onnxlab.Graph(a).to_frame(),
        "Matches.to_frame()": pattern.find(a).to_frame(),
        "Pattern.explain()": pattern.explain(b),
        "bisect_optimizers()": onnxlab.bisect_optimizers(a),
    }
    for name, table in found.items():
        if isinstance(table, pd.DataFrame):
            yield f"{name}: " + ", ".join(f"{column} {dtype}" for column, dtype in table.dtypes.items())


def model(body):
    return parse(f"g (float[4] x) => (float[4] y) {{ {body} }}")


def surface():
    return [
        *names(),
        *tables(
            model("k = Constant<value_float=2.0>() [r] r = Relu(x) [y] y = Mul(r, k)"), model("y = Neg(x)")
        ),
    ]


def pinned():
    """pandas 2.2 has no type for text, and keeps it as objects."""
    text = PINNED.read_text("utf-8")
    if pd.__version__.startswith("2.2."):
        text = re.sub(r" str(?=,|$)", " object", text, flags=re.MULTILINE)
    return text.splitlines()


def test_the_public_surface_is_as_pinned():
    assert surface() == pinned()


def test_empty_tables_have_the_same_columns_and_dtypes():
    same = model("y = Neg(x)")
    assert set(tables(same, same)) <= set(pinned())
