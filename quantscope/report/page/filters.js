// What narrows the layer table: the search, and a choice of operator, precision and finding.

const NO_FILTERS = { search: "", op: "", precision: "", finding: "" };
const ANY_FINDING = "any";
const precisionOf = (row) => row.precision ?? row.dtype;
const CHOICES = {
  op: { noun: "operator", valuesOf: (row) => [row.op] },
  precision: { noun: "precision", valuesOf: (row) => [precisionOf(row)] },
  finding: {
    noun: "finding",
    all: "With or without findings",
    valuesOf: (row) => (row.findings.length ? [ANY_FINDING, ...new Set(row.findings.map((one) => one.kind))] : []),
    text: (value) => (value === ANY_FINDING ? "any finding" : spaced(value)),
  },
};

const hasWords = (text, search) =>
  search
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));

function passes(row, filters) {
  const fits = ([key, { valuesOf }]) => !filters[key] || valuesOf(row).includes(filters[key]);
  return hasWords(row.searchText, filters.search) && Object.entries(CHOICES).every(fits);
}

/** In words, and empty where nothing is filtered. */
function filtersText(filters) {
  const chosen = Object.entries(CHOICES).filter(([key]) => filters[key]);
  const parts = chosen.map(([key, { noun }]) => `${noun} ${filters[key]}`);
  return [...(filters.search.trim() ? [`the search “${filters.search}”`] : []), ...parts].join(", ");
}

function drawFilters({ run, filters }) {
  if (byId("search").value !== filters.search) byId("search").value = filters.search;
  for (const [key, { noun, all = `All ${noun}s`, valuesOf, text = String }] of Object.entries(CHOICES)) {
    // A choice that this run lacks stays listed, since it is why the table is empty.
    const counts = new Map(filters[key] ? [[filters[key], 0]] : []);
    for (const value of run.rows.flatMap(valuesOf)) counts.set(value, (counts.get(value) ?? 0) + 1);
    const option = (value) => html("option", { value }, `${text(value)} (${counts.get(value)})`);
    const select = byId(`filter-${key}`);
    select.replaceChildren(html("option", { value: "" }, all), ...[...counts.keys()].sort().map(option));
    select.value = filters[key];
  }
}

function listenToFilters(page) {
  for (const key of Object.keys(NO_FILTERS)) {
    const control = byId(key === "search" ? key : `filter-${key}`);
    control.addEventListener("input", () => page.filter({ ...page.filters, [key]: control.value }));
  }
}
