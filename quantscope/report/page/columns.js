// The layer table's columns, and its order. A `minor` column gives way on a phone.

const dbColumn = (key, title) => ({ key, title, isFigure: true, text: (row) => decibels(row[key]) });
const COLUMNS = [
  { key: "position", title: "#", isFigure: true, minor: true },
  { key: "name", title: "Layer" },
  { key: "op", title: "Operator", minor: true },
  { key: "precision", title: "Precision", minor: true, text: precisionOf },
  {
    key: "matched_by",
    title: "Matched by",
    minor: true,
    text: (row) => `${row.matched_by ?? "–"}${row.doubtful ? ", doubtful" : ""}`,
  },
  {
    ...dbColumn("sqnr_db", "SQNR, dB"),
    text: (row) => (row.status === "ok" ? decibels(row.sqnr_db) : statusText(row)),
  },
  dbColumn("local_sqnr_db", "Local, dB"),
  { ...dbColumn("worst_channel_sqnr_db", "Worst channel"), minor: true },
  {
    key: "within_tolerance_pct",
    title: "In\u00a0tolerance /\u00a0best,\u00a0%",
    isFigure: true,
    minor: true,
    text: (row) => `${percent(row.within_tolerance_pct)} / ${percent(row.within_tolerance_ceiling_pct)}`,
  },
  {
    key: "clipped_pct",
    title: "Clipped, %",
    isFigure: true,
    minor: true,
    descends: true,
    text: (row) => percent(row.clipped_pct, 2),
  },
  { key: "mismatched_codes", title: "Mismatched codes", isFigure: true, minor: true, descends: true },
];
const COLLATOR = new Intl.Collator("en", { numeric: true });

const columnClass = ({ isFigure, minor }) => `${isFigure ? "figure" : ""} ${minor ? "minor" : ""}`;

/** In order of a dB figure, broken rows count as the lowest. Rows without the figure come last either way. */
function sortedRows(rows, { key, descending }) {
  const valueOf = (row) => (key.endsWith("_db") && isBroken(row) ? -Number.MAX_VALUE : row[key]);
  return [...rows].sort((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return (typeof a === "string" ? COLLATOR.compare(a, b) : a - b) * (descending ? -1 : 1);
  });
}

/** The order that puts the layers which add most error first. */
function worstFirst(run) {
  return { key: run.rows.some((row) => row.local_sqnr_db != null) ? "local_sqnr_db" : "sqnr_db", descending: false };
}

function figureCell(column, row) {
  const { key, text } = column;
  const kind = `${columnClass(column)} ${key === "sqnr_db" && isBroken(row) ? "broken" : ""}`;
  return html("td", { class: kind }, text ? text(row) : (row[key] ?? "–"));
}

/** A block's figure is its worst layer's, column by column. */
function blockCell(column, rows) {
  const { key, isFigure, descends } = column;
  if (isFigure && key !== "position") {
    // Only the SQNR's column says that a layer is broken. In the others, its figure may not be the worst.
    const ranked = sortedRows(key === "sqnr_db" ? rows : rows.map((row) => ({ ...row, status: "ok" })), {
      key,
      descending: descends,
    });
    return figureCell(column, ranked[0]);
  }
  const kinds = new Set(rows.map(precisionOf));
  const text = { op: counted(rows.length, "layer"), precision: kinds.size > 1 ? "mixed" : [...kinds][0] }[key];
  return html("td", { class: columnClass(column) }, text);
}
