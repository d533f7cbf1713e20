// Runs once for each live view. It hides the snapshot while the kernel is there, and hands over to it when not.
const PATIENCE = 1500; // milliseconds for an update of the snapshot to arrive
const PULSE = 400; // milliseconds between looks at the kernel

function render({ model, el }) {
  const snapshot = `.onnxlab-snapshot.${model.get("key")}`;
  el.innerHTML = `<style>${snapshot}, .jp-OutputArea-child:has(${snapshot}) { display: none !important; }</style>
    <div class="onnxlab-warning" hidden>
      Saving now would keep an older state of this view. To keep this one, run this in a new cell:
      <code>from onnxlab.widgets import views; views[${model.get("number")}]</code>
    </div>`;
  const [hiding, warning] = el.children;
  const listening = new AbortController();
  const options = { signal: listening.signal };
  let root, timer;

  // After a page reload, the kernel's updates to the snapshot are dropped without a word.
  function checkSnapshot() {
    const saved = [...document.querySelectorAll(snapshot)].map((each) => Number(each.dataset.revision));
    warning.hidden = !saved.length || Math.max(...saved) >= model.get("revision");
    if (!warning.hidden) scheduleCheck();
  }

  function scheduleCheck() {
    clearTimeout(timer);
    timer = setTimeout(checkSnapshot, PATIENCE);
  }

  // A restart disconnects the widgets. A shutdown only takes the kernel from their manager.
  const kernel = model.widget_manager?.kernel;
  function checkKernel() {
    const replaced = kernel && (kernel.isDisposed || model.widget_manager.kernel?.id !== kernel.id);
    const gone = Boolean(replaced) || root.classList.contains("jupyter-widgets-disconnected");
    root.toggleAttribute("data-gone", gone);
    hiding.media = gone ? "not all" : "all";
  }

  // A busy kernel cannot fade its results. So they fade here, until it has answered all that came before.
  let asked = 0;
  let pressing; // a button that waits for that answer
  function doubt() {
    root.setAttribute("data-unconfirmed", "");
    const question = ++asked;
    setTimeout(() => model.send({ question }), 30);
  }
  model.on("msg:custom", ({ question }) => {
    if (question !== asked) return;
    root?.removeAttribute("data-unconfirmed");
    pressing?.click();
    pressing = null;
  });

  // Enter in a text box presses the button beside it, once the kernel is sure to have the whole text.
  function submit({ key, target }) {
    if (key !== "Enter") return;
    pressing = target.closest(".widget-box").querySelector(":scope > .onnxlab-default");
    if (pressing) doubt();
  }

  // Tables, pictures and boxes keep their keys from Jupyter, so it is handed this one from outside the view.
  function save(event) {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.stopPropagation();
    root.parentElement.dispatchEvent(new KeyboardEvent("keydown", event));
  }

  function listen() {
    const own = (event, selector) => event.target.closest?.(selector)?.closest(".onnxlab") === root;
    const on = (type, selector, act) =>
      root.addEventListener(type, (event) => own(event, selector) && act(event), { ...options, capture: true });
    on("input", "textarea, select", doubt);
    on("click", ".onnxlab-controls button", doubt);
    for (const type of ["keydown", "change", "blur"]) on(type, ".onnxlab-controls", doubt);
    on("keydown", "input[type=text]", submit);
    root.addEventListener("keydown", save, { ...options, capture: true });
    on("pointerdown", ".widget-slider", () => document.addEventListener("pointerup", doubt, { once: true }));
    on("click", ".onnxlab-once", (event) => event.detail > 1 && event.stopPropagation());
    on("onnxlab-chosen", "*", () => root.querySelector(".onnxlab-viewer")?.scrollIntoView({ block: "nearest" }));
    // To Jupyter, a letter is a command: "dd" deletes the cell. So a click that just misses a text box gives
    // the focus to the view and not to the cell, and the letters that follow go no further.
    root.tabIndex = -1;
    root.addEventListener("keydown", (event) => isLetter(event) && event.stopPropagation(), options);
  }

  model.on("change:revision", scheduleCheck);
  scheduleCheck();
  const pulse = setInterval(() => root && checkKernel(), PULSE);
  const arrival = new ResizeObserver(() => {
    if (!el.isConnected) return;
    root = el.closest(".onnxlab");
    root.spellcheck = false;
    listen();
    // A lab that opens inside an explorer may be below the window's edge.
    el.closest(".onnxlab .onnxlab")?.scrollIntoView({ block: "nearest" });
    arrival.disconnect();
  });
  arrival.observe(el);
  return () => (clearTimeout(timer), clearInterval(pulse), listening.abort(), arrival.disconnect());
}

function isLetter(event) {
  return event.key?.length === 1 && !event.ctrlKey && !event.metaKey;
}

export default { render };
