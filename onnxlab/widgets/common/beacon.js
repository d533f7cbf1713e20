// While this view is live, its snapshot is hidden. After a page reload the kernel's updates to the snapshot are
// dropped, so saving would keep an old state without a word.
const PATIENCE = 1500; // milliseconds for an update to arrive

function render({ model, el }) {
  const snapshot = `.onnxlab-snapshot.${model.get("key")}`;
  el.innerHTML = `<style>${snapshot}, .jp-OutputArea-child:has(${snapshot}) { display: none !important; }</style>
    <div class="onnxlab-warning" hidden>
      Saving now would keep an older state of this view. Run the cell again, or display the view in a new cell.
    </div>`;
  const warning = el.lastElementChild;
  let timer;

  function check() {
    const saved = [...document.querySelectorAll(snapshot)].map((each) => Number(each.dataset.revision));
    warning.hidden = !saved.length || Math.max(...saved) >= model.get("revision");
    if (!warning.hidden) schedule();
  }

  function schedule() {
    clearTimeout(timer);
    timer = setTimeout(check, PATIENCE);
  }

  model.on("change:revision", schedule);
  schedule();

  const arrival = new ResizeObserver(() => {
    if (!el.isConnected) return;
    el.closest(".onnxlab").spellcheck = false;
    // A lab that opens inside an explorer may be below the window's edge.
    el.closest(".onnxlab .onnxlab")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
    arrival.disconnect();
  });
  arrival.observe(el);
  return () => (clearTimeout(timer), arrival.disconnect());
}

export default { render };
