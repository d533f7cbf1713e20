// Pans and zooms the SVG that the kernel sends, keeps its selection in sight, and reports clicks.
const LEGIBLE = 0.68; // a tall picture is not made smaller than this to fit
const NEARLY_LEGIBLE = 0.58; // unless all of it then fits
const BARELY_LEGIBLE = 0.5; // a wide picture is not made smaller than this
const LARGEST_FIT = 1.1;
const DRAG = 4; // pixels; a shorter move is a click

function render({ model, el }) {
  el.classList.add(model.get("fixed") ? "onnxlab-chart" : "onnxlab-picture");
  el.innerHTML = `<div class="onnxlab-caption"></div>
    <div class="onnxlab-stage" tabindex="0" data-lm-suppress-shortcuts="true"></div>
    <nav><button aria-label="Zoom in">+</button><button aria-label="Zoom out">−</button>
    <button aria-label="Fit the whole picture">Fit</button></nav>`;
  const [caption, stage, tools] = el.children;
  const send = (message) => model.send({ version: model.get("version"), ...message });
  let view = { x: 0, y: 0, scale: 1 };
  let steered = false; // once the reader has panned or zoomed, resizing leaves the view alone
  let press = null;
  let painted; // the version on show

  function move(next) {
    view = next;
    const svg = stage.firstElementChild;
    if (svg && !model.get("fixed")) svg.style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  }

  function selectedBox() {
    const nodes = [...stage.querySelectorAll(".selected")];
    return (nodes.find((node) => node.dataset.side === model.get("side")) ?? nodes[0])?.getBBox();
  }

  // Along one axis: the picture in the middle if it fits, and else `focus` as near the middle as can be.
  function offset(room, length, focus) {
    const spare = room - length;
    return spare >= 0 ? spare / 2 : Math.max(spare, Math.min(0, room / 2 - focus));
  }

  function centre(scale) {
    const { width, height } = stage.firstElementChild.viewBox.baseVal;
    const box = selectedBox() ?? { x: width / 2, y: 0, width: 0, height: 0 };
    const x = offset(stage.clientWidth, width * scale, (box.x + box.width / 2) * scale);
    move({ x, y: offset(stage.clientHeight, height * scale, (box.y + box.height / 2) * scale), scale });
  }

  function fit(whole) {
    if (!stage.firstElementChild || !stage.clientWidth) return;
    const { width, height } = stage.firstElementChild.viewBox.baseVal;
    const across = Math.min(stage.clientWidth / width, LARGEST_FIT);
    const both = Math.min(across, stage.clientHeight / height);
    centre(whole || both >= NEARLY_LEGIBLE ? both : Math.max(both, Math.min(LEGIBLE, across), BARELY_LEGIBLE));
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
    const box = stage.clientWidth && selectedBox();
    if (!box) return;
    const [left, top] = [view.x + box.x * view.scale, view.y + box.y * view.scale];
    const [right, bottom] = [left + box.width * view.scale, top + box.height * view.scale];
    if (left < 0 || top < 0 || right > stage.clientWidth || bottom > stage.clientHeight) centre(view.scale);
  }

  // The same boxes with other labels or colours stay where the reader has put them.
  function paint() {
    stage.innerHTML = model.get("value");
    steered &&= painted === model.get("version");
    painted = model.get("version");
    move(view);
    highlight();
    if (!steered) fit(false);
  }

  function label() {
    const links = model.get("crumbs").map((text, crumb) => {
      const link = Object.assign(document.createElement("button"), { textContent: text, ariaLabel: text });
      link.onclick = () => send({ crumb });
      return link;
    });
    const last = Object.assign(document.createElement("span"), { textContent: model.get("caption") });
    caption.replaceChildren(...links, last);
    last.title = last.textContent;
  }

  stage.onpointerdown = (event) => {
    const { key, side } = event.target.closest(".node")?.dataset ?? {};
    const click = key && { key, side, version: model.get("version") };
    press = event.button === 0 ? { x: event.clientX, y: event.clientY, from: view, dragged: false, click } : null;
  };
  stage.onpointermove = (event) => {
    if (!press || !event.buttons) return;
    const [dx, dy] = [event.clientX - press.x, event.clientY - press.y];
    if (!press.dragged && Math.hypot(dx, dy) < DRAG) return;
    press.dragged = steered = true;
    stage.setPointerCapture(event.pointerId);
    move({ ...press.from, x: press.from.x + dx, y: press.from.y + dy });
  };
  // The browser reports no click on a box that was painted again while the button was down.
  stage.onmouseup = (event) => {
    if (press?.click && !press.dragged && event.detail < 2) send(press.click);
    press = null;
  };
  // The wheel scrolls the notebook, unless the picture was clicked first or the reader pinches.
  stage.onwheel = (event) => {
    if (model.get("fixed") || !(event.ctrlKey || event.metaKey || stage.matches(":focus"))) return;
    event.preventDefault();
    const { left, top } = stage.getBoundingClientRect();
    const step = Math.max(-25, Math.min(25, event.deltaY));
    zoom(Math.exp(-step / 140), event.clientX - left, event.clientY - top);
  };
  // Focus goes to the frame and not to the cell, where the next letters would be commands.
  el.tabIndex = -1;
  stage.onpointerleave = () => stage.matches(":focus") && el.focus({ preventScroll: true });
  const [zoomIn, zoomOut, fitAll] = tools.children;
  zoomIn.onclick = () => zoom(1.3);
  zoomOut.onclick = () => zoom(1 / 1.3);
  fitAll.onclick = () => fit(true);

  model.on("change:value", paint);
  for (const name of ["selected", "side"]) model.on(`change:${name}`, highlight);
  for (const name of ["caption", "crumbs"]) model.on(`change:${name}`, label);
  paint();
  label();
  const resizing = new ResizeObserver(() => steered || fit(false));
  resizing.observe(stage);
  return () => resizing.disconnect();
}

export default { render };
