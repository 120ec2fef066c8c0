"use strict";
// The table of units shows one page at a time, so 100,000 units open as quickly as 100.
// Text reaches the page only as text nodes.
const PAGE = 20;
const MOST_DECIMALS = 8; // past which an exponent is easier to read
const { total, subgroups, patterns, columns } = JSON.parse(document.getElementById("unit-data").text);
const [FORMULA, NUMBER] = [new RegExp(`^(?:${patterns[0]})`), new RegExp(`^${patterns[1]}$`)];
const [search, subgroup, count, previous, next, download, sample] =
  ["search", "subgroup", "count", "previous", "next", "download", "sample"]
    .map((id) => document.getElementById(id));
const head = document.querySelector("#units thead tr");
const body = document.querySelector("#units tbody");
const ofKind = (kind) => columns.filter((column) => column.kind === kind);
const ids = ofKind("id");
const [labels, second] = ofKind("subgroup");
const [chance, secondChance] = ofKind("probability");
const shown = columns.filter((column) => column !== second && column !== secondChance);
const every = ids[0].values.map((_, row) => row);
const whole = (number) => number.toLocaleString("en");

// The controls and the table are both drawn from this, and the browser's history keeps it.
let state = { search: "", subgroup: "", sort: null, sign: 1, start: 0, ...history.state };
let order = every; // sorted
let rows = every; // sorted and filtered
let foldedIds;

// Searching

// Letters that Unicode does not split into a plain letter and an accent.
const PLAIN = { ø: "o", ł: "l", đ: "d", ð: "d", ħ: "h", ı: "i", ß: "ss", æ: "ae", œ: "oe", þ: "th", ς: "σ", "−": "-" };
const UNSPLIT = new RegExp(`[${Object.keys(PLAIN).join("")}]`, "g");

// Drop case and accents, and let any separator of an id's columns be one space.
function fold(text) {
  return text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "")
    .replace(UNSPLIT, (letter) => PLAIN[letter]).replace(/[\s:,]+/g, " ").trim();
}

// The ids that hold the words as typed, or failing any, in any order.
function matching(among, wanted) {
  foldedIds ??= every.map((row) => fold(ids.map(({ values }) => values[row]).join(" ")));
  const words = wanted.split(" ");
  let found = among.filter((row) => foldedIds[row].includes(wanted));
  if (!found.length) found = among.filter((row) => words.every((word) => foldedIds[row].includes(word)));
  if (state.sort !== null) return found;
  const exact = (row) => foldedIds[row] === wanted;
  return found.filter(exact).concat(found.filter((row) => !exact(row)));
}

function filter() {
  const wanted = fold(state.search);
  rows = state.subgroup === "" ? order : order.filter((row) => labels.values[row] === Number(state.subgroup));
  if (wanted) rows = matching(rows, wanted);
}

// Sorting

// An id that spells a number sorts as one, before any text. BigInt keeps long ones apart.
function idKey(id) {
  if (/^-?\d+$/.test(id)) return BigInt(id);
  return NUMBER.test(id.startsWith("-") ? id : `-${id}`) ? Number(id) : id;
}

function sort() {
  const column = shown[state.sort];
  if (!column) return;
  const keys = column.kind === "id" ? column.values.map(idKey) : column.values;
  const { compare } = new Intl.Collator("en", { numeric: true });
  order = every.slice().sort((one, other) => {
    const [a, b] = [keys[one], keys[other]];
    if (a === null || b === null) return (a === null) - (b === null); // last, in either direction
    const [aText, bText] = [typeof a === "string", typeof b === "string"];
    return state.sign * (aText && bText ? compare(a, b) : aText - bText || (a > b) - (a < b));
  });
}

// Showing

function numberFormat({ kind, decimals }) {
  if (decimals > MOST_DECIMALS) return (value) => value.toExponential(3);
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  const { format } = new Intl.NumberFormat("en", digits);
  const [step, one] = [10 ** -decimals, format(1)];
  if (kind === "probability") return (value) => (format(value) === one ? `>${format(1 - step)}` : format(value));
  return (value) => format(value).replace(/^-(?=[0.]+$)/, "");
}

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

function content(column, row) {
  const value = column.values[row];
  if (value === null) return "\u2013";
  if (column.kind === "id") return element("span", value);
  if (column.kind === "flag") return value ? "yes" : "";
  if (column.kind !== "subgroup") return (column.format ??= numberFormat(column))(value);
  const [name, colour] = subgroups[value];
  const dot = element("span", "\u25cf ");
  dot.style.color = colour;
  return element("span", dot, name);
}

function cell(column, row) {
  const made = element("td", content(column, row));
  if (second && second.values[row] !== null) {
    if (column === labels) made.append(element("small", "or ", content(second, row)));
    if (column === chance) made.append(element("small", content(secondChance, row)));
  }
  return made;
}

function show() {
  const { start } = state;
  const page = rows.slice(start, start + PAGE);
  body.replaceChildren(...page.map((row) => element("tr", ...shown.map((column) => cell(column, row)))));
  [...head.cells].forEach((heading, place) => {
    if (place === state.sort) heading.setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
    else heading.removeAttribute("aria-sort");
  });
  const listed = every.length < total ? " listed" : "";
  count.textContent = rows.length
    ? `${whole(start + 1)} to ${whole(start + page.length)} of ${whole(rows.length)}${listed}`
    : `No${listed} unit matches`;
  previous.disabled = start === 0;
  next.disabled = start + PAGE >= rows.length;
  download.disabled = !rows.length;
}

function setControls() {
  search.value = state.search;
  subgroup.value = state.subgroup;
}

function remember() {
  try {
    history.replaceState(state, "");
  } catch {
    // Some browsers refuse frequent calls. The table is right all the same.
  }
}

function change(changes) {
  state = { ...state, start: 0, ...changes };
  if ("sort" in changes) sort();
  if (!("start" in changes)) filter();
  show();
  remember();
}

// The download

// As in the library's own files, an apostrophe keeps a spreadsheet from running text as a formula.
function quoted(text) {
  const safe = FORMULA.test(text) && !NUMBER.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function field({ kind, values }, row) {
  if (values[row] === null) return "";
  if (kind === "subgroup") return quoted(subgroups[values[row]][0]);
  return kind === "id" ? quoted(values[row]) : values[row];
}

function save() {
  const lines = [columns.map(({ name }) => quoted(name)), ...rows.map((row) => columns.map((c) => field(c, row)))];
  // The byte order mark tells Excel that the text is UTF-8.
  const file = new Blob(["\ufeff", lines.map((line) => `${line.join(",")}\r\n`).join("")], { type: "text/csv" });
  const link = element("a");
  link.download = every.length < total ? "units-sample.csv" : "units.csv";
  link.href = URL.createObjectURL(file);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000); // by when the browser has read it
}

// Whatever is wider than the screen says so, and fades out on the side that has more.
function cueScrolling(box) {
  const cue = element("p", "Scroll sideways for more \u2192");
  cue.className = "cue";
  cue.hidden = true;
  box.before(cue);
  const update = () => {
    const hidden = box.scrollWidth - box.clientWidth;
    cue.hidden = hidden <= 1;
    box.tabIndex = cue.hidden ? -1 : 0;
    box.classList.toggle("more", hidden - box.scrollLeft > 1);
  };
  const observer = new ResizeObserver(() => requestAnimationFrame(update));
  for (const part of [box, box.querySelector("table, img")]) observer.observe(part);
  box.addEventListener("scroll", update);
  update();
}

shown.forEach(({ name }, place) => {
  const button = element("button", name);
  button.addEventListener("click", () => change({ sort: place, sign: state.sort === place ? -state.sign : 1 }));
  head.append(element("th", button));
});
for (const [place, [name]] of Object.entries(subgroups)) {
  subgroup.add(new Option(name === place ? `Subgroup ${name}` : name, place));
}
subgroup.hidden = !labels;
sample.hidden = every.length === total;
sample.firstChild.append(
  `This page lists ${whole(every.length)} of the ${whole(total)} units, taken evenly from each subgroup and the outliers.`,
);
search.addEventListener("input", () => change({ search: search.value }));
subgroup.addEventListener("change", () => change({ subgroup: subgroup.value }));
previous.addEventListener("click", () => change({ start: state.start - PAGE }));
next.addEventListener("click", () => change({ start: state.start + PAGE }));
download.addEventListener("click", save);
// A link to a section starts a new entry in the history. "hashchange" may come after the page is left.
addEventListener("popstate", remember);
addEventListener("pageshow", setControls); // a browser may clear them when it brings a page back

// A reload may bring another fit under the same name, which the kept state need not suit.
if (!labels || !(state.subgroup in subgroups)) state.subgroup = "";
if (!shown[state.sort]) state.sort = null;
setControls();
sort();
filter();
if (state.start >= rows.length) state.start = 0;
show();
document.querySelectorAll(".scroll").forEach(cueScrolling);
