// What the graph says of one box: under the pointer, and beside the canvas once it is chosen.

const BLOCKS_WORST_LAYERS = 10;

const shapeText = (box) => box.shape && (box.shape.join(" × ") || "scalar");

function boxTooltip(page, box) {
  const line = (colouring) => {
    const { tone, text } = rateBox(colouring, page.run, box);
    return text && html("div", {}, html("span", { class: `swatch tone-${tone}` }), `${colouring.title}: ${text}`);
  };
  const kind = box.parts ? layerCount(box) : [box.op, shapeText(box)].filter(Boolean).join(", ");
  const lines = Object.values(COLOURINGS).map(line);
  return [html("div", { class: "name" }, box.name), html("div", { class: "muted" }, kind), ...lines.filter(Boolean)];
}

function drawGraphPanel(page) {
  const [host, box] = [byId("graph-panel"), page.chosenBox];
  const row = !page.box && page.run.byPosition.get(page.position);
  const toTable = link(() => page.reveal(page.run, page.position, "layers"), "Show in the table");
  if (row) host.replaceChildren(layerDetail(page, row, host, toTable, wiringFacts(page, box)));
  else host.replaceChildren(box.parts ? blockDetail(page, box) : leafDetail(page, box));
  host.scrollTop = 0;
}

function wiringFacts(page, leaf) {
  const item = (other) =>
    html(
      "div",
      {},
      link(() => page.chooseBox(other), other.name),
    );
  const links = (boxes) => (boxes.length ? boxes.map(item) : null);
  const placement = [ratePlacement(page.run, leaf).text, page.run.placement.cpu[leaf.id]].filter(Boolean).join(": ");
  return [
    ["Shape", shapeText(leaf)],
    ["Placement", placement || null],
    ["Reads", links(leaf.sources)],
    ["Read by", links(leaf.readers)],
  ];
}

/** One that has no row in this run. */
function leafDetail(page, leaf) {
  const output = leaf.kind === "output" && outputRow(page.run, leaf);
  const why = {
    layer: `This layer was not measured in ${page.run.name}.`,
    host: "This follows the model's cut: it runs on the host, in float.",
    other: "This holds no quantized values, so it is no layer and has no figures.",
    output: output ? "An output of the model." : `This output was not measured in ${page.run.name}.`,
  }[leaf.kind];
  const known = output ? facts(page.run, output) : [["Operator", leaf.op]];
  const list = factList([...known, ...wiringFacts(page, leaf)]);
  return html("div", {}, html("h3", { class: "name" }, leaf.name), html("p", { class: "muted" }, why), list);
}

function blockDetail(page, block) {
  const { run } = page;
  const rows = rowsIn(run, block);
  const summary = (colouring) => {
    const { counts } = rateBox(colouring, run, block);
    const part = ([tone, count]) =>
      html("div", {}, html("span", { class: `swatch tone-${tone}` }), `${colouring.tones[tone]} (${count})`);
    return [colouring.title, counts.size ? [...counts].map(part) : null];
  };
  const key = { local: "local_sqnr_db", cumulative: "sqnr_db" }[page.colouring] ?? worstFirst(run).key;
  return html(
    "div",
    {},
    html("h3", { class: "name" }, swatch(run), block.name),
    html(
      "div",
      { class: "small on-screen" },
      `${layerCount(block)}. `,
      rows.length > 0 && link(() => page.revealBlock(block), "Show in the table"),
    ),
    rows.flatMap((row) => row.findings).map((one) => findingNote(page, one)),
    html("h4", {}, `Noisiest layers, by ${key === "sqnr_db" ? "SQNR" : "local SQNR"}`),
    noisiest(rows, key, BLOCKS_WORST_LAYERS, (row) => page.choose(run, row.position)),
    factList(Object.values(COLOURINGS).map(summary)),
  );
}
