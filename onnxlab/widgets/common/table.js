// Shows the page that the kernel sends, and reports clicks on headings, rows and the pager.
function render({ model, el }) {
  el.classList.add("onnxlab-table");
  el.innerHTML = `<div></div>
    <nav><span></span><button aria-label="Previous page">‹</button><button aria-label="Next page">›</button></nav>`;
  const [page, pager] = el.children;
  const [count, previous, next] = pager.children;
  previous.onclick = () => model.send({ turn: -1 });
  next.onclick = () => model.send({ turn: 1 });

  function clickable(element, message) {
    element.tabIndex = 0;
    element.onclick = () => model.send(message);
    element.onkeydown = (event) => event.key === "Enter" && model.send(message);
  }

  function paint() {
    const { start = 0, stop = 0, total = 0, sorted, chosen } = model.get("place");
    page.innerHTML = model.get("value");
    const [head, ...rows] = page.querySelectorAll("tr");
    [...(head?.cells ?? [])].forEach((cell, sort) => clickable(cell, { sort }));
    rows.forEach((line, row) => clickable(line, { row }));
    for (const cell of page.querySelectorAll("td")) {
      cell.title = cell.textContent;
      cell.classList.toggle("onnxlab-name", /^\S{25,}$/.test(cell.textContent));
    }
    if (sorted) head?.cells[sorted[0]]?.setAttribute("aria-sort", sorted[1] ? "ascending" : "descending");
    rows[chosen]?.setAttribute("aria-selected", "true");
    pager.hidden = stop - start === total;
    count.textContent = `${(start + 1).toLocaleString()}–${stop.toLocaleString()} of ${total.toLocaleString()}`;
    previous.disabled = start === 0;
    next.disabled = stop === total;
  }

  model.on("change:value", paint);
  model.on("change:place", paint);
  paint();
}

export default { render };
