// Error along the network: one line a run.

const DOTTED_UP_TO = 120;
// Beyond this lies float32 rounding, which would squeeze all that matters into the bottom of a chart.
const TOP_DB = 120;
const REACH_PIXELS = 8;

function drawNetwork(page) {
  const runs = page.runs.filter((run) => !page.hidden.has(run));
  page.cursors = [
    drawError(page, runs, byId("cumulative"), "sqnr_db", "SQNR, dB"),
    drawError(page, runs, byId("local"), "local_sqnr_db", "Local SQNR, dB"),
  ].filter(Boolean);
  const hidden = [...page.hidden].map((run) => run.name).join(", ");
  byId("hidden-runs").replaceChildren(hidden && visible(`Hidden, and not drawn: ${hidden}.`));
  moveCursors(page);
}

function drawLegend(page) {
  const chip = (run) => {
    const onclick = () => page.update({ hidden: toggled(page.hidden, run) });
    const label = run.reference ? `${run.name}, against ${run.reference}` : run.name;
    const attributes = { "aria-pressed": !page.hidden.has(run), "data-focus": `legend ${run.index}`, onclick };
    return html("button", attributes, swatch(run), label);
  };
  byId("legend").replaceChildren(...page.runs.map(chip));
}

function moveCursors(page) {
  for (const move of page.cursors) move(page.position);
}

/** Returns a function that moves the chart's cursor to a layer. */
function drawError(page, runs, host, key, title) {
  const figureOf = (row) => (isBroken(row) || row.status === "data_dependent" ? null : row[key]);
  const all = runs.flatMap((run) => run.rows);
  const figures = all.map(figureOf).filter((figure) => figure != null);
  if (!figures.length && !all.some(isBroken)) {
    host.replaceChildren(html("p", { class: "muted" }, runs.length ? "Not measured." : "Choose a run above."));
    return null;
  }
  const inexact = figures.filter((figure) => figure < TOP_DB);
  const last = page.tensors.length - 1;
  const plot = chart({
    width: chartWidth(host),
    height: 214,
    x: { range: [-0.5, last + 0.5], whole: true, title: "Layer, in execution order" },
    y: { range: inexact.length ? padded(inexact, 10) : [0, TOP_DB], title },
    label: `${host.id} SQNR by layer`,
  });
  const cursor = plot.upright(0, "cursor");
  for (const run of runs) drawRun(plot, run, figureOf, last < DOTTED_UP_TO);

  const positionAt = (event) => Math.min(last, Math.max(0, Math.round(plot.valueAt(event))));
  const onmousemove = (event) => {
    const position = positionAt(event);
    const lines = runs.map((run) => {
      const row = run.byPosition.get(position);
      const text = !row ? "not in this run" : figureOf(row) == null ? statusText(row) : withUnit(row[key]);
      return html("div", {}, swatch(run), `${run.name}: ${text === "ok" ? "–" : text}`);
    });
    const { name, op } = page.tensors[position];
    showTooltip(event, html("div", { class: "name" }, `${name} (${op})`), ...lines);
  };
  const onclick = (event) => {
    // Among the drawn runs' nearest layers: the point under the pointer, else the table's run, else the first.
    const position = positionAt(event);
    const gap = (row) => Math.abs(row.position - position);
    const least = all.reduce((best, row) => Math.min(best, gap(row)), Infinity);
    const near = runs.flatMap((run) => run.rows.filter((row) => gap(row) === least).map((row) => ({ run, row })));
    const pixels = ({ row }) => (figureOf(row) == null ? Infinity : plot.distanceTo(figureOf(row), event));
    const rank = (one) => Math.min(pixels(one), REACH_PIXELS) - (one.run === page.run ? 1 : 0);
    const { run, row } = near.reduce((best, one) => (rank(one) < rank(best) ? one : best));
    page.reveal(run, row.position, "layers");
    hideTooltip();
  };
  host.replaceChildren(fill(plot.root, { onmousemove, onmouseleave: hideTooltip, onclick }, []));
  return (position) => fill(cursor, { x1: plot.toX(position), x2: plot.toX(position) }, []);
}

function drawRun(plot, run, figureOf, dotted) {
  const points = run.rows.map((row) => (figureOf(row) == null ? null : [row.position, figureOf(row)]));
  const group = plot.add("g", { class: `${run.series} ${dotted ? "" : "dense"}` });
  // An exact layer, such as a reshape, would pull the line to the top edge and back.
  const onScale = points.filter((point) => !point || point[1] < TOP_DB);
  group.append(plot.line(onScale, "trend"));
  group.append(
    plot.dots(
      points.filter((point) => point && (dotted || point[1] >= TOP_DB)),
      dotted ? "" : "cloud",
    ),
  );
  const floor = plot.box.bottom - 6;
  const crosses = run.rows.filter(isBroken).map((row) => `M${plot.toX(row.position) - 4} ${floor - 4}l8 8m0 -8l-8 8`);
  plot.add("path", { class: "cross", d: crosses.join("") });
  for (const row of run.rows.filter((candidate) => candidate.findings.length)) {
    const cy = figureOf(row) == null ? floor : plot.toY(figureOf(row));
    plot.add("circle", { class: `ring ${row.findings[0].severity}`, cx: plot.toX(row.position), cy, r: 7 });
  }
}
