// Sends what is typed into a number box or a slider's readout to the kernel, before ipywidgets can change it.
const FIELDS = "input[type=number], .widget-readout";

function render({ model, el }) {
  const listening = new AbortController();
  const before = new WeakMap(); // what a readout showed before the typing began
  const drafts = new Map(); // by field: its text, until the kernel has answered to that very text
  const edited = new WeakSet();
  const isBox = (field) => "value" in field;
  const shown = (field) => (isBox(field) ? field.value : field.textContent);
  const numberOf = (field) => Number(/onnxlab-control-(\d+)/.exec(field.closest("[class*=onnxlab-control-]").className)[1]);

  // ipywidgets fills a box with the kernel's value whenever it hears of it, however old that is by then.
  function restore(field) {
    if (drafts.has(field) && field.value !== drafts.get(field)) field.value = drafts.get(field);
  }

  function edit(event, field) {
    edited.add(field);
    if (isBox(field)) drafts.set(field, field.value), event.stopPropagation();
  }

  function commit(event, field) {
    event.stopPropagation();
    if (event.key === "Enter") event.preventDefault();
    if (!edited.delete(field)) return;
    restore(field);
    model.send({ control: numberOf(field), text: shown(field).trim() });
    // The kernel's answer puts a value that it takes back in place.
    if (!isBox(field)) field.textContent = before.get(field);
  }

  model.on("msg:custom", ({ control, text, value }) => {
    for (const [field, draft] of drafts) {
      if (numberOf(field) === control && draft === text && !edited.has(field)) drafts.delete(field), (field.value = value);
      else restore(field);
    }
  });

  function listen(controls) {
    const on = (type, act) =>
      controls.addEventListener(type, (event) => event.target.matches?.(FIELDS) && act(event, event.target), {
        capture: true,
        signal: listening.signal,
      });
    const prepare = (_, field) => (restore(field), edited.has(field) || before.set(field, shown(field)));
    for (const type of ["focusin", "pointerdown", "beforeinput"]) on(type, prepare);
    on("input", edit);
    on("keydown", (event, field) => (event.key === "Enter" ? commit(event, field) : prepare(event, field)));
    for (const type of ["change", "blur"]) on(type, commit);
    // On these, ipywidgets drops a point, which would make 25 of 2.5.
    for (const type of ["keypress", "keyup"]) on(type, (event) => event.stopPropagation());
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
