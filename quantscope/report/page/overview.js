// The first screen's moving parts: the noisiest layers, findings, and copying a fix.

const WEAKEST_LAYERS = 8;

function noisiest(rows, key, count, action) {
  const item = (row) => {
    const name = link(() => action(row), html("span", { class: "name" }, withModule(row)));
    return html("li", {}, name, html("span", {}, isBroken(row) ? statusText(row) : withUnit(row[key])));
  };
  return html("ol", { class: "noisiest" }, sortedRows(rows, { key }).slice(0, count).map(item));
}

function drawWeakest(page) {
  const run = page.firstRun;
  const { key } = worstFirst(run);
  const count = run.findings.length ? WEAKEST_LAYERS / 2 : WEAKEST_LAYERS;
  const figure = html("span", { class: "muted small" }, key === "sqnr_db" ? "SQNR" : "local SQNR");
  const list = noisiest(run.rows, key, count, (row) => page.reveal(run, row.position, "layers"));
  byId("weakest")?.replaceChildren(html("h3", {}, `Noisiest layers of ${run.name}`, figure), list);
}

function showFinding(page, id) {
  page.goTo(`finding-${id}`);
  byId(`finding-${id}`).focus();
}

/** A page that is served without https has no clipboard. */
function addCopyButtons() {
  for (const host of navigator.clipboard ? document.querySelectorAll(".pasteable") : []) {
    const text = host.firstElementChild.textContent;
    const say = (word) => () => (button.textContent = word);
    const onclick = () => navigator.clipboard.writeText(text).then(say("Copied"), say("Refused: select the text"));
    const button = html("button", { class: "small on-screen", onclick, onblur: say("Copy") }, "Copy");
    host.append(button);
  }
}
