// Paper cannot unfold a list or turn a table's page, so everything is spread out while the page prints.

function listenToPrinting(page) {
  let folded = [];
  const setPrinting = (printing) => {
    if (printing === page.printing) return;
    if (printing) folded = [...document.querySelectorAll("details:not([open])")];
    for (const details of folded) details.open = printing;
    page.printing = printing;
    page.draw();
  };
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
  matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
}
