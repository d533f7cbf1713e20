// Colours, an underline and completions for the text area beside this element. The area keeps the text, the
// caret, undo and paste; its own letters are transparent, and a copy of them in colour lies underneath.
const TOKEN = /#.*|"(?:[^"\\]|\\.)*"|'[^']*'|\$\w+|=>|---+|[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[\p{L}_][\p{L}\d_.:]*|\s+|./giu;
const WORD_BEFORE = /[$\p{L}\d_.]*$/u;
const MOST_OFFERS = 8;

function kindOf(token, rest) {
  if (token[0] === "#") return "comment";
  if (/^["']/.test(token)) return "string";
  if (token[0] === "$") return "capture";
  if (/^(=>|---+|where|not)$/.test(token)) return "keyword";
  if (/^[-+.]?\d/.test(token)) return "number";
  return /^[\p{L}_]/u.test(token) && /^\s*\??\s*[(</]/.test(rest) ? "operator" : "";
}

// `column` counts from 1. A mistake at the end of the line underlines the gap there.
function colouredLine(line, column) {
  const element = document.createElement("div");
  for (const { 0: token, index } of `${line} `.matchAll(TOKEN)) {
    const span = element.appendChild(document.createElement("span"));
    span.textContent = token;
    span.dataset.kind = kindOf(token, line.slice(index + token.length));
    span.classList.toggle("onnxlab-wrong", index < column && column <= index + token.length);
  }
  return element;
}

// What may follow the text before the caret, as the word to insert and a remark.
function candidates(before, whole, operators, conditions) {
  const line = before.slice(before.lastIndexOf("\n") + 1).replace(WORD_BEFORE, "");
  const names = (pattern) => [...new Set(whole.replace(/#.*/g, "").match(pattern))].map((word) => [word, ""]);
  const variables = () => names(/(?<![\p{L}\d_.$<])[\p{L}_][\p{L}\d_]*(?=\s*(?:[,)\]]|=(?![^<\n]*>)))/gu);
  const isOpen = (open, close) => line.lastIndexOf(open) > line.lastIndexOf(close);
  if (line.includes("#")) return [];
  if (WORD_BEFORE.exec(before)[0][0] === "$") return names(/\$\w+/g);
  if (isOpen("(", ")")) return variables();
  if (/^\s*where\b/.test(line)) return conditions.map((word) => [word, ""]);
  if (isOpen("<", ">")) {
    const op = /=\s*([\w.]+)/.exec(line)?.[1];
    const known = operators.find(([label]) => label === op)?.[2] ?? [];
    return /=\s*$/.test(line) ? [] : known.map((word) => [word, "attribute"]);
  }
  const isChain = /^\s*$/.test(line) && /^\p{Lu}/u.test(WORD_BEFORE.exec(before)[0]);
  if (!/[=/]\s*$/.test(line) && !isChain) return [];
  return operators.map(([label, uses]) => [label, uses ? uses.toLocaleString() : ""]);
}

// Whether the line could end here, as `y = x` does. Then Enter must start a new line, and not make it `Xor`.
function mayBeVariable(before, whole) {
  const word = WORD_BEFORE.exec(before)[0];
  const uses = whole.split(/[^\p{L}\d_.]+/u).filter((each) => each === word).length;
  return /^[^(<]*=\s*[\p{L}\d_]+$/u.test(before.split("\n").at(-1)) && (uses > 1 || !/^\p{Lu}/u.test(word));
}

function assist(model, el, area, signal) {
  el.innerHTML = `<pre aria-hidden="true"></pre><ul role="listbox" aria-label="Completions" hidden></ul>`;
  const [copy, list] = el.children;
  let offers = [];
  let current = 0; // -1 while no offer is marked
  let painted;

  function paint() {
    const { text, line, column } = model.get("mistake");
    const wrong = text === area.value ? line : 0;
    const state = `${wrong}:${column}:${area.value}`;
    if (state !== painted) {
      const lines = area.value.split("\n");
      copy.replaceChildren(...lines.map((each, n) => colouredLine(each, n + 1 === wrong ? column : 0)));
    }
    painted = state;
    const [inner, outer] = [area.getBoundingClientRect(), el.closest(".onnxlab-editor").getBoundingClientRect()];
    const place = { left: inner.left - outer.left, top: inner.top - outer.top, width: inner.width, height: inner.height };
    for (const [name, value] of Object.entries(place)) copy.style[name] = `${value}px`;
    copy.scrollTo(area.scrollLeft, area.scrollTop);
  }

  // Unless asked for, completions appear only once a word is begun, so that Enter still starts a new line.
  function offer(asked) {
    const before = area.value.slice(0, area.selectionStart);
    const word = WORD_BEFORE.exec(before)[0];
    const all = candidates(before, area.value, model.get("operators"), model.get("conditions"));
    const begins = (label) => label.toLowerCase().startsWith(word.toLowerCase());
    const fitting = all.filter(([label]) => label !== word && (begins(label) || begins(label.split(".").at(-1))));
    const isWhole = all.some(([label]) => label === word);
    offers = asked || (word && !isWhole) ? fitting.slice(0, MOST_OFFERS) : [];
    current = !asked && mayBeVariable(before, area.value) ? -1 : 0;
    const lines = before.split("\n");
    list.style.left = `calc(${lines.at(-1).length - word.length}ch + ${parseFloat(getComputedStyle(area).paddingLeft) - 6 - area.scrollLeft}px)`;
    list.style.top = `calc(${lines.length * 1.5}em + ${13 - area.scrollTop}px)`;
    showOffers();
  }

  function showOffers() {
    list.hidden = !offers.length;
    list.replaceChildren(
      ...offers.map(([word, remark], index) => {
        const item = Object.assign(document.createElement("li"), { textContent: word });
        item.append(Object.assign(document.createElement("small"), { textContent: remark }));
        item.setAttribute("role", "option");
        item.setAttribute("aria-selected", index === current);
        item.onpointerdown = (event) => (event.preventDefault(), accept(word));
        return item;
      }),
    );
  }

  function dismiss() {
    offers = [];
    showOffers();
  }

  // execCommand is the only way to edit that the browser's undo knows of.
  function write(start, end, text) {
    area.setSelectionRange(start, end);
    document.execCommand("insertText", false, text);
    dismiss();
  }

  function accept(word) {
    const end = area.selectionStart;
    write(end - WORD_BEFORE.exec(area.value.slice(0, end))[0].length, end, word);
  }

  function press(event) {
    const command = event.ctrlKey || event.metaKey;
    const [mine, theirs] = model.get("replaced");
    const step = { ArrowDown: 1, ArrowUp: offers.length - 1 }[event.key];
    if (event.ctrlKey && event.key === " ") offer(true);
    else if (command && event.key === "z" && !event.shiftKey && mine && area.value === theirs) write(0, theirs.length, mine);
    else if (!offers.length || command || event.shiftKey) return;
    else if (step !== undefined) (current = current < 0 ? 0 : (current + step) % offers.length), showOffers();
    else if (event.key === "Tab" || (event.key === "Enter" && current >= 0)) accept(offers[Math.max(current, 0)][0]);
    else if (event.key === "Escape") dismiss();
    else return void (/^(Arrow|Home|End)/.test(event.key) && dismiss());
    event.preventDefault();
    event.stopPropagation();
  }

  // Shift+Enter would run the cell again, and lose the text.
  area.setAttribute("data-lm-suppress-shortcuts", "true");
  area.addEventListener("keydown", press, { signal, capture: true });
  area.addEventListener("input", (event) => (paint(), event.inputType === "insertText" ? offer(false) : dismiss()), { signal });
  area.addEventListener("scroll", paint, { signal });
  for (const type of ["blur", "pointerdown"]) area.addEventListener(type, dismiss, { signal });
  model.on("change:mistake", paint);
  // Text that the kernel sets causes no event.
  const watch = setInterval(paint, 120);
  signal.addEventListener("abort", () => clearInterval(watch));
  paint();
  el.closest(".onnxlab-editor").setAttribute("data-assisted", "");
}

function render({ model, el }) {
  el.classList.add("onnxlab-assistant");
  const listening = new AbortController();
  const arrival = setInterval(() => {
    const area = el.closest(".onnxlab-editor")?.querySelector("textarea");
    if (!area) return;
    clearInterval(arrival);
    assist(model, el, area, listening.signal);
  }, 30);
  return () => (clearInterval(arrival), listening.abort());
}

export default { render };
