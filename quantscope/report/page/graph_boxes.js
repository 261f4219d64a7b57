// The graph's shapes: layers, folded blocks, the frames of open ones, ports and edges.

const CHARACTER_PIXELS = 6.7;
const PADDING = 8;

/** Names differ at their end, so a long one loses its start, or its middle if it spans two names. */
function fitted(text, pixels) {
  const [characters, room] = [[...visible(text)], Math.max(2, Math.floor(pixels / CHARACTER_PIXELS))];
  if (characters.length <= room) return characters.join("");
  const ends = text.split(" … ");
  if (ends.length > 1) return [ends[0], ends.at(-1)].map((end) => fitted(end, pixels / 2 - 11)).join(" … ");
  return `…${characters.slice(1 - room).join("")}`;
}

/** The box that stands for this one: the outermost folded block around it, else itself. */
const drawnFor = (box, open) => blocksAround(box).find((block) => !open.has(block)) ?? box;

const layerCount = (block) => counted(block.leaves.length, "layer");

function drawContents(page, { block, places, edges }, marked) {
  const edge = ({ tail, head, points }) => {
    const d = `M${points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}`;
    const isMarked = tail.box === marked || head.box === marked;
    return svg("path", { class: `wire ${isMarked ? "marked" : ""} ${head.port ? "leaves" : ""}`, d });
  };
  const shape = (place) => {
    const group = place.port ? drawPort(page, block, place) : drawBox(page, place, marked);
    return fill(group, { transform: `translate(${place.x.toFixed(1)} ${place.y.toFixed(1)})` }, []);
  };
  return [...edges.map(edge), ...places.map(shape)];
}

/** Edges end at a block's frame in any order, so each of several ports says which box is at its far end. */
function drawPort(page, block, { port: [word, ids], x }) {
  const far = ids.map((id) => page.boxes[id]);
  const dot = svg(
    "circle",
    { cx: 4, cy: 4, r: 4 },
    svg("title", {}, `${word} ${far.map((box) => box.name).join(", ")}`),
  );
  const around = new Set(blocksAround(block));
  const beside = new Set(far.map((box) => blocksAround(box).find((one) => !around.has(one)) ?? box));
  const [{ label }] = beside;
  const text = fitted(label, 110) + (beside.size > 1 ? ` +${beside.size - 1}` : "");
  const isOneOfSeveral = block.ports.filter(([other]) => other === word).length > 1;
  const place = { x: 4, y: word === "From" ? -3 : 17, "text-anchor": x < 50 ? "start" : "middle" };
  return svg("g", { class: "port" }, dot, isOneOfSeveral && svg("text", place, text));
}

function drawBox(page, { box, inner, width, height }, marked) {
  const rating = rateBox(COLOURINGS[page.colouring], page.run, box);
  const finding = worstFinding(rowsIn(page.run, box).flatMap((row) => row.findings));
  const isPartlyUnknown = rating.counts.has("unknown");
  const face = svg(
    "g",
    {
      class: `box tone-${rating.tone} ${box === marked ? "marked" : ""} ${isPartlyUnknown ? "unsure" : ""}`,
      role: "button",
      "aria-label": visible([box.name, box.op, rating.text].filter(Boolean).join(", ")),
      "aria-expanded": box.parts ? Boolean(inner) : null,
      "data-focus": `box ${box.id}`,
      "data-id": box.id,
      tabindex: box === marked ? 0 : -1,
    },
    (inner ? openFace : box.parts ? foldedFace : leafFace)(box, rating, width, height),
    finding && findingMark(finding, width),
  );
  if (!inner) return face;
  const place = `translate(${(width - inner.width) / 2 - inner.left} ${FRAME.title - inner.top})`;
  const contents = svg("g", { transform: place }, drawContents(page, inner, marked));
  return svg("g", {}, svg("rect", { class: "frame", width, height, rx: 7 }), face, contents);
}

/** A text on the left, which gives way to one on the right. */
function textLine(y, width, [left, kind], right = "") {
  const figure = fitted(right, width * 0.68);
  const room = width - 2 * PADDING - (figure ? figure.length * 6 + 6 : 0);
  return [
    svg("text", { class: kind, x: PADDING, y }, fitted(left, room)),
    figure && svg("text", { x: width - PADDING, y, "text-anchor": "end" }, figure),
  ];
}

function leafFace(box, { text }, width, height) {
  const body = svg("rect", { class: "body", width, height, rx: box.kind === "output" ? 12 : 4 });
  if (box.kind === "output") return [body, ...textLine(16, width, [box.name, "strong"], text)];
  return [body, ...textLine(14, width, [box.op, "strong"], text), ...textLine(28, width, [box.label, "label"])];
}

function foldedFace(block, { text, counts }, width, height) {
  const total = [...counts.values()].reduce((sum, count) => sum + count, 0);
  const [start, length] = [width - 162, 44];
  let used = 0;
  const segment = ([tone, count]) => {
    const shape = { x: start + (length * used) / total, y: 9, width: (length * count) / total, height: 8 };
    used += count;
    return svg("rect", { class: `mix tone-${tone}`, ...shape });
  };
  return [
    svg("rect", { class: "behind", x: 3, y: 3, width, height, rx: 7 }),
    svg("rect", { class: "body", width, height, rx: 7 }),
    svg("text", { class: "sign", x: width - PADDING, y: 18, "text-anchor": "end" }, "+"),
    svg("text", { class: "label strong", x: PADDING, y: 17 }, fitted(block.label, start - 70)),
    svg("text", { x: start - 6, y: 17, "text-anchor": "end" }, layerCount(block)),
    ...(counts.size > 1 ? [...counts].map(segment) : []),
    svg("text", { x: width - PADDING - 14, y: 17, "text-anchor": "end" }, fitted(text, 104)),
  ];
}

function openFace(block, { text }, width) {
  return [
    svg("rect", { class: "body", width, height: 24, rx: 7 }),
    ...textLine(16, width - 14, [block.label, "label strong"], text),
    svg("text", { class: "sign", x: width - PADDING, y: 16, "text-anchor": "end" }, "−"),
  ];
}

function findingMark({ severity }, width) {
  const parts = [svg("circle", { r: 7.5 }), svg("text", { y: 4, "text-anchor": "middle" }, "!")];
  return svg("g", { class: `alert ${severity}`, transform: `translate(${width} 0)` }, parts);
}
