// What is chosen on the page, and the ways to choose. A setting is replaced, never changed, so views see that it is new.

class Page {
  /** Each of `views` is a function that draws, then the settings that it reads. */
  constructor(model, views) {
    const run = model.firstRun;
    Object.assign(this, model, {
      views: views.map(([draw, ...settings]) => ({ draw, settings, drawn: null })),
      section: "",
      run,
      box: null,
      hidden: new Set(),
      filters: NO_FILTERS,
      order: worstFirst(run),
      offset: 0,
      grouped: false,
      unfolded: new Set(),
      colouring: worstFirst(run).key === "sqnr_db" ? "cumulative" : "local",
      open: openAtFirst(model.boxes),
      openedForChoice: [],
      sharesGrouped: false,
      sharesUnfolded: new Set(),
      allShares: false,
      printing: false,
      width: innerWidth,
      cursors: [],
    });
    const blamed = run.byName.get(run.findings[0]?.layer);
    this.position = (blamed ?? listedRows(this)[0])?.position;
    this.offset = this.offsetOf(this.position);
    this.firstView = viewOf(this);
  }

  /** `box` is set while the graph has a block chosen, or something else that is no row of the table. */
  get chosenBox() {
    return this.box ?? this.run.byPosition.get(this.position)?.box ?? this.boxes[0];
  }

  /** Redraws the views whose settings are new. A control that is drawn again keeps the focus. */
  draw() {
    const focused = document.activeElement;
    const [focus, host] = [focused?.dataset.focus, focused?.parentElement?.closest("[id]")];
    for (const view of this.views) {
      const values = view.settings.map((name) => this[name]);
      if (!view.drawn || values.some((value, index) => value !== view.drawn[index])) view.draw(this);
      view.drawn = values;
    }
    if (focus) document.querySelector(`[data-focus="${focus}"]`)?.focus({ preventScroll: true });
    // A link that led to other contents of its own panel is gone, and leaves the focus with the panel.
    else if (host && !focused.isConnected) fill(host, { tabindex: -1 }, []).focus({ preventScroll: true });
  }

  update(changes, isNewPlace = false) {
    Object.assign(this, changes);
    this.draw();
    writeAddress(this, isNewPlace);
  }

  offsetOf(position) {
    const index = tableLines(this).findIndex(({ row }) => row?.position === position);
    return Math.max(0, index - (index % PAGE_ROWS));
  }

  /** Opens the graph down to a box. What the last choice opened folds again, so that browsing leaves no trail. */
  openDownTo(box) {
    const around = blocksAround(box);
    if (around.every((block) => this.open.has(block))) return;
    const kept = [...this.open].filter((block) => !this.openedForChoice.includes(block));
    this.openedForChoice = around.filter((block) => !kept.includes(block));
    this.open = new Set([...kept, ...around]);
  }

  /** The table and the graph both turn to the layer. Filters that would hide it are dropped. */
  choose(run, position, isNewPlace = false) {
    const row = run.byPosition.get(position);
    Object.assign(this, { run, position, box: null });
    if (!passes(row, this.filters)) this.filters = NO_FILTERS;
    if (this.grouped) this.unfolded = new Set([...this.unfolded, ...blocksAround(row.box).slice(0, 1)]);
    this.openDownTo(row.box);
    this.update({ offset: this.offsetOf(position) }, isNewPlace);
    showChosenBox(this);
  }

  chooseBox(leaf) {
    const [worst] = sortedRows(rowsIn(this.run, leaf), worstFirst(this.run));
    if (worst) return this.choose(this.run, worst.position);
    this.openDownTo(leaf);
    this.update({ box: leaf });
    showChosenBox(this);
  }

  /** The layer stays if the run has it, and so do the filters and the graph's folding. */
  switchRun(run) {
    this.run = run;
    const position = run.byPosition.has(this.position) ? this.position : (listedRows(this)[0] ?? run.rows[0])?.position;
    this.update({ position, offset: this.offsetOf(position) });
  }

  filter(filters) {
    this.filters = filters;
    const rows = listedRows(this);
    const isNarrowed = Boolean(filtersText(filters));
    this.unfolded = new Set(isNarrowed ? rows.flatMap((row) => blocksAround(row.box).slice(0, 1)) : []);
    if (rows.length && isNarrowed) this.choose(this.run, rows[0].position);
    else this.update({ offset: this.offsetOf(this.position) });
  }

  /** Like a link, it can be undone with the browser's Back. */
  reveal(run, position, section) {
    writeAddress(this);
    this.section = section;
    this.choose(run, position, true);
    scrollToSection(section);
    const shown = section === "graph" ? drawnBox(this.chosenBox) : document.querySelector("#layer-table .chosen");
    shown.focus({ preventScroll: true });
    shown.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  revealBlock(block) {
    const [worst] = sortedRows(rowsIn(this.run, block), worstFirst(this.run));
    this.grouped = true;
    this.reveal(this.run, worst.position, "layers");
  }

  goTo(section) {
    this.update({ section }, true);
    scrollToSection(section);
  }
}
