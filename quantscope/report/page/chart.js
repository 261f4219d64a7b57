// Axes and marks. A series is one path, however many points it has.

/** Round values from `low` to `high`, about `count` of them. */
function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

function tickText(value) {
  const size = Math.abs(value);
  return size >= 1e5 || (size > 0 && size < 1e-3) ? Number(value.toPrecision(4)).toExponential() : String(value);
}

/** The range of the values, with a margin, and at least `least` wide. */
function padded(values, least) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const margin = Math.max(0.08 * (high - low), (least - (high - low)) / 2);
  return [low - margin, high + margin];
}

/** `x` and `y` are each `{range, title, whole?, text?}`. `whole` keeps the ticks on whole numbers. */
function chart({ width, height, x, y, label, series = "" }) {
  const box = { left: 64, right: width - 14, top: 8, bottom: height - 34 };
  const scale =
    ([low, high], from, to) =>
    (value) => {
      const share = Math.min(1, Math.max(0, (value - low) / (high - low)));
      return Number((from + share * (to - from)).toFixed(1));
    };
  const toX = scale(x.range, box.left, box.right);
  const toY = scale(y.range, box.bottom, box.top);
  const root = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label, class: series });
  const add = (...parts) => root.appendChild(svg(...parts));

  for (const value of ticks(...y.range, height / 30, y.whole ? 1 : 0)) {
    add("line", { class: "grid", x1: box.left, x2: box.right, y1: toY(value), y2: toY(value) });
    add("text", { x: box.left - 6, y: toY(value) + 4, "text-anchor": "end" }, (y.text ?? tickText)(value));
  }
  add("line", { class: "grid", x1: box.left, x2: box.right, y1: box.bottom, y2: box.bottom });
  for (const value of ticks(...x.range, width / 70, x.whole ? 1 : 0)) {
    add("text", { x: toX(value), y: box.bottom + 14, "text-anchor": "middle" }, tickText(value));
  }
  const title = (place, text) => add("text", { class: "axis", transform: place, "text-anchor": "middle" }, text);
  title(`translate(${(box.left + box.right) / 2} ${height - 4})`, x.title);
  title(`translate(11 ${(box.top + box.bottom) / 2}) rotate(-90)`, y.title);

  const at = ([a, b]) => `${toX(a)} ${toY(b)}`;
  return {
    root,
    box,
    toX,
    toY,
    add,
    /** A null among the points leaves a gap. */
    line(points, kind) {
      const steps = points.map((point, index) => (point ? `${points[index - 1] ? "L" : "M"}${at(point)}h0` : ""));
      return add("path", { class: kind, d: steps.join("") });
    },
    dots: (points, kind) =>
      add("path", { class: `dots ${kind}`, d: points.map((point) => `M${at(point)}h0`).join("") }),
    upright: (value, kind) => add("line", { class: kind, x1: toX(value), x2: toX(value), y1: box.top, y2: box.bottom }),
    /** The x value under the pointer. */
    valueAt(event) {
      const frame = root.getBoundingClientRect();
      const share = (((event.clientX - frame.left) / frame.width) * width - box.left) / (box.right - box.left);
      return x.range[0] + share * (x.range[1] - x.range[0]);
    },
    /** How many pixels the pointer is above or below a y value. */
    distanceTo(value, event) {
      const frame = root.getBoundingClientRect();
      return Math.abs(frame.top + (toY(value) / height) * frame.height - event.clientY);
    },
  };
}

const chartWidth = (host) => Math.max(host.clientWidth, 260);
