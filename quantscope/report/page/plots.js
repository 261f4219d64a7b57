// The three plots of one layer.

const NO_FIGURE = -32768;

/** The inverse of `_plot` in layer_data.py. */
function unpack([start, width, peak, total, extremes, covered, channels, group, ...encoded]) {
  const [levels, fractions, tenths] = encoded.map((text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0)));
  const bins = levels.length / 2;
  const shares = Array.from(levels, (level) => Math.expm1((level / 255) * Math.log1p(peak)) / total);
  const values = Array.from(new Uint16Array(fractions.buffer), (fraction) => start + (fraction / 65535) * width * bins);
  return {
    start,
    width,
    total,
    extremes,
    covered,
    channels,
    group,
    span: [start, start + width * bins],
    shares: [shares.slice(0, bins), shares.slice(bins)],
    points: values.flatMap((value, index) => (index % 2 ? [] : [[value, values[index + 1]]])),
    channelDb: Array.from(new Int16Array(tenths.buffer), (tenth) => (tenth === NO_FIGURE ? null : tenth / 10)),
  };
}

function plots(page, run, row, width) {
  const data = unpack(row.plot);
  const reference = run.reference ?? page.baseline;
  const section = (title, note, plot) =>
    html("div", { class: "chart" }, html("h4", {}, title, " ", html("span", { class: "muted" }, note)), plot?.root);
  const range = data.covered.length
    ? ` The encoding covers ${data.covered.map((end) => brief(end, 5)).join(" to ")}`
    : "";
  const clipped = range && row.clipped_pct != null ? ` and clips ${percent(row.clipped_pct, 2)}%.` : range && ".";
  const band = `${percent(row.within_tolerance_pct)}% lie in the band; at best ${percent(row.within_tolerance_ceiling_pct)}% could.`;
  const grouped = data.group > 1 ? ` A bar is the worst of ${data.group}.` : "";
  const worst =
    row.worst_channel == null
      ? "No channel has enough values to judge."
      : `The worst of ${data.channels} is channel ${row.worst_channel}, at ${withUnit(row.worst_channel_sqnr_db)}.${grouped}`;
  return html(
    "div",
    { class: "plots" },
    section(
      "Values.",
      `In grey, ${reference}: ${brief(data.extremes[0])} to ${brief(data.extremes[1])}.${range}${clipped}`,
      histogram(data, width),
    ),
    section(`${run.name} against ${reference}.`, band, scatter(data, page.tolerance, width, reference)),
    section("SQNR by channel.", worst, row.worst_channel == null ? null : channelBars(data, row.worst_channel, width)),
  );
}

function histogram(data, width) {
  const [low, high] = data.span;
  // An end of the encoding's range is drawn unless that would squeeze the values into a sliver.
  const edges = data.covered.filter((edge) => edge > low - 4 * (high - low) && edge < high + 4 * (high - low));
  const range = padded([low, high, ...edges], 0);
  const floor = Math.log10(0.5 / data.total);
  const text = (power) => `${brief(10 ** (power + 2), 1)}%`;
  const y = { range: [floor, 0], whole: true, title: "Share of values", text };
  const plot = chart({ width, height: 150, x: { range, title: "Value" }, y, label: "histograms" });
  const outline = (shares) => [
    [low, floor],
    ...shares.flatMap((share, bin) => [0, 1].map((side) => [low + (bin + side) * data.width, Math.log10(share)])),
    [high, floor],
  ];
  for (const edge of edges) {
    const [from, to] = edge === data.covered[0] ? [plot.box.left, plot.toX(edge)] : [plot.toX(edge), plot.box.right];
    plot.add("rect", {
      class: "outside",
      x: from,
      width: to - from,
      y: plot.box.top,
      height: plot.box.bottom - plot.box.top,
    });
    plot.upright(edge, "edge");
  }
  plot.line(outline(data.shares[0]), "reference");
  plot.line(outline(data.shares[1]), "trend");
  return plot;
}

function scatter(data, { rtol, atol }, width, reference) {
  const range = padded(data.span, 0);
  const [x, y] = [`Value in ${reference}`, "Value in this run"].map((title) => ({ range, title }));
  const plot = chart({ width, height: 190, x, y, label: "scatter plot" });
  const slack = (value) => atol + rtol * Math.abs(value);
  const along = Array.from({ length: 101 }, (_, step) => range[0] + (step / 100) * (range[1] - range[0]));
  const edge = (sign) => along.map((value) => [value, value + sign * slack(value)]);
  plot.line([...edge(1), ...edge(-1).reverse()], "band");
  plot.line(
    range.map((value) => [value, value]),
    "grid",
  );
  const isInside = ([expected, actual]) => Math.abs(actual - expected) <= slack(expected);
  plot.dots(data.points.filter(isInside), "cloud");
  plot.dots(
    data.points.filter((point) => !isInside(point)),
    "cloud stray",
  );
  return plot;
}

function channelBars(data, worstChannel, width) {
  const figures = data.channelDb.filter((figure) => figure != null).map((figure) => Math.min(figure, TOP_DB));
  const range = [Math.min(0, ...figures) - 3, Math.max(10, ...figures) * 1.05];
  const x = { range: [-0.5, data.channels - 0.5], whole: true, title: "Channel" };
  const plot = chart({ width, height: 124, x, y: { range, title: "SQNR, dB" }, label: "SQNR by channel" });
  data.channelDb.forEach((figure, index) => {
    if (figure == null) return;
    const [left, right] = [index, index + 1].map((end) => plot.toX(end * data.group - 0.5));
    const kind = index === Math.floor(worstChannel / data.group) ? "worst" : "bars";
    const shape = {
      x: left,
      width: (right - left) * 0.85,
      y: plot.toY(figure),
      height: plot.box.bottom - plot.toY(figure),
    };
    plot.add("rect", { class: kind, ...shape }, svg("title", {}, `channel ${index * data.group}: ${withUnit(figure)}`));
  });
  return plot;
}
