// One layer of one run: its findings, its facts and its plots. The table and the graph each have it beside them.

function drawDetail(page) {
  const host = byId("detail");
  const row = page.run.byPosition.get(page.position);
  const toGraph = page.hasGraph && link(() => page.reveal(page.run, page.position, "graph"), "Show in the graph");
  host.replaceChildren(row ? layerDetail(page, row, host, toGraph) : html("p", {}, "This run has no layers."));
}

function layerDetail(page, row, host, action, moreFacts = []) {
  const { run } = page;
  return html(
    "div",
    { class: run.series },
    html("h3", { class: "name" }, swatch(run), row.name),
    html("div", { class: "small on-screen" }, action),
    row.findings.map((one) => findingNote(page, one)),
    factList([...facts(run, row), ...moreFacts]),
    row.plot ? plots(page, run, row, Math.min(chartWidth(host), 450)) : html("p", { class: "muted" }, whyNoPlots(row)),
  );
}

function findingNote(page, { id, severity, message }) {
  const back = html(
    "span",
    { class: "on-screen" },
    " ",
    link(() => showFinding(page, id), "Go to the finding"),
  );
  return html("p", { class: `finding ${severity}` }, message, back);
}

function factList(pairs) {
  const known = pairs.filter(([, text]) => text != null);
  return html("dl", {}, ...known.map(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]));
}

function outcomeText(row) {
  const figure = row.status === "ok" ? withUnit(row.sqnr_db) : statusText(row);
  return `${figure} on ${counted(row.samples, "sample")}`;
}

function facts(run, row) {
  const output = run.outputs.get(row.position);
  const grid = row.scale == null ? "" : `, scale ${row.scale}, zero point ${row.zero_point}`;
  const arithmetic = run.source !== "scheme" ? "on the device" : `${row.arithmetic} arithmetic`;
  const explained = row.explained_sqnr_db == null ? "" : `; quantization explains ${withUnit(row.explained_sqnr_db)}`;
  const known = (value, text) => (value == null ? null : text);
  return [
    ["Operator", [row.op, row.precision, arithmetic].filter(Boolean).join(", ")],
    ["Module", row.module],
    ["ONNX nodes", row.nodes.join(", ") || null],
    ["Tensor", row.tensor],
    [
      "In the trace",
      known(row.trace_name, `${row.trace_name}, by ${row.matched_by}${row.doubtful ? ": doubtful" : ""}`),
    ],
    ["Encoding", row.dtype + grid],
    [
      "Status",
      row.status === "ok" ? null : statusText(row) + (row.nonfinite_values ? `, ${row.nonfinite_values} values` : ""),
    ],
    ["SQNR", known(row.sqnr_db, `${withUnit(row.sqnr_db)} on ${counted(row.samples, "sample")}`)],
    ["As an output", output && outcomeText(output) !== outcomeText(row) ? outcomeText(output) : null],
    ["Local SQNR", known(row.local_sqnr_db, withUnit(row.local_sqnr_db) + explained)],
    ["Weights' SQNR", known(row.weight_sqnr_db, withUnit(row.weight_sqnr_db))],
    ["Expected SQNR", known(row.expected_sqnr_db, withUnit(row.expected_sqnr_db))],
    ["Cosine", known(row.cosine, `${fixed(row.cosine, 6)}; largest error ${brief(row.max_abs_error)}`)],
    ["Equal", known(row.equal_pct, `${percent(row.equal_pct, 2)}%`)],
    ["Masked", row.masked_pct ? `${percent(row.masked_pct)}%, left out` : null],
    ["Mismatched codes", row.mismatched_codes],
    ["Overflowed sums", row.accumulator_overflows || null],
  ];
}

function whyNoPlots(row) {
  if (isBroken(row) || row.equal_pct != null) return "There are no finite real values to plot.";
  return "This page has no plots for this layer. With very many layers it keeps the worst; details.npz has them all.";
}
