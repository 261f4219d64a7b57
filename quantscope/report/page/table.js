// The layer table. On a screen it holds one page of lines at a time, so its size does not grow with the model's.

const PAGE_ROWS = 25;

function listedRows({ run, filters, order }) {
  const kept = run.rows.filter((row) => passes(row, filters));
  return sortedRows(kept, order);
}

/** Each is `{row}` or `{block, rows}`. */
function tableLines(page) {
  const rows = listedRows(page);
  if (!page.grouped) return rows.map((row) => ({ row }));
  return groupedLines(rows, (block) => page.printing || page.unfolded.has(block));
}

function fillTable(table, page, lines) {
  const columns = COLUMNS.filter(({ key }) => page.run.rows.some((row) => row[key] != null) || key === "sqnr_db");
  const headers = columns.map((column) => headerCell(page, column));
  table.tHead.replaceChildren(html("tr", {}, headers));
  table.tBodies[0].replaceChildren(...lines.map((line) => (line.row ? layerRow : blockRow)(page, columns, line)));
  return table;
}

/** Paper has no tabs, so the other runs' tables follow the chosen one's. */
function drawOtherTables(page) {
  const others = page.printing ? page.runs.filter((run) => run !== page.run) : [];
  const parts = others.flatMap((run) => {
    const view = { ...page, run };
    const table = html("table", { class: "layers" }, html("thead"), html("tbody"));
    return [html("p", { class: "listed small" }, listedText(view)), fillTable(table, view, tableLines(view))];
  });
  byId("other-tables").replaceChildren(...parts);
}

function drawTable(page) {
  const lines = tableLines(page);
  const offset = Math.min(page.offset, Math.max(0, Math.ceil(lines.length / PAGE_ROWS) - 1) * PAGE_ROWS);
  const shown = page.printing ? lines : lines.slice(offset, offset + PAGE_ROWS);
  fillTable(byId("layer-table"), page, shown);
  byId("group-layers").checked = page.grouped;
  byId("listed").replaceChildren(listedText(page));

  const turn = (label, to) => {
    const isOff = to < 0 || to >= lines.length;
    const onclick = () => isOff || page.update({ offset: to });
    return html("button", { onclick, "aria-disabled": isOff, "data-focus": label }, label);
  };
  const count = lines.length ? `${offset + 1} to ${offset + shown.length} of ${lines.length}` : "No layer matches.";
  const buttons = [turn("Previous", offset - PAGE_ROWS), turn("Next", offset + PAGE_ROWS)];
  byId("pager").replaceChildren(...(lines.length > PAGE_ROWS ? buttons : []), html("span", {}, count));
}

/** Says what the table leaves out, on paper too. */
function listedText(page) {
  const { run, filters } = page;
  const all = `${counted(run.rows.length, "layer")} of ${run.name}`;
  const clear = html(
    "span",
    { class: "on-screen" },
    " ",
    link(() => page.filter(NO_FILTERS), "Show all"),
  );
  const parts = filtersText(filters)
    ? [html("b", {}, `Filtered to ${listedRows(page).length} of the ${all}, by ${filtersText(filters)}.`), clear]
    : [`All ${all}.`];
  const grouping = page.grouped && " A block has the worst figure of its listed layers in each column.";
  const lacking = page.boxes.filter((box) => box.kind === "layer" && !run.byBox.has(box)).length;
  const gap = lacking > 0 && ` Not measured in this run: ${counted(lacking, "more layer")}.`;
  return html("span", {}, parts, gap, grouping);
}

function headerCell(page, column) {
  const { key, title, descends = false } = column;
  const isSorted = page.order.key === key;
  const order = { key, descending: isSorted ? !page.order.descending : descends };
  const onclick = () => page.update({ order, offset: 0 });
  const printed = key === "name" ? `Layer of ${page.run.name}${filtersText(page.filters) && ", filtered"}` : title;
  const direction = page.order.descending ? "descending" : "ascending";
  return html(
    "th",
    { class: columnClass(column), "aria-sort": isSorted ? direction : null },
    // A browser repeats a table's header on each sheet, but not the buttons in it.
    page.printing ? html("span", {}, printed) : html("button", { onclick, "data-focus": `sort ${key}` }, title),
  );
}

function nameCell(name, findings) {
  const worst = worstFinding(findings);
  const flag = worst && html("span", { class: `flag ${worst.severity}`, title: spaced(worst.kind) });
  const text = html("span", {}, html("bdi", {}, name));
  return html("td", { class: "name", title: visible(name) }, html("div", {}, flag, text));
}

function layerRow(page, columns, { row, isInside }) {
  const isChosen = row.position === page.position;
  const attributes = {
    class: `${isChosen ? "chosen" : ""} ${isInside ? "inside" : ""}`,
    "aria-current": isChosen || null,
    "data-focus": `row ${row.position}`,
    tabindex: 0,
    onclick: () => page.choose(page.run, row.position),
  };
  const cell = (column) => (column.key === "name" ? nameCell(withModule(row), row.findings) : figureCell(column, row));
  return html("tr", attributes, columns.map(cell));
}

function blockRow(page, columns, { block, rows, isOpen }) {
  const attributes = {
    class: "block",
    "aria-expanded": isOpen,
    "data-focus": `block ${block.id}`,
    tabindex: 0,
    onclick: () => page.update({ unfolded: toggled(page.unfolded, block), box: block }),
  };
  const findings = rows.flatMap((row) => row.findings);
  const cell = (column) => (column.key === "name" ? nameCell(block.name, findings) : blockCell(column, rows));
  return html("tr", attributes, columns.map(cell));
}

function listenToTable(page) {
  const body = byId("layer-table").tBodies[0];
  body.addEventListener("keydown", (event) => onListKey(event, [...body.rows], (row) => !row.matches(".block")));
  byId("group-layers").addEventListener("change", ({ target }) => page.update({ grouped: target.checked, offset: 0 }));
}
