// Reads the page's data, holds what is chosen, and draws the rest.

const WEAKEST_LAYERS = 8;

function readRun(data, packed, index) {
  const readRow = (values) => {
    const row = Object.fromEntries(data.columns.map((column, place) => [column, values[place]]));
    Object.assign(row, data.tensors[row.position], row.own);
    row.findings = packed.findings.filter((finding) => finding.layer === row.name);
    const kinds = row.findings.map((finding) => finding.kind);
    const names = [row.name, row.module, row.tensor, row.trace_name, ...row.nodes];
    const words = [...names, row.op, row.precision, row.status, ...kinds];
    row.searchText = words.join(" ").toLowerCase();
    return row;
  };
  const byPosition = (rows) => new Map(rows.map((row) => [row.position, row]));
  const rows = packed.rows.map(readRow).sort((first, second) => first.position - second.position);
  const outputs = byPosition(packed.outputs.map(readRow));
  return { ...packed, rows, outputs, byPosition: byPosition(rows), series: `series${index % 8}` };
}

/** The order that puts the layers which add most error first. */
function worstFirst(run) {
  return { key: run.rows.some((row) => row.local_sqnr_db != null) ? "local_sqnr_db" : "sqnr_db", descending: false };
}

class Page {
  constructor(data) {
    this.tensors = data.tensors;
    this.baseline = data.baseline;
    this.tolerance = data.tolerance;
    this.runs = data.runs.map((run, index) => readRun(data, run, index));
    this.run = this.runs[data.firstRun];
    this.hidden = new Set();
    this.cursors = [];
    this.order = worstFirst(this.run);
    this.offset = 0;
    const blamed = this.run.rows.find((row) => row.name === this.run.findings[0]?.layer);
    this.position = (blamed ?? listedRows(this)[0])?.position ?? 0;
  }

  choose(position) {
    this.position = position;
    drawDetail(this);
    moveCursors(this);
  }

  /** Turn to the table's page that has this layer, or to the first where the run or the search lacks it. */
  show(run, position) {
    this.run = run;
    const rows = listedRows(this);
    const index = Math.max(
      0,
      rows.findIndex((row) => row.position === position),
    );
    this.offset = index - (index % PAGE_ROWS);
    this.choose(run.byPosition.has(position) ? position : (rows[0]?.position ?? position));
    drawTable(this);
    const tab = (one) => {
      const onclick = () => this.show(one, this.position);
      return html("button", { class: one.series, "aria-pressed": one === run, onclick }, swatch(one), one.name);
    };
    byId("run-tabs").replaceChildren(...this.runs.map(tab));
  }

  reveal(run, position) {
    byId("search").value = "";
    this.show(run, position);
    byId("layers").scrollIntoView();
  }
}

function drawWeakest(page) {
  const { run } = page;
  const order = worstFirst(run);
  const item = (row) => {
    const onclick = () => page.reveal(run, row.position);
    const link = html("a", { class: "name", href: "#layers", onclick }, withModule(row));
    return html("li", {}, link, html("span", {}, isBroken(row) ? statusText(row) : withUnit(row[order.key])));
  };
  const rows = sortedRows(run.rows, order).slice(0, run.findings.length ? WEAKEST_LAYERS / 2 : WEAKEST_LAYERS);
  const figure = order.key === "sqnr_db" ? "SQNR" : "local SQNR";
  const heading = html("h3", {}, `Noisiest layers of ${run.name}`, html("span", { class: "muted small" }, figure));
  byId("weakest")?.replaceChildren(heading, html("ol", {}, rows.map(item)));
}

function start() {
  const data = JSON.parse(byId("data").textContent);
  const page = new Page(data);
  const drawCharts = () => {
    drawNetwork(page);
    if (data.tuning) drawTuning(data.tuning);
  };
  drawWeakest(page);
  drawLegend(page);
  drawCharts();
  page.show(page.run, page.position);

  addEventListener("resize", drawCharts);
  byId("search").addEventListener("input", () => page.show(page.run, listedRows(page)[0]?.position ?? page.position));
  for (const link of document.querySelectorAll("a[data-layer]")) {
    link.addEventListener("click", () => {
      const run = page.runs.find(({ name }) => name === link.dataset.run);
      const row = run.rows.find(({ name }) => name === JSON.parse(link.dataset.layer));
      if (row) page.reveal(run, row.position);
    });
  }
  addEventListener("beforeprint", () => {
    for (const details of document.querySelectorAll("details.prints")) details.open = true;
  });
}

start();
