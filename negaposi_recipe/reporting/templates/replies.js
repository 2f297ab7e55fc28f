// The list of replies. Text enters the page only as text nodes, and is rendered one page at a time.
const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const turns = data.turns.map(([split, id, prompt, knowledge, reference, replies]) => ({
  split, id, prompt, knowledge, reference, replies,
  marked: replies.some(([pieces]) => pieces.length > 1),
  text: [id, prompt, knowledge, reference, ...replies.map(([pieces]) => pieces.join(""))].join("\n").toLowerCase(),
}));
let matches = [];

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function renderColumn(label, ...content) {
  return createElement("div", "", createElement("small", "", label), createElement("div", "text", ...content));
}

function renderTurn(turn) {
  const replies = turn.replies.map(([pieces, cutOff], i) =>
    renderColumn(
      (data.systems.length > 1 ? data.systems[i] : "reply") + (cutOff ? " (cut off)" : ""),
      ...pieces.map((piece, n) => (n % 2 ? createElement("mark", "", piece) : piece)),
    ));
  const context = createElement("details", "", createElement("summary", "", `${turn.split} ${turn.id} · prompt`), createElement("pre", "", turn.prompt));
  const columns = [renderColumn("knowledge", turn.knowledge || "–"), renderColumn("reference", turn.reference), ...replies];
  return createElement("article", "turn", context, createElement("div", "columns", ...columns));
}

function showMore() {
  const shown = getElement("turns").childElementCount;
  getElement("turns").append(...matches.slice(shown, shown + PAGE_SIZE).map(renderTurn));
  getElement("more").hidden = shown + PAGE_SIZE >= matches.length;
}

function applyFilters() {
  const query = getElement("search").value.trim().toLowerCase();
  const split = getElement("split").value;
  const [grounded, marked] = [getElement("grounded").checked, getElement("marked").checked];
  matches = turns.filter((turn) =>
    (!split || turn.split === split) && (!grounded || turn.knowledge) && (!marked || turn.marked) && turn.text.includes(query));
  getElement("count").textContent = `${matches.length.toLocaleString("en")} of ${turns.length.toLocaleString("en")}`;
  getElement("turns").replaceChildren();
  showMore();
}

getElement("filters").addEventListener("input", applyFilters);
getElement("filters").addEventListener("submit", (event) => event.preventDefault());
getElement("more").addEventListener("click", showMore);
applyFilters();
