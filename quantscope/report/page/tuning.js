// The tuner's curve of cost against error. Its points are numbered as the steps beside it are.

function drawTuning({ curve, goal, figure: name }) {
  const host = byId("tuning-curve");
  const steps = curve.map(([cost, figure, text], number) => ({ point: [cost, figure], text, number }));
  const measured = steps.filter(({ point }) => point[1] != null);
  if (!measured.length) return;
  const points = measured.map(({ point }) => point);
  const figures = [...points.map(([, figure]) => Math.min(figure, TOP_DB)), ...(goal == null ? [] : [goal])];
  const plot = chart({
    width: chartWidth(host),
    height: 250,
    x: {
      range: padded(
        points.map(([cost]) => cost),
        0.2,
      ),
      title: "Cost, relative to all-int8",
    },
    y: { range: padded(figures, 4), title: `${name}, dB` },
    label: `${name} against cost`,
    series: "series0",
  });
  if (goal != null) {
    plot.add("line", { class: "goal", x1: plot.box.left, x2: plot.box.right, y1: plot.toY(goal), y2: plot.toY(goal) });
    plot.add("text", { x: plot.box.left + 4, y: plot.toY(goal) - 4 }, "goal");
  }
  plot.line(points, "trend");
  plot.dots(points, "");
  for (const { point, text, number } of measured) {
    plot.add("text", { x: plot.toX(point[0]) + 7, y: plot.toY(point[1]) + 11 }, number, svg("title", {}, text));
  }
  host.replaceChildren(plot.root);
}
