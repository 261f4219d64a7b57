// Graphviz placed each block's parts, all folded. An open part is larger, so its row and column are stretched.

const FRAME = { side: 14, title: 38, bottom: 13, least: 400 };
const STEPS_A_CURVE = 16;

/** A rising map of one axis, under which each span `[centre, length, needed]` becomes as long as it needs. */
function stretch(spans) {
  const ends = ([centre, length]) => [centre - length / 2, centre + length / 2];
  const stops = [...new Set(spans.flatMap(ends))].sort((a, b) => a - b);
  const pieces = stops.slice(1).map((to, index) => ({ from: stops[index], to, scale: 1 }));
  for (const span of [...spans].sort((a, b) => b[2] - a[2])) {
    const [start, end] = ends(span);
    const own = pieces.filter(({ from, to }) => from >= start && to <= end);
    const lacking = span[2] - own.reduce((sum, { from, to, scale }) => sum + (to - from) * scale, 0);
    for (const piece of own) piece.scale += Math.max(0, lacking) / span[1];
  }
  const gain = (value, { from, to, scale }) => (Math.min(Math.max(value, from), to) - from) * (scale - 1);
  return (value) => pieces.reduce((sum, piece) => sum + gain(value, piece), value);
}

/** Points along a cubic Bézier spline. Stretching its control points instead would cut the corners of open blocks. */
function sampled(spline) {
  const at = (start, t) => {
    const weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t ** 2 * (1 - t), t ** 3];
    return [0, 1].map((axis) => weights.reduce((sum, weight, k) => sum + weight * spline[start + k][axis], 0));
  };
  const length = ((spline.length - 1) / 3) * STEPS_A_CURVE;
  const point = (_, step) => at(3 * Math.floor(step / STEPS_A_CURVE), (step % STEPS_A_CURVE) / STEPS_A_CURVE);
  return [...Array.from({ length }, point), spline.at(-1)];
}

/** The size of a block's contents, the place of each part and port in it, and the edges' paths. */
function arrange(block, open) {
  const { size, boxes, edges } = block.layout;
  const places = boxes.map(([x, y, width, height], index) => {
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
  const opened = places.filter(({ inner }) => inner);
  const toX = stretch(opened.map(({ folded, width }) => [folded.x, folded.width, width]));
  const toY = stretch(opened.map(({ folded, height }) => [folded.y, folded.height, height]));
  const middle = (map, centre, length) => (map(centre - length / 2) + map(centre + length / 2)) / 2;
  for (const place of places) {
    const { x, y, width, height } = place.folded;
    place.x = (place.inner ? middle(toX, x, width) : toX(x)) - place.width / 2;
    place.y = middle(toY, y, height) - place.height / 2;
  }

  /** An edge's end keeps its place on its box, and takes the curve near it along. */
  const path = ([tail, head, spline]) => {
    const points = sampled(spline).map(([x, y]) => [toX(x), toY(y)]);
    const pull = (fromEnd, { folded, x, y, width, height }, [endX, endY]) => {
      const dx = x + width * (0.5 + (endX - folded.x) / folded.width) - fromEnd[0][0];
      const dy = y + height * (0.5 + (endY - folded.y) / folded.height) - fromEnd[0][1];
      fromEnd.slice(0, STEPS_A_CURVE).forEach((point, step) => {
        point[0] += dx * (1 - step / STEPS_A_CURVE);
        point[1] += dy * (1 - step / STEPS_A_CURVE);
      });
    };
    pull(points, places[tail], spline[0]);
    pull([...points].reverse(), places[head], spline.at(-1));
    const d = `M${points.map((point) => point.map((value) => value.toFixed(1)).join(" ")).join("L")}`;
    return { tail: places[tail], head: places[head], d };
  };
  return { block, width: toX(size[0]), height: toY(size[1]), places, edges: edges.map(path) };
}
