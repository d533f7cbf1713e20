// Shows the page that the kernel sends, and reports clicks on headings, rows and the pager.
function render({ model, el }) {
  el.classList.add("onnxlab-table");
  el.innerHTML = `<div data-lm-suppress-shortcuts="true"></div>
    <nav><span></span><button aria-label="Previous page">‹</button><button aria-label="Next page">›</button></nav>`;
  const [page, pager] = el.children;
  const [count, previous, next] = pager.children;
  const send = (message) => model.send({ ...message, version: model.get("place").version });
  previous.onclick = () => send({ turn: -1 });
  next.onclick = () => send({ turn: 1 });

  function clickable(element, act) {
    element.tabIndex = 0;
    element.onclick = act;
    element.onkeydown = (event) => {
      const neighbour = { ArrowDown: element.nextElementSibling, ArrowUp: element.previousElementSibling }[event.key];
      if (event.key === "Enter") act();
      else if (neighbour?.onclick && element.tagName === "TR") event.preventDefault(), neighbour.focus();
    };
  }

  function choose(row, label) {
    send({ row, label });
    if (model.get("leads")) el.dispatchEvent(new CustomEvent("onnxlab-chosen", { bubbles: true }));
  }

  // The new page keeps the old one's focus and its sideways scroll.
  function replacePage() {
    const stops = () => [...page.querySelectorAll("tr, th")];
    const [focused, scrolled] = [stops().indexOf(document.activeElement), page.firstElementChild?.scrollLeft];
    page.innerHTML = model.get("value");
    return () => {
      stops()[focused]?.focus({ preventScroll: true });
      if (scrolled) page.firstElementChild.scrollLeft = scrolled;
    };
  }

  function paint() {
    const { start = 0, labels = [], total = 0, sorted, chosen } = model.get("place");
    const restore = replacePage();
    const [head, ...rows] = page.querySelectorAll("tr");
    [...(head?.cells ?? [])].forEach((cell, sort) => clickable(cell, () => send({ sort })));
    rows.forEach((line, row) => clickable(line, () => choose(row, labels[row])));
    for (const cell of page.querySelectorAll("td")) {
      cell.title = cell.textContent;
      cell.classList.toggle("onnxlab-name", /^\S{25,}$/.test(cell.textContent));
    }
    if (sorted) head?.cells[sorted[0]]?.setAttribute("aria-sort", sorted[1] ? "ascending" : "descending");
    rows[chosen]?.setAttribute("aria-selected", "true");
    const stop = start + labels.length;
    pager.hidden = labels.length === total;
    count.textContent = `${(start + 1).toLocaleString()}–${stop.toLocaleString()} of ${total.toLocaleString()}`;
    previous.disabled = start === 0;
    next.disabled = stop === total;
    restore();
  }

  model.on("change:value", paint);
  model.on("change:place", paint);
  paint();
}

export default { render };
