// The view in the page's address, as "#section?run=int8&layer=conv1". Names are percent-encoded, and only looked up.

const idsText = (boxes) =>
  [...boxes]
    .map((box) => box.id)
    .sort((a, b) => a - b)
    .join(".");

/** Each setting as text. */
function viewOf(page) {
  const row = page.run.byPosition.get(page.position);
  return {
    run: page.run.name,
    layer: row?.name ?? "",
    // A trace may have several tensors of one layer.
    tensor: row && page.run.byName.get(row.name) !== row ? row.tensor : "",
    ...page.filters,
    sort: `${page.order.descending ? "-" : ""}${page.order.key}`,
    from: String(page.offset),
    blocks: page.grouped ? "1" : "0",
    unfolded: idsText(page.unfolded),
    colour: page.colouring,
    open: idsText(page.open),
    box: String(page.box?.id ?? ""),
    hide: [...page.hidden].map((run) => run.index).join("."),
    shares: page.sharesGrouped ? "blocks" : page.allShares ? "all" : "",
  };
}

/** It leaves out what is as the page first opens, but for the run, the layer and the table's page. */
function writeAddress(page, isNewPlace = false) {
  const isNeeded = ([key, text]) => ["run", "layer", "from"].includes(key) || text !== page.firstView[key];
  const address = `#${page.section}?${new URLSearchParams(Object.entries(viewOf(page)).filter(isNeeded))}`;
  page.address = address;
  if (address !== location.hash) history[isNewPlace ? "pushState" : "replaceState"](null, "", address);
}

function readAddress(page) {
  if (location.hash === page.address) return;
  page.address = location.hash;
  const [, section, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const given = Object.fromEntries(new URLSearchParams(query));
  const view = { ...page.firstView, ...given };
  const picked = (text, items) => (text.match(/\d+/g) ?? []).map((index) => items[index]).filter(Boolean);
  const blocks = (text) => new Set(picked(text, page.boxes).filter((box) => box.parts && box.parent));

  const named = page.runs.find(({ name }) => name === view.run);
  const run = named ?? page.firstRun;
  const row = run.rows.find(({ tensor }) => tensor === view.tensor) ?? run.byName.get(view.layer);
  const lacking = !named ? `run “${view.run}”` : !row && given.layer ? `layer “${view.layer}” in ${run.name}` : null;
  byId("lost").hidden = !lacking;
  byId("lost").textContent = lacking && visible(`The address names a ${lacking}, which this report does not have.`);

  const key = view.sort.replace(/^-/, "");
  const isColumn = COLUMNS.some((column) => column.key === key);
  Object.assign(page, {
    section: byId(section) ? section : "",
    run,
    position: (row ?? run.rows[0])?.position,
    filters: Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, view[name]])),
    order: isColumn ? { key, descending: key !== view.sort } : worstFirst(run),
    offset: Math.max(0, parseInt(view.from, 10) || 0),
    grouped: view.blocks === "1",
    unfolded: blocks(view.unfolded),
    colouring: Object.hasOwn(COLOURINGS, view.colour) ? view.colour : page.firstView.colour,
    open: blocks(view.open),
    openedForChoice: [],
    box: picked(view.box, page.boxes).find((box) => box.parent) ?? null,
    hidden: new Set(picked(view.hide, page.runs)),
    sharesGrouped: view.shares === "blocks",
    allShares: view.shares === "all",
  });
  // An address that someone wrote, with a layer alone, leads to that layer.
  if (row && given.layer && !given.from) page.choose(run, row.position);
  page.draw();
  if (query) showChosenBox(page);
  if (page.section && !lacking) scrollToSection(page.section);
}

function scrollToSection(id) {
  const target = byId(id);
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView();
}

function listenToAddress(page) {
  addEventListener("hashchange", () => {
    readAddress(page);
    if (!location.hash) scrollTo(0, 0);
  });
  // The section in the address is the one last used.
  for (const name of ["click", "input", "change", "keydown"]) {
    const note = ({ target }) => (page.section = target.closest("section[id]")?.id ?? page.section);
    addEventListener(name, note, { capture: true });
  }
  for (const anchor of document.querySelectorAll("a[href^='#']:not([href='#'])")) {
    anchor.addEventListener("click", (event) => {
      event.preventDefault();
      const run = page.runs.find(({ name }) => name === anchor.dataset.run);
      const row = run?.byName.get(JSON.parse(anchor.dataset.layer));
      const section = anchor.getAttribute("href").slice(1);
      if (row) page.reveal(run, row.position, section);
      else page.goTo(section);
    });
  }
}
