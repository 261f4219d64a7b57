// What the graph is coloured by. A colouring lists its tones worst first, and rates a leaf as `{tone, text, value?}`.

const UNKNOWN = { tone: "unknown", text: "not measured" };
const HOST = { tone: "host", text: "host, float" };
const PLAIN = { tone: "plain", text: "" };
const DB_STEPS = [10, 20, 30, 40, 60];
const GOOD_DB = 40;
// A block that holds a layer of unknown error gets no good colour.
const ERROR_TONES = {
  invalid: "NaN, infinity or wrong shape",
  db0: "under 10 dB",
  db1: "10 to 20",
  db2: "20 to 30",
  db3: "30 to 40",
  unknown: "not measured",
  db4: "40 to 60",
  db5: "60 dB or more",
  host: "on the host, in float",
};
const WIDTHS = { bits4: /^w4|int4$/, bits8: /int8$/, bits16: /a16$|int16$/, half: /16$|^amp$/, single: /32$/ };

/** A leaf without rows is unknown if it is a layer, and else has no figure to give. */
function byRows(rateRow) {
  return (run, leaf) => {
    const rows = run.byBox.get(leaf);
    return rows?.map(rateRow) ?? [{ layer: UNKNOWN, host: HOST }[leaf.kind] ?? PLAIN];
  };
}

function rateError(row, key) {
  if (isBroken(row)) return { tone: "invalid", text: statusText(row) };
  if (row.status === "data_dependent") return { ...UNKNOWN, text: statusText(row) };
  const value = row[key] ?? (key === "sqnr_db" && row.status === "exact" ? EXACT_DB : null);
  if (value == null) return row.status === "zero_reference" ? { ...UNKNOWN, text: statusText(row) } : UNKNOWN;
  if (row.doubtful && value >= GOOD_DB) return { ...UNKNOWN, text: "doubtful match" };
  return { tone: `db${DB_STEPS.filter((step) => value >= step).length}`, text: withUnit(value), value };
}

function rateCumulative(run, leaf) {
  const rate = (row) => rateError(row, "sqnr_db");
  if (leaf.kind !== "output") return byRows(rate)(run, leaf);
  const row = outputRow(run, leaf);
  return [row ? rate(row) : UNKNOWN];
}

/** An output has no error of its own. But it is measured on every sample, and may break on one that no layer saw. */
function rateLocal(run, leaf) {
  const output = leaf.kind === "output" && outputRow(run, leaf);
  if (output && isBroken(output)) return [rateError(output, "sqnr_db")];
  return byRows((row) => rateError(row, "local_sqnr_db"))(run, leaf);
}

const outputRow = (run, leaf) => [...run.outputs.values()].find((row) => row.tensor === leaf.name);

function ratePrecision(row) {
  const text = precisionOf(row);
  return { tone: Object.keys(WIDTHS).find((tone) => WIDTHS[tone].test(text)) ?? "unknown", text };
}

function ratePlacement(run, leaf) {
  if (leaf.kind === "host") return HOST;
  if (leaf.id in run.placement.cpu) return { tone: "cpu", text: "CPU" };
  if (leaf.kind === "output" || leaf.op === "Input" || leaf.op === "Constant") return PLAIN;
  // The target's list is of operators that it runs quantized.
  const isKnown = run.placement.isKnown && !run.byBox.get(leaf)?.some((row) => row.precision === "fp32");
  return isKnown ? { tone: "accelerator", text: "accelerator" } : { tone: "unknown", text: "not known" };
}

/** What the host computes has no error or precision of its own, though an output's row may stand there. */
const unlessHost = (rate) => (run, leaf) => (leaf.kind === "host" ? [HOST] : rate(run, leaf));

const COLOURINGS = {
  local: {
    title: "Local error",
    note: "The SQNR of what each layer adds itself. A block has the colour and the figure of its worst layer.",
    tones: ERROR_TONES,
    rate: unlessHost(rateLocal),
  },
  cumulative: {
    title: "Cumulative error",
    note: "The SQNR of each layer's output. A block has the colour and the figure of its worst layer.",
    tones: ERROR_TONES,
    rate: rateCumulative,
  },
  precision: {
    title: "Precision",
    note: "A block has the colour of its narrowest layer.",
    tones: {
      bits4: "4-bit weights",
      bits8: "8-bit",
      bits16: "16-bit activations",
      unknown: "other, or not known",
      half: "16-bit float",
      single: "32-bit",
      host: "on the host, in float",
    },
    rate: unlessHost(byRows(ratePrecision)),
  },
  placement: {
    title: "Placement",
    note: "By the target's list of operators, or a live device's own fallbacks. One layer on the CPU colours its block.",
    tones: { cpu: "CPU", unknown: "not known", host: "on the host, after the cut", accelerator: "accelerator" },
    rate: (run, leaf) => [ratePlacement(run, leaf)],
  },
};

/** A box's tone and text, which are its worst leaf's, and the count of its leaves by tone. */
function rateBox(colouring, run, box) {
  const order = [...Object.keys(colouring.tones), "plain"];
  const ratings = box.leaves.flatMap((leaf) => colouring.rate(run, leaf));
  ratings.sort((a, b) => order.indexOf(a.tone) - order.indexOf(b.tone) || (a.value ?? 0) - (b.value ?? 0));
  const counts = new Map();
  for (const { tone } of ratings) if (tone !== "plain") counts.set(tone, (counts.get(tone) ?? 0) + 1);
  const [{ tone, text }] = ratings;
  if (!box.parts) return { tone, text, counts };
  const figure = ratings.find(({ value }) => value != null);
  if (figure && tone !== "invalid") return { tone, text: `worst ${figure.text}`, counts };
  const texts = [...new Set(ratings.map((one) => one.text).filter(Boolean))];
  return { tone, text: texts.length > 1 ? `${counts.get(tone)} ${text}` : text, counts };
}
