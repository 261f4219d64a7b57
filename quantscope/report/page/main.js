// Reads the page's data, and starts the views.

function readRun(data, boxes, packed, index) {
  const readRow = (values) => {
    const row = Object.fromEntries(data.columns.map((column, place) => [column, values[place]]));
    Object.assign(row, data.tensors[row.position], row.own);
    row.box = boxes[data.graph.boxOf[row.position]];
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
  // An output is measured on every sample, and its layer on a few. If it breaks on any, so has the layer's tensor.
  for (const row of rows) {
    const output = outputs.get(row.position);
    if (!output || !isBroken(output) || isBroken(row)) continue;
    Object.assign(row, { status: output.status, nonfinite_values: output.nonfinite_values });
    row.searchText += ` ${output.status}`;
  }
  const byBox = new Map();
  for (const row of rows) byBox.set(row.box, [...(byBox.get(row.box) ?? []), row]);
  return {
    ...packed,
    index,
    rows,
    outputs,
    byPosition: byPosition(rows),
    byName: new Map([...rows].reverse().map((row) => [row.name, row])),
    byBox,
    placement: data.graph.placements[index],
    series: `series${index % 8}`,
  };
}

function readModel(data) {
  const { tensors, baseline, tolerance, tuning, sensitivity, graph } = data;
  const boxes = readBoxes(graph);
  const runs = data.runs.map((run, index) => readRun(data, boxes, run, index));
  const shares = sensitivity && {
    run: runs.find(({ name }) => name === sensitivity.run),
    layers: sensitivity.layers.map((layer, index) => ({ ...layer, box: boxes[graph.sensitivityBoxes[index]] })),
  };
  const [firstRun, hasGraph] = [runs[data.firstRun], graph.layouts.length > 0];
  return { tensors, baseline, tolerance, tuning, sensitivity: shares, boxes, runs, firstRun, hasGraph };
}

function drawRunTabs(page) {
  for (const host of document.querySelectorAll("#run-tabs, #graph-runs")) {
    const tab = (run) => {
      const attributes = {
        class: run.series,
        "aria-pressed": run === page.run,
        "data-focus": `${host.id} ${run.index}`,
      };
      return html("button", { ...attributes, onclick: () => page.switchRun(run) }, swatch(run), run.name);
    };
    host.replaceChildren(...page.runs.map(tab));
  }
}

function start() {
  const model = readModel(JSON.parse(byId("data").textContent));
  const views = [
    [drawWeakest],
    [drawRunTabs, "run"],
    [drawLegend, "hidden"],
    [drawNetwork, "hidden", "width"],
    [moveCursors, "position"],
    [drawFilters, "run", "filters"],
    [drawTable, "run", "position", "filters", "order", "offset", "grouped", "unfolded", "printing"],
    [drawOtherTables, "printing"],
    [drawDetail, "run", "position", "width"],
    model.hasGraph && [drawColourings, "run", "colouring"],
    model.hasGraph && [drawGraph, "run", "position", "box", "colouring", "open"],
    model.hasGraph && [drawGraphPanel, "run", "position", "box", "colouring", "width"],
    model.sensitivity && [drawSensitivity, "sharesGrouped", "sharesUnfolded", "allShares", "printing"],
    model.tuning && [(page) => drawTuning(page.tuning), "width"],
  ];
  const page = new Page(model, views.filter(Boolean));
  // The address says where to scroll to, and the browser's own memory would fight it.
  history.scrollRestoration = "manual";
  readAddress(page);
  addCopyButtons();
  for (const listen of [listenToAddress, listenToFilters, listenToTable, listenToPrinting]) listen(page);
  if (model.hasGraph) listenToGraph(page);
  if (model.sensitivity) listenToSensitivity(page);
  addEventListener("resize", () => Object.assign(page, { width: innerWidth }).draw());
}

start();
