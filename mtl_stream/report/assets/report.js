"use strict";
// The table of units shows one page at a time, so 100,000 units open as quickly as 100.
// Text reaches the page only as text nodes.
const PAGE = 20;
const { names, nIds, colours, columns } = JSON.parse(document.getElementById("unit-data").text);
const [search, subgroup, count, previous, next] =
  ["search", "subgroup", "count", "previous", "next"].map((id) => document.getElementById(id));
const head = document.querySelector("#units thead tr");
const body = document.querySelector("#units tbody");
const labels = columns[nIds];
const order = labels.map((_, row) => row);
const ids = order.map((row) => columns.slice(0, nIds).map((c) => c[row]).join(":").toLowerCase());
const formats = columns.map(formatOf);
let rows = order;
let start = 0;

// One number of decimals for a column: enough for three digits of its range.
function formatOf(column, place) {
  if (place <= nIds) return String;
  if (typeof column[0] === "boolean") return (value) => (value ? "yes" : "");
  const low = column.reduce((a, b) => Math.min(a, b ?? a), Infinity);
  const high = column.reduce((a, b) => Math.max(a, b ?? a), -Infinity);
  const natural = 2 - Math.floor(Math.log10(high - low || Math.abs(high) || 1));
  const digits = [2, 0][place - nIds - 1] ?? Math.min(Math.max(natural || 0, 0), 15);
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value === null ? "\u2013" : format(value));
}

function show() {
  body.replaceChildren();
  for (const row of rows.slice(start, start + PAGE)) {
    const line = body.insertRow();
    columns.forEach((column, place) => line.insertCell().append(formats[place](column[row])));
    const dot = document.createElement("span");
    dot.append("\u25cf ");
    dot.style.color = colours[labels[row]];
    line.cells[nIds].prepend(dot);
  }
  const [first, last, total] = [start + 1, Math.min(start + PAGE, rows.length), rows.length]
    .map((number) => number.toLocaleString("en"));
  count.textContent = rows.length ? `${first} to ${last} of ${total}` : "No unit matches";
  previous.disabled = start === 0;
  next.disabled = start + PAGE >= rows.length;
}

function filter() {
  const wanted = search.value.trim().toLowerCase();
  const chosen = subgroup.value === "" ? null : Number(subgroup.value);
  rows = order.filter((row) => (chosen ?? labels[row]) === labels[row] && ids[row].includes(wanted));
  const exact = (row) => ids[row] === wanted;
  rows = rows.filter(exact).concat(rows.filter((row) => !exact(row)));
  start = 0;
  show();
}

function sort(cell, place) {
  const sign = cell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const column = columns[place];
  const compare = place < nIds ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  order.sort((a, b) => sign * compare(column[a], column[b]));
  for (const other of head.cells) other.removeAttribute("aria-sort");
  cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  filter();
}

names.forEach((name, place) => {
  const cell = head.appendChild(document.createElement("th"));
  const button = cell.appendChild(document.createElement("button"));
  button.append(name);
  button.addEventListener("click", () => sort(cell, place));
});
colours.forEach((_, number) => subgroup.add(new Option(`Subgroup ${number}`, number)));
search.addEventListener("input", filter);
subgroup.addEventListener("change", filter);
for (const [button, step] of [[previous, -PAGE], [next, PAGE]]) {
  button.addEventListener("click", () => {
    start += step;
    show();
  });
}
show();
