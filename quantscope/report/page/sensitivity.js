// Each layer's share of the output noise, or each block's.

const SENSITIVE_LINES = 12;

const summedShare = (layers) => layers.reduce((sum, layer) => sum + layer.noise_share, 0);

function drawSensitivity(page) {
  const { sensitivity, sharesGrouped, sharesUnfolded, printing } = page;
  const isOpen = (block) => printing || sharesUnfolded.has(block);
  const lines = sharesGrouped
    ? groupedLines(sensitivity.layers, isOpen, (first, second) => summedShare(second) - summedShare(first))
    : sensitivity.layers.map((row) => ({ row }));
  const shown = printing || sharesGrouped || page.allShares ? lines : lines.slice(0, SENSITIVE_LINES);
  const layersOf = ({ row, rows }) => rows ?? [row];
  const largest = lines.reduce((most, line) => Math.max(most, summedShare(layersOf(line))), 0) || 1;
  const shareCell = (line) => {
    const share = summedShare(layersOf(line));
    const bar = html("span", { class: "bar", style: `width: calc((100% - 52px) * ${share / largest})` });
    return html("td", { class: "share" }, bar, ` ${percent(100 * share)}%`);
  };
  const layerLine = (line) => {
    const { row: layer, isInside } = line;
    const name = html("span", { class: "name" }, withModule(layer));
    const row = sensitivity.run.byName.get(layer.name);
    return html(
      "tr",
      { class: isInside ? "inside" : null },
      html("td", {}, row ? link(() => page.reveal(sensitivity.run, row.position, "layers"), name) : name),
      html("td", { class: "minor" }, layer.op),
      shareCell(line),
      html("td", { class: "figure" }, layer.status === "ok" ? fixed(layer.sqnr_db, 1) : layer.status),
      html("td", { class: "minor" }, layer.blame),
    );
  };
  const blockLine = (line) => {
    const { block, rows } = line;
    const onclick = () => page.update({ sharesUnfolded: toggled(sharesUnfolded, block) });
    return html(
      "tr",
      { class: "block", "aria-expanded": line.isOpen, "data-focus": `share ${block.id}`, tabindex: 0, onclick },
      html("td", { class: "name" }, html("div", {}, block.name)),
      html("td", { class: "minor" }, counted(rows.length, "layer")),
      shareCell(line),
      html("td", { class: "figure broken" }, rows.some((layer) => layer.status === "broken") && "broken"),
      html("td", { class: "minor" }),
    );
  };
  const titles = {
    [sharesGrouped ? "Block or layer" : "Layer"]: null,
    Operator: "minor",
    "Share of the output noise": "wide",
    "SQNR alone, dB": "figure",
    Cause: "minor",
  };
  const table = byId("shares");
  const headers = Object.entries(titles).map(([title, kind]) => html("th", { class: kind }, title));
  table.tHead.replaceChildren(html("tr", {}, headers));
  table.tBodies[0].replaceChildren(...shown.map((line) => (line.row ? layerLine : blockLine)(line)));
  byId("group-shares").checked = sharesGrouped;

  const rest = lines.slice(shown.length).flatMap(layersOf);
  const others = [
    `The other ${counted(rest.length, "layer")} share ${percent(100 * summedShare(rest))}%. `,
    link(() => page.update({ allShares: true }), "Show them"),
  ];
  const note = sharesGrouped ? "A block's share is the sum of its layers'." : "";
  byId("other-shares").replaceChildren(...(rest.length ? others : [note]));
}

function listenToSensitivity(page) {
  const body = byId("shares").tBodies[0];
  body.addEventListener("keydown", (event) => onListKey(event, [...body.querySelectorAll(".block")]));
  byId("group-shares").addEventListener("change", ({ target }) => page.update({ sharesGrouped: target.checked }));
}
