"""The words that a pattern for one model may use, for completing them as they are typed."""

from collections import Counter
from typing import NamedTuple

from onnxlab.graph import Model
from onnxlab.graph.ops import schemas
from onnxlab.patterns.language.grammar import MEASURES, TESTS

CONDITIONS = (*TESTS, *MEASURES)


class Operator(NamedTuple):
    """An operator as a pattern spells it."""

    label: str
    uses: int  # in the model
    attributes: list[str]


def operators(model: Model) -> list[Operator]:
    """The model's own operators, commonest first, and then the other standard ones."""
    nodes = model.nodes
    uses = Counter(node.label for node in nodes)
    attributes: dict[str, set[str]] = {label: set() for label in uses}
    for node in nodes:
        attributes[node.label].update(attribute.name for attribute in node.proto.attribute)
    version = model.opsets.get("", schemas.DEFAULT_OPSET)
    for op in sorted(schemas.operators()[""]):
        schema = schemas.schema("", op, version)
        attributes.setdefault(op, set()).update(schema.attributes if schema else ())
    by_use = sorted(attributes, key=lambda label: -uses[label])
    return [Operator(label, uses[label], sorted(attributes[label])) for label in by_use]
