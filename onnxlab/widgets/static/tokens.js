// Shows the texts that the kernel sends, and reports a click on a token. The arrow keys move along a text.
function render({ model, el }) {
  el.classList.add("onnxlab-tokens");
  el.dataset.lmSuppressShortcuts = "true";
  el.tabIndex = 0;
  const choose = (token) => token?.dataset.key && model.send({ key: token.dataset.key });
  el.onclick = (event) => choose(event.target.closest("[data-key]"));
  el.onkeydown = (event) => {
    const chosen = el.querySelector("[aria-selected]");
    const next = { ArrowRight: chosen?.nextElementSibling, ArrowLeft: chosen?.previousElementSibling };
    if (!(event.key in next)) return;
    event.preventDefault();
    choose(chosen ? next[event.key] : el.querySelector("[data-key]"));
  };

  function mark() {
    for (const token of el.querySelectorAll("[data-key]")) {
      token.ariaSelected = token.dataset.key === model.get("selected") ? "true" : null;
    }
  }

  function paint() {
    el.innerHTML = model.get("value");
    mark();
  }

  model.on("change:value", paint);
  model.on("change:selected", mark);
  paint();
}

export default { render };
