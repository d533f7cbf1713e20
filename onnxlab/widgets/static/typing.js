// Sends what is typed into a number box or a slider's readout to the kernel, before ipywidgets can change it.
const FIELDS = "input[type=number], .widget-readout";

function render({ model, el }) {
  const listening = new AbortController();
  const before = new WeakMap(); // what a field showed before the typing began
  const edited = new WeakSet();
  const shown = (field) => ("value" in field ? field.value : field.textContent);

  function commit(event, field) {
    event.stopPropagation();
    if (event.key === "Enter") event.preventDefault();
    if (!edited.delete(field)) return;
    const control = Number(/onnxlab-control-(\d+)/.exec(field.closest("[class*=onnxlab-control-]").className)[1]);
    model.send({ control, text: shown(field).trim() });
    // The kernel's answer puts a value that it takes back in place.
    field["value" in field ? "value" : "textContent"] = before.get(field);
  }

  function listen(controls) {
    const on = (type, act) =>
      controls.addEventListener(type, (event) => event.target.matches?.(FIELDS) && act(event, event.target), {
        capture: true,
        signal: listening.signal,
      });
    const remember = (_, field) => edited.has(field) || before.set(field, shown(field));
    for (const type of ["focusin", "pointerdown", "beforeinput"]) on(type, remember);
    on("input", (_, field) => edited.add(field));
    on("keydown", (event, field) => (event.key === "Enter" ? commit(event, field) : remember(event, field)));
    for (const type of ["change", "blur"]) on(type, commit);
    controls.setAttribute("data-assisted", "");
  }

  const arrival = new ResizeObserver(() => {
    if (!el.isConnected) return;
    listen(el.closest(".onnxlab-controls"));
    arrival.disconnect();
  });
  arrival.observe(el);
  return () => (listening.abort(), arrival.disconnect());
}

export default { render };
