// Pans and zooms the SVG that the kernel sends, and reports clicks on its nodes.
const SMALLEST_LEGIBLE = 0.6;
const LARGEST_FIT = 1.15;
const DRAG = 4; // pixels; a shorter move is a click

function render({ model, el }) {
  el.classList.add("onnxlab-picture");
  el.innerHTML = `<div class="onnxlab-caption"></div><div class="onnxlab-stage" tabindex="0"></div>
    <nav><button aria-label="Zoom in">+</button><button aria-label="Zoom out">−</button>
    <button aria-label="Fit the whole picture">Fit</button></nav>`;
  const [caption, stage, tools] = el.children;
  let view = { x: 0, y: 0, scale: 1 };
  let steered = false; // once the reader has panned or zoomed, resizing leaves the view alone
  let press = null;

  function move(next) {
    view = next;
    const svg = stage.firstElementChild;
    if (svg) svg.style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  }

  // A picture that is too large to read whole starts at its top, or at the selected node.
  function fit(smallest) {
    const svg = stage.firstElementChild;
    const room = { width: stage.clientWidth, height: stage.clientHeight };
    if (!svg || !room.width) return;
    const { width, height } = svg.viewBox.baseVal;
    const across = Math.min(room.width / width, LARGEST_FIT);
    const scale = Math.max(Math.min(across, room.height / height), Math.min(smallest, across));
    const focus = stage.querySelector(".selected")?.getBBox().y ?? 0;
    const spare = room.height - height * scale;
    const y = spare >= 0 ? spare / 2 : Math.max(spare, Math.min(0, room.height / 2 - focus * scale));
    move({ x: (room.width - width * scale) / 2, y, scale });
  }

  function zoom(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
    const scale = Math.min(Math.max(view.scale * factor, 0.02), 6);
    const ratio = scale / view.scale;
    steered = true;
    move({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale });
  }

  function highlight() {
    for (const node of stage.querySelectorAll(".node")) {
      node.classList.toggle("selected", node.dataset.key === model.get("selected"));
    }
  }

  function paint() {
    stage.innerHTML = model.get("value");
    steered = false;
    highlight();
    fit(SMALLEST_LEGIBLE);
  }

  function label() {
    caption.textContent = caption.title = model.get("caption");
  }

  stage.onpointerdown = (event) => {
    if (event.button === 0) press = { x: event.clientX, y: event.clientY, from: view, dragged: false };
  };
  stage.onpointermove = (event) => {
    if (!press || !event.buttons) return;
    const [dx, dy] = [event.clientX - press.x, event.clientY - press.y];
    if (!press.dragged && Math.hypot(dx, dy) < DRAG) return;
    press.dragged = steered = true;
    stage.setPointerCapture(event.pointerId);
    move({ ...press.from, x: press.from.x + dx, y: press.from.y + dy });
  };
  stage.onclick = (event) => {
    const node = event.target.closest(".node");
    if (node && !press?.dragged) model.send({ key: node.dataset.key, side: node.dataset.side });
    press = null;
  };
  // The wheel scrolls the notebook, unless the picture was clicked first or the reader pinches.
  stage.onwheel = (event) => {
    if (!(event.ctrlKey || event.metaKey || stage.matches(":focus"))) return;
    event.preventDefault();
    const { left, top } = stage.getBoundingClientRect();
    const step = Math.max(-25, Math.min(25, event.deltaY));
    zoom(Math.exp(-step / 140), event.clientX - left, event.clientY - top);
  };
  stage.onpointerleave = () => stage.blur();
  tools.children[0].onclick = () => zoom(1.3);
  tools.children[1].onclick = () => zoom(1 / 1.3);
  tools.children[2].onclick = () => fit(0);

  model.on("change:value", paint);
  model.on("change:selected", highlight);
  model.on("change:caption", label);
  paint();
  label();
  const resizing = new ResizeObserver(() => steered || fit(SMALLEST_LEGIBLE));
  resizing.observe(stage);
  return () => resizing.disconnect();
}

export default { render };
