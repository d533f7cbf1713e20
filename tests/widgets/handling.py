"""Use a view as its reader would, without a browser."""

import html
import re
from contextlib import contextmanager

import ipywidgets as w
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from onnxlab.widgets.common.controls import Typing
from onnxlab.widgets.common.picture import Drawing, Picture
from onnxlab.widgets.common.table import Table


@contextmanager
def ipython():
    """A shell without a kernel, which leaves nothing behind."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    try:
        yield shell
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()


def open_widgets():
    """Their ids. ipywidgets 7 keeps them elsewhere than 8."""
    return set(w.widget._instances if hasattr(w.widget, "_instances") else w.Widget.widgets)


def walk(widget):
    """The widgets that are in sight."""
    if widget.layout.display != "none":
        yield widget
        children = getattr(widget, "children", ())
        for child in [children[widget.selected_index]] if isinstance(widget, w.Tab) else children:
            yield from walk(child)


def control(view, description):
    return next(each for each in walk(view) if getattr(each, "description", None) == description)


def of_type(view, kind):
    return [each for each in walk(view) if isinstance(each, kind)]


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def text(view):
    return words(" ".join(each.value for each in of_type(view, w.HTML | Table)))


def open_tab(view, title):
    (tabs,) = of_type(view, w.Tab)
    tabs.selected_index = [tabs.get_title(n) for n in range(len(tabs.children))].index(title)
    return next(iter(of_type(tabs, Table)), None)


def send(widget, **message):
    widget._handle_custom_msg(message, [])


def rows(table):
    return [words(row) for row in re.findall("<tr.*?</tr>", table.value)[1:]]


def picture(view):
    return of_type(view, Picture)[0]


def the_map(view):
    return next(each for each in of_type(view, Drawing) if not isinstance(each, Picture) and not each.fixed)


def boxes(drawing):
    """The text of each box, by its key."""
    found = re.findall('<g class="node" data-key="(.*?)".*?</title>(.*?)</g>', drawing.value, re.S)
    return {html.unescape(key): words(body) for key, body in found}


def click_box(drawing, label):
    send(drawing, key=next(key for key, text in boxes(drawing).items() if label in text), side="both")


def selected(view):
    """The attributes of the picture's selected box."""
    return picture(view).graph.nodes[picture(view).selected]


def type_into(view, description, text):
    number = re.search(r"control-(\d+)", " ".join(control(view, description)._dom_classes))[1]
    send(of_type(view, Typing)[0], control=int(number), text=text)


def click_node(view, op, side="a"):
    """Click the first box with that label."""
    shown = picture(view)
    send(shown, key=next(key for key, label in shown.graph.nodes(data="op") if label == op), side=side)


def snapshot(view):
    """What a notebook would save."""
    with ipython(), capture_output() as captured:
        view._ipython_display_()
    return captured.outputs[1].data["text/html"]
