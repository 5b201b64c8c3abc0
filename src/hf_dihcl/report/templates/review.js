// The review of suspect rows. report/review.py builds its data, and data/decisions.py reads its download.
// The user's text is only ever assigned to `textContent`.
const PAGE_SIZE = 12;
const getElement = (id) => document.getElementById(id);
const review = JSON.parse(getElement("review-data").textContent);
const storageKey = `hf-dihcl-decisions-${review.format}-${review.run_id}`;
const list = getElement("entries");
const filters = ["search", "issue-filter", "class-filter", "decision-filter"].map(getElement);
const rowByEntry = new WeakMap();
let decisions = {}; // by the row's index
let matches = [];
let pageStart = 0;

const getClassName = (label) => review.class_names[label] ?? `${label}`;
const normalizeText = (text) => text.normalize("NFC").toLowerCase();
const hasSuggestion = (row) => row.preferred_label !== row.label && row.preferred_label < review.class_names.length;
const createClassOptions = () => review.class_names.map((name, label) => new Option(name, label));

/** Apply `change` to the stored decisions, which another tab may have changed. */
function updateDecisions(change = () => {}) {
  const warning = getElement("storage-warning");
  try {
    if (warning.hidden) decisions = JSON.parse(localStorage.getItem(storageKey)) ?? {};
    change();
    localStorage.setItem(storageKey, JSON.stringify(decisions));
  } catch {
    change();
    warning.hidden = false;
  }
}

/** Record `action` for the row of `entry`. Without an action, remove its decision. */
function decideRow(entry, action, label) {
  const row = rowByEntry.get(entry);
  // The scores mark the downloaded file as private, which keeps it out of uploads to the Hub.
  const decision = { index: row.index, action, label, dih: row.dih, label_issue_score: row.label_issue_score };
  updateDecisions(() => (action ? (decisions[row.index] = decision) : delete decisions[row.index]));
  renderDecision(entry);
  renderStatus();
}

function renderDecision(entry) {
  const { action = "", label } = decisions[rowByEntry.get(entry).index] ?? {};
  entry.dataset.action = action;
  for (const button of entry.querySelectorAll("button")) button.ariaPressed = button.dataset.action === action;
  // The other options are added on demand, because there may be thousands of classes.
  entry.querySelector("select").replaceChildren(new Option(label === undefined ? "Other label" : getClassName(label), ""));
}

function createEntry(row) {
  const entry = getElement("entry").content.firstElementChild.cloneNode(true);
  const setText = (selector, text) => Object.assign(entry.querySelector(selector), { textContent: text, hidden: !text });
  Object.assign(entry.querySelector("img"), row.image ? { src: row.image } : { hidden: true });
  setText("q", row.text);
  setText(".given", row.label >= 0 ? getClassName(row.label) : row.target);
  setText(".suggestion", row.preferred_label !== row.label && `→ ${getClassName(row.preferred_label)}`);
  setText(".issue", row.issue_type).dataset.type = row.issue_type;
  const details = [
    row.origin,
    row.label_issue_score !== null && `score ${row.label_issue_score}`,
    row.confidence !== null && `confidence ${row.confidence}`,
    row.worst_target && `worst target: ${row.worst_target}`,
    row.duplicate,
  ];
  setText("small", details.filter(Boolean).join(" · "));
  entry.querySelector("[data-action=relabel]").disabled = !hasSuggestion(row);
  for (const control of entry.querySelectorAll("[data-action=relabel], select")) control.hidden = !review.class_names.length;
  rowByEntry.set(entry, row);
  renderDecision(entry);
  return entry;
}

function renderStatus() {
  const [first, last, total, decided] = [pageStart + 1, pageStart + list.children.length, matches.length, Object.keys(decisions).length].map(
    (count) => count.toLocaleString("en"),
  );
  getElement("status").textContent = `${matches.length ? `${first} to ${last} of ${total} listed rows` : "No listed row matches"}, ${decided} decided`;
}

function showPage(start) {
  pageStart = start;
  list.replaceChildren(...matches.slice(start, start + PAGE_SIZE).map(createEntry));
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + PAGE_SIZE >= matches.length;
  renderStatus();
}

function applyFilters() {
  const [query, issueType, label, decisionState] = filters.map((filter) => filter.value);
  const words = normalizeText(query).split(/\s+/);
  matches = review.rows.filter(
    (row) =>
      (issueType === "all" || row.issue_type === issueType) &&
      (label === "" || row.label === Number(label)) &&
      (decisionState === "" || row.index in decisions === (decisionState === "decided")) &&
      words.every((word) => row.searchText.includes(word)),
  );
  showPage(0);
}

/** Focus the entry `offset` (1 or -1) after `entry`, on another page if need be. */
function moveFocus(entry, offset) {
  const position = pageStart + [...list.children].indexOf(entry) + offset;
  if (position < 0 || position >= matches.length) return;
  if (position < pageStart || position >= pageStart + PAGE_SIZE) showPage(position - (position % PAGE_SIZE));
  list.children[position - pageStart].focus();
}

function applyAction(entry, action) {
  const row = rowByEntry.get(entry);
  if (action === "relabel" && !hasSuggestion(row)) return;
  decideRow(entry, action, action === "relabel" ? row.preferred_label : undefined);
  entry.focus({ preventScroll: true });
}

function fillClassOptions({ target }) {
  if (target.matches("select") && target.length === 1) target.append(...createClassOptions());
}

function commitLabel(select) {
  const entry = select.closest(".entry");
  const label = Number(select.value);
  if (select.value === "") return;
  if (label === rowByEntry.get(entry).label) decideRow(entry, "keep");
  else decideRow(entry, "relabel", label);
  entry.focus();
}

list.addEventListener("click", ({ target }) => {
  if (target.matches("button")) applyAction(target.closest(".entry"), target.ariaPressed === "true" ? undefined : target.dataset.action);
});
list.addEventListener("pointerdown", fillClassOptions);
list.addEventListener("focusin", fillClassOptions);
// Typing changes a closed menu at every letter, so the keyboard commits with Enter.
let isTyping = false;
list.addEventListener("change", ({ target }) => isTyping || commitLabel(target));
list.addEventListener("focusout", ({ target }) => target.matches("select") && target.value !== "" && commitLabel(target));
for (const type of ["keyup", "pointerdown"]) document.addEventListener(type, () => (isTyping = false));

document.addEventListener("keydown", (event) => {
  const { target } = event;
  const key = event.key.toLowerCase();
  const entry = target.closest(".entry");
  const action = { k: "keep", d: "drop", r: "relabel" }[key];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (entry && target.matches("select")) {
    isTyping = true;
    if (key === "escape") renderDecision(entry);
    if (key !== "enter" && key !== "escape") return;
    entry.focus();
  } else if (target.matches("select") || (target.matches("input") && key !== "arrowdown")) return;
  else if (key === "/") filters[0].focus();
  else if (!entry) {
    // Below the review, the arrow keys scroll.
    if (key !== "arrowdown" || !matches.length || list.getBoundingClientRect().top < 0) return;
    list.firstElementChild.focus();
  } else if (key === "arrowdown" || key === "arrowup") moveFocus(entry, key === "arrowdown" ? 1 : -1);
  else if (key === "l") entry.querySelector("select").focus();
  else if (key === "u") applyAction(entry);
  else if (action) {
    applyAction(entry, action);
    if (entry.dataset.action === action) moveFocus(entry, 1);
  } else return;
  event.preventDefault();
});

getElement("previous").addEventListener("click", () => showPage(pageStart - PAGE_SIZE));
getElement("next").addEventListener("click", () => showPage(pageStart + PAGE_SIZE));
getElement("download").addEventListener("click", () => {
  updateDecisions();
  const content = JSON.stringify({ format: review.format, run_id: review.run_id, decisions: Object.values(decisions) });
  const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: review.file_name }).click();
});
for (const filter of filters) filter.addEventListener("input", applyFilters);

for (const row of review.rows) {
  row.searchText = normalizeText([row.text, row.origin, row.target, review.class_names[row.label], review.class_names[row.preferred_label]].join("\n"));
}
getElement("class-filter").append(...createClassOptions());
updateDecisions();
applyFilters();
