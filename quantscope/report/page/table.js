// The layer table. It holds one page of rows at a time, so its size does not grow with the model's.

const PAGE_ROWS = 25;

const dbColumn = (key, title) => ({ key, title, isFigure: true, text: (row) => decibels(row[key]) });
const COLUMNS = [
  { key: "position", title: "#", isFigure: true },
  { key: "name", title: "Layer" },
  { key: "op", title: "Operator" },
  { key: "precision", title: "Precision", text: (row) => row.precision ?? row.dtype },
  {
    key: "matched_by",
    title: "Matched by",
    text: (row) => `${row.matched_by ?? "–"}${row.doubtful ? ", doubtful" : ""}`,
  },
  {
    ...dbColumn("sqnr_db", "SQNR, dB"),
    text: (row) => (row.status === "ok" ? decibels(row.sqnr_db) : statusText(row)),
  },
  dbColumn("local_sqnr_db", "Local, dB"),
  dbColumn("worst_channel_sqnr_db", "Worst channel"),
  {
    key: "within_tolerance_pct",
    title: "In\u00a0tolerance /\u00a0best,\u00a0%",
    isFigure: true,
    text: (row) => `${percent(row.within_tolerance_pct)} / ${percent(row.within_tolerance_ceiling_pct)}`,
  },
  {
    key: "clipped_pct",
    title: "Clipped, %",
    isFigure: true,
    descends: true,
    text: (row) => percent(row.clipped_pct, 2),
  },
  { key: "mismatched_codes", title: "Mismatched codes", isFigure: true, descends: true },
];

/** In order of a dB figure, broken rows count as the lowest. Rows without the figure come last either way. */
function sortedRows(rows, { key, descending }) {
  const valueOf = (row) => (key.endsWith("_db") && isBroken(row) ? -Number.MAX_VALUE : row[key]);
  const collator = new Intl.Collator("en", { numeric: true });
  return [...rows].sort((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (descending ? -1 : 1);
  });
}

function listedRows(page) {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  return sortedRows(
    page.run.rows.filter((row) => words.every((word) => row.searchText.includes(word))),
    page.order,
  );
}

function drawTable(page) {
  const columns = COLUMNS.filter(({ key }) => page.run.rows.some((row) => row[key] != null) || key === "sqnr_db");
  const rows = listedRows(page);
  const shown = rows.slice(page.offset, page.offset + PAGE_ROWS);
  const table = byId("layer-table");
  table.tHead.replaceChildren(
    html(
      "tr",
      {},
      columns.map((column) => headerCell(page, column)),
    ),
  );
  table.tBodies[0].replaceChildren(...shown.map((row) => tableRow(page, columns, row)));

  const turn = (label, offset) => {
    const onclick = () => {
      page.offset = offset;
      drawTable(page);
    };
    return html("button", { onclick, disabled: offset < 0 || offset >= rows.length ? "" : null }, label);
  };
  const count = rows.length
    ? `${page.offset + 1} to ${page.offset + shown.length} of ${rows.length}`
    : "No layer matches.";
  const buttons =
    rows.length > PAGE_ROWS ? [turn("Previous", page.offset - PAGE_ROWS), turn("Next", page.offset + PAGE_ROWS)] : [];
  byId("pager").replaceChildren(...buttons, html("span", {}, count));
}

function headerCell(page, { key, title, isFigure, descends = false }) {
  const isSorted = page.order.key === key;
  const onclick = () => {
    page.order = { key, descending: isSorted ? !page.order.descending : descends };
    page.offset = 0;
    drawTable(page);
    document.querySelector("#layer-table th[aria-sort] button").focus();
  };
  const direction = page.order.descending ? "descending" : "ascending";
  return html(
    "th",
    { class: isFigure ? "figure" : null, "aria-sort": isSorted ? direction : null },
    html("button", { onclick }, title),
  );
}

function tableRow(page, columns, row) {
  const cells = columns.map(({ key, isFigure, text }) => {
    if (key === "name") {
      const flag =
        row.findings[0] && html("span", { class: `flag ${row.findings[0].severity}`, title: row.findings[0].kind });
      const name = withModule(row);
      return html(
        "td",
        { class: "name", title: visible(name) },
        html("div", {}, flag, html("span", {}, html("bdi", {}, name))),
      );
    }
    const kind = `${isFigure ? "figure" : ""} ${key === "sqnr_db" && isBroken(row) ? "broken" : ""}`;
    return html("td", { class: kind }, text ? text(row) : (row[key] ?? "–"));
  });
  const onfocus = () => {
    document.querySelector("#layer-table .chosen")?.classList.remove("chosen");
    element.classList.add("chosen");
    page.choose(row.position);
  };
  const onkeydown = (event) => {
    const neighbour = { ArrowUp: element.previousSibling, ArrowDown: element.nextSibling }[event.key];
    if (!neighbour) return;
    event.preventDefault();
    neighbour.focus();
  };
  const element = html(
    "tr",
    { class: row.position === page.position ? "chosen" : null, tabindex: 0, onfocus, onkeydown },
    cells,
  );
  return element;
}
