// Graphviz placed each block's parts, all folded. An open part is larger, so its row grows, and edges bend around it.

const FRAME = { side: 14, title: 38, bottom: 13, least: 400 };
// A little less than layout.py leaves between rows.
const ROW_GAP = 15;
const SAMPLE_PIXELS = 2.5;

const clamped = (share) => Math.min(1, Math.max(0, share));
const eased = (share) => clamped(share) ** 2 * (3 - 2 * clamped(share));

/** A rising map of one axis, under which each of the separate spans `[centre, length, growth]` grows. */
function stretch(spans) {
  const gain = (value, [centre, length, growth]) => growth * clamped((value - centre) / length + 0.5);
  return (value) => spans.reduce((sum, span) => sum + gain(value, span), value);
}

/** Points along a cubic Bézier spline, close enough to follow any bend. */
function sampled(spline) {
  const points = [];
  for (let start = 0; start + 3 < spline.length; start += 3) {
    const controls = spline.slice(start, start + 4);
    const steps = Math.ceil(distance(controls[0], controls[3]) / SAMPLE_PIXELS);
    for (let step = 0; step < steps; step++) {
      const t = step / steps;
      const weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t ** 2 * (1 - t), t ** 3];
      points.push([0, 1].map((axis) => weights.reduce((sum, weight, k) => sum + weight * controls[k][axis], 0)));
    }
  }
  return [...points, spline.at(-1)];
}

const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

/** Takes a point of the folded layout to its place beside the open parts. Only their own rows move sideways. */
function warp(places) {
  const rows = [...new Set(places.filter(({ inner }) => inner).map(({ folded }) => folded.y))].map((y) => {
    const own = places.filter(({ folded }) => folded.y === y);
    const spans = own.map(({ folded, width }) => [folded.x, folded.width, width - folded.width]);
    const [toX, growth] = [stretch(spans), spans.reduce((sum, span) => sum + span[2], 0)];
    const height = Math.max(...own.map(({ folded }) => folded.height));
    const taller = Math.max(...own.map((place) => place.height)) - height;
    // Edges need room above and below to get around a wide row.
    const gaps = [-1, 1].map((side) => [y + (side * (height + ROW_GAP)) / 2, ROW_GAP, Math.min(40, growth / 20)]);
    const weight = (at) => eased(1 - (Math.abs(at - y) - height / 2) / ROW_GAP);
    const shift = ([x, at], ends) => {
      // An edge to or from a box of this row moves with that box.
      const along = ends.find((end) => own.includes(end))?.folded.x ?? x;
      return weight(at) && weight(at) * (toX(along) - along - growth / 2);
    };
    return { spans: [[y, height, taller], ...gaps], shift };
  });
  const toY = stretch(rows.flatMap(({ spans }) => spans));
  return (point, ends = []) => [rows.reduce((sum, { shift }) => sum + shift(point, ends), point[0]), toY(point[1])];
}

/** The bounds of a block's contents, the place of each part and port in it, and the edges' paths. */
function arrange(block, open) {
  const places = block.layout.boxes.map(([x, y, width, height], index) => {
    const box = block.parts[index];
    const inner = open.has(box) ? arrange(box, open) : null;
    return {
      box,
      port: box ? null : block.ports[index - block.parts.length],
      inner,
      folded: { x, y, width, height },
      width: inner ? Math.max(inner.width + 2 * FRAME.side, FRAME.least) : width,
      height: inner ? inner.height + FRAME.title + FRAME.bottom : height,
    };
  });
  const moved = warp(places);
  for (const place of places) {
    const [x, y] = moved([place.folded.x, place.folded.y]);
    Object.assign(place, { x: x - place.width / 2, y: y - place.height / 2 });
  }
  const edges = block.layout.edges.map(([from, to, spline]) => {
    const [tail, head] = [places[from], places[to]];
    const points = sampled(spline).map((point) => moved(point, [tail, head]));
    attach(points, tail, spline[0]);
    attach([...points].reverse(), head, spline.at(-1));
    return { tail, head, points };
  });
  const corners = places.flatMap(({ x, y, width, height }) => [
    [x, y],
    [x + width, y + height],
  ]);
  const all = [...corners, ...edges.flatMap(({ points }) => points)];
  const [left, top] = [0, 1].map((axis) => all.reduce((least, point) => Math.min(least, point[axis]), Infinity));
  const [right, bottom] = [0, 1].map((axis) => all.reduce((most, point) => Math.max(most, point[axis]), -Infinity));
  return { block, left, top, width: right - left, height: bottom - top, places, edges };
}

/** An edge's end keeps its place on its box, and takes the points near it along. */
function attach(points, { folded, x, y, width, height }, [endX, endY]) {
  const isOnSide = Math.abs(endX - folded.x) > folded.width / 2 - 1;
  const dx = x + width / 2 + (endX - folded.x) * (isOnSide ? width / folded.width : 1) - points[0][0];
  const dy = y + height * (0.5 + (endY - folded.y) / folded.height) - points[0][1];
  const count = Math.min(points.length - 1, 6);
  points.slice(0, count).forEach((point, step) => {
    point[0] += dx * (1 - step / count);
    point[1] += dy * (1 - step / count);
  });
}
