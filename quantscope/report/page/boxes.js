// The model as a tree of boxes: layers, and blocks of them. graph_data.py writes it.

const OPEN_UP_TO = 30;

/** Links each box to its `parts`, `parent`, `leaves`, `sources` and `readers`. Parts come before their block. */
function readBoxes({ boxes, layouts }) {
  boxes.forEach((box, id) => {
    Object.assign(box, { id, readers: [], layout: layouts[box.layout] });
    box.sources = box.sources?.map((source) => boxes[source]) ?? [];
    box.parts = box.parts?.map((part) => boxes[part]);
    box.leaves = box.parts?.flatMap((part) => part.leaves) ?? [box];
    for (const source of box.sources) source.readers.push(box);
    for (const part of box.parts ?? []) part.parent = box;
  });
  return boxes;
}

/** The blocks around a box, outermost first, without the whole model. */
const blocksAround = (box) => (box?.parent?.parent ? [...blocksAround(box.parent), box.parent] : []);

const allBlocks = (boxes) => boxes.filter((box) => box.parts && box.parent);

/** A small model needs no folding. */
const openAtFirst = (boxes) => new Set(boxes.at(-1).leaves.length <= OPEN_UP_TO ? allBlocks(boxes) : []);

const rowsIn = (run, box) => box.leaves.flatMap((leaf) => run.byBox.get(leaf) ?? []);

const worstFinding = (findings) => findings.find((one) => one.severity === "error") ?? findings[0];

/** A table's lines: each outermost block, then its rows if it is open. Without `compare`, first rows set the order. */
function groupedLines(rows, isOpen, compare = () => 0) {
  const groups = new Map();
  for (const row of rows) {
    const key = blocksAround(row.box)[0] ?? row;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  const ranked = [...groups].sort(([, first], [, second]) => compare(first, second));
  return ranked.flatMap(([block, own]) => {
    if (!block.parts) return [{ row: block }];
    const inside = isOpen(block) ? own.map((row) => ({ row, isInside: true })) : [];
    return [{ block, rows: own, isOpen: isOpen(block) }, ...inside];
  });
}
