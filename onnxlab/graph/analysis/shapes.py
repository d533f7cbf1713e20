"""A tensor's shape in the inputs' dimension names. `Model.shape_of` gives only what onnx infers."""

from onnxlab.graph.analysis.dimensions import following
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.ops import types
from onnxlab.graph.scope import Scope


def named_shape(model: Model, name: str, scope: Scope | None = None) -> types.Shape | None:
    """The shape, in the inputs' dimension names wherever the model's shape arithmetic can be followed.

    The first shape with any other name, or with a gap, costs a pass over the model.
    """

    def is_told(size: int | str | None) -> bool:
        """Exporters make up names for the sizes of outputs, which say less than the inputs' names."""
        return isinstance(size, int) or size in _input_dimensions(model)

    shape, home = model.shape_of(name, scope), (scope or model.main).home(name)
    if home is None or name not in home.producers or (shape is not None and all(map(is_told, shape))):
        return shape
    followed = following.shapes(model).get((home.path, name))
    if shape is None:
        return followed
    if followed is None or types.shapes_clash(shape, followed):
        return shape
    pairs = zip(shape, followed, strict=True)
    return tuple(old if new is None or is_told(old) else new for old, new in pairs)


@once_per_model
def _input_dimensions(model: Model) -> set[str]:
    shapes = (types.shape(model.type_of(name)) or () for name in model.main.inputs)
    return {size for shape in shapes for size in shape if isinstance(size, str)}
