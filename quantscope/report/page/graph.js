// The graph's canvas: drawing it, folding, finding, moving and zooming. It moves by scrolling, so touch works too.

const MARGIN = 14;
const ZOOM = { least: 0.02, legible: 0.55, readable: 0.85, most: 2, step: 1.25 };
const DRAG_PIXELS = 4;
const NAMED_NODES = 5;

const drawnBox = (box) => byId("canvas").querySelector(`[data-id="${box.id}"]`);

function drawGraph(page) {
  const contents = arrange(page.boxes.at(-1), page.open);
  const [width, height] = [contents.width + 2 * MARGIN, contents.height + 2 * MARGIN];
  const arrow = (id) => {
    const shape = { viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7 };
    return svg(
      "marker",
      { id, ...shape, markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0 0L8 4L0 8z" }),
    );
  };
  const picture = svg(
    "svg",
    {
      viewBox: `${contents.left - MARGIN} ${contents.top - MARGIN} ${width} ${height}`,
      role: "group",
      "aria-label": "The model's graph",
    },
    svg("defs", {}, arrow("arrow"), arrow("marked-arrow")),
    drawContents(page, contents, drawnFor(page.chosenBox, page.open)),
  );
  // All of it if that can be read, and on a phone at least one whole block.
  const oneBlock = Math.min(ZOOM.readable, fittingZoom(FRAME.least + 2 * MARGIN, 1));
  page.zoom ??= Math.max(ZOOM.legible, oneBlock, fittingZoom(width, height));
  resize(picture, page.zoom);
  const isFirst = !byId("canvas").firstChild;
  byId("canvas").replaceChildren(picture);
  if (isFirst) centreOn(page.boxes.at(-1).parts[0], "x");
}

function fittingZoom(width, height) {
  const { clientWidth, clientHeight } = byId("canvas");
  return Math.min(1, (clientWidth - 1) / width, (clientHeight - 1) / height);
}

function resize(picture, zoom) {
  const { width, height } = picture.viewBox.baseVal;
  fill(picture, { width: width * zoom, height: height * zoom }, []);
}

/** The point of the window `at` stays where it is. */
function zoomTo(page, zoom, at) {
  const canvas = byId("canvas");
  const [picture, frame] = [canvas.firstChild, canvas.getBoundingClientRect()];
  const [x, y] = at ?? [frame.left + frame.width / 2, frame.top + frame.height / 2];
  const before = picture.getBoundingClientRect();
  page.zoom = Math.min(ZOOM.most, Math.max(ZOOM.least, zoom));
  resize(picture, page.zoom);
  const after = picture.getBoundingClientRect();
  const factor = after.width / before.width;
  canvas.scrollBy(after.left + (x - before.left) * factor - x, after.top + (y - before.top) * factor - y);
}

/** Scrolls the canvas, and never the page. A box that is in view stays where it is. */
function centreOn(box, axes = "xy") {
  const canvas = byId("canvas");
  const [own, frame] = [drawnBox(box)?.getBoundingClientRect(), canvas.getBoundingClientRect()];
  if (!own) return;
  const shift = (axis, start, end) => {
    const isInView = own[start] >= frame[start] && own[end] <= frame[end];
    return isInView || !axes.includes(axis) ? 0 : (own[start] + own[end] - frame[start] - frame[end]) / 2;
  };
  canvas.scrollBy(shift("x", "left", "right"), shift("y", "top", "bottom"));
}

const showChosenBox = (page) => page.hasGraph && centreOn(drawnFor(page.chosenBox, page.open));

/** The block's title stays where it is, unless what has opened would then be out of sight. */
function toggleBlock(page, block) {
  const place = () => drawnBox(block).querySelector(".body").getBoundingClientRect();
  const before = place();
  page.update({ open: toggled(page.open, block), box: block, openedForChoice: [] });
  const after = place();
  byId("canvas").scrollBy((after.left + after.right - before.left - before.right) / 2, after.top - before.top);
  if (page.open.has(block)) bringIntoView(page, drawnBox(block).parentNode);
}

function bringIntoView(page, group) {
  const canvas = byId("canvas");
  const excess = (group.getBoundingClientRect().width + 2 * MARGIN) / canvas.clientWidth;
  if (excess > 1 && page.zoom > ZOOM.legible) zoomTo(page, Math.max(ZOOM.legible, page.zoom / excess));
  const [own, frame] = [group.getBoundingClientRect(), canvas.getBoundingClientRect()];
  const shift = (start, end, room) => {
    const beyond = own[end] + MARGIN - frame[start] - room;
    return Math.min(Math.max(0, beyond), own[start] - MARGIN - frame[start]);
  };
  canvas.scrollBy(shift("left", "right", canvas.clientWidth), shift("top", "bottom", canvas.clientHeight));
}

function drawColourings(page) {
  const tab = ([colouring, { title }]) => {
    const onclick = () => page.update({ colouring });
    return html("button", { "aria-pressed": colouring === page.colouring, "data-focus": colouring, onclick }, title);
  };
  byId("colourings").replaceChildren(...Object.entries(COLOURINGS).map(tab));
  const { title, tones, note } = COLOURINGS[page.colouring];
  const { counts } = rateBox(COLOURINGS[page.colouring], page.run, page.boxes.at(-1));
  const listed = Object.keys(tones).filter((tone) => counts.has(tone) || tone.startsWith("db"));
  listed.sort((a, b) => (a === "unknown") - (b === "unknown"));
  const entry = (tone) => {
    const count = html("span", { class: "muted" }, ` (${counts.get(tone) ?? 0})`);
    return html("span", {}, html("span", { class: `swatch tone-${tone}` }), tones[tone], count);
  };
  const heading = html("b", { class: "on-paper" }, `${title} of ${page.run.name}`);
  const unplaced = page.colouring === "placement" ? page.run.placement.unplaced : [];
  const names = unplaced.slice(0, NAMED_NODES).join(", ") + (unplaced.length > NAMED_NODES ? ", …" : "");
  const more = `Also on the CPU, and matched to no box: ${counted(unplaced.length, "node")} (${names}).`;
  const warnings = unplaced.length ? [html("b", { class: "wraps" }, more)] : [];
  byId("graph-key").replaceChildren(heading, ...listed.map(entry), ...warnings);
  byId("graph-note").textContent = `${note} A dashed box holds something unknown, and “!” marks a finding.`;
}

function findNext(page) {
  const search = byId("find").value.trim();
  const textOf = (leaf) => [leaf.name, leaf.op, ...rowsIn(page.run, leaf).map((row) => row.searchText)].join(" ");
  const found = search ? page.boxes.at(-1).leaves.filter((leaf) => hasWords(textOf(leaf).toLowerCase(), search)) : [];
  const next = (found.indexOf(page.chosenBox) + 1) % found.length;
  byId("found").textContent = found.length ? `${next + 1} of ${found.length}` : search && "No layer matches.";
  if (found.length) page.chooseBox(found[next]);
}

function listenToGraph(page) {
  const canvas = byId("canvas");
  const boxAt = ({ target }) => page.boxes[target.closest("[data-id]")?.dataset.id];
  let drag = null;
  const listeners = {
    mousedown(event) {
      // Not on a scroll bar, which has its own dragging.
      const isOnBar =
        event.target === canvas && (event.offsetX >= canvas.clientWidth || event.offsetY >= canvas.clientHeight);
      drag = isOnBar ? null : { x: event.clientX, y: event.clientY, left: canvas.scrollLeft, top: canvas.scrollTop };
    },
    mousemove(event) {
      const box = boxAt(event);
      if (drag && event.buttons === 1) {
        const [x, y] = [event.clientX - drag.x, event.clientY - drag.y];
        drag.hasMoved ||= Math.hypot(x, y) > DRAG_PIXELS;
        if (drag.hasMoved) canvas.scrollTo(drag.left - x, drag.top - y);
      }
      if (box && !event.buttons) showTooltip(event, ...boxTooltip(page, box));
      else hideTooltip();
    },
    click(event) {
      const [box, wasDrag] = [boxAt(event), event.detail && drag?.hasMoved];
      drag = null;
      hideTooltip();
      // A double click, which opens a block in other viewers, does not fold it again.
      if (box && !wasDrag && event.detail < 2) box.parts ? toggleBlock(page, box) : page.chooseBox(box);
    },
    wheel(event) {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      zoomTo(page, page.zoom * Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 120), [
        event.clientX,
        event.clientY,
      ]);
    },
    keydown: (event) => onListKey(event, [...canvas.querySelectorAll("[data-id]")]),
    mouseleave: hideTooltip,
  };
  for (const [name, listener] of Object.entries(listeners)) canvas.addEventListener(name, listener, { passive: false });

  const openOnly = (blocks) => {
    page.update({ open: new Set(blocks), openedForChoice: [] });
    showChosenBox(page);
  };
  const tools = {
    "open-all": () => openOnly(allBlocks(page.boxes)),
    "fold-all": () => openOnly([]),
    "zoom-in": () => zoomTo(page, page.zoom * ZOOM.step),
    "zoom-out": () => zoomTo(page, page.zoom / ZOOM.step),
    fit() {
      const { width, height } = canvas.firstChild.viewBox.baseVal;
      zoomTo(page, fittingZoom(width, height));
    },
  };
  for (const [id, action] of Object.entries(tools)) byId(id).addEventListener("click", action);
  byId("find").addEventListener("keydown", (event) => event.key === "Enter" && findNext(page));
}
