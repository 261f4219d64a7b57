// Names from a model reach the page only as text nodes, through these two builders.

const byId = (id) => document.getElementById(id);

/** Control characters, which could reverse or hide the text around them, are written as escapes. */
function visible(text) {
  const escape = (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, escape);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const EXACT_DB = 300;
const fixed = (value, digits) => (value == null ? "–" : value.toFixed(digits));
const brief = (value, digits = 4) => (value == null ? "–" : Number(value.toPrecision(digits)).toString());
const decibels = (value) => (value >= EXACT_DB ? "exact" : fixed(value, 1));
const withUnit = (value) => decibels(value) + (value == null || value >= EXACT_DB ? "" : " dB");
const isBroken = (row) => row.status === "nonfinite" || row.status === "shape_mismatch";
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const spaced = (word) => word.replaceAll("_", " ");
const toggled = (set, item) => new Set(set.has(item) ? [...set].filter((one) => one !== item) : [...set, item]);
const swatch = (run) => html("span", { class: `swatch ${run.series}` });

function statusText(row) {
  if (row.status !== "zero_reference") return spaced(row.status);
  return row.masked_pct == null ? "empty" : row.masked_pct > 0 ? "a mask or not finite" : "all zeros";
}

/** A control that reads as a link. */
function link(action, ...children) {
  const onclick = (event) => {
    event.preventDefault();
    action();
  };
  return html("a", { href: "#", onclick }, ...children);
}

/** Arrow keys move the focus among `items`, and Enter or Space clicks the one that has it. Tab changes nothing. */
function onListKey(event, items, clickOnArrival = () => false) {
  const place = items.indexOf(event.target);
  const step = { ArrowUp: -1, ArrowDown: 1, Enter: 0, " ": 0 }[event.key];
  const item = place >= 0 && items[place + step];
  if (!item) return;
  event.preventDefault();
  item.focus();
  if (step === 0 || clickOnArrival(item)) item.dispatchEvent(new MouseEvent("click", { bubbles: true }));
}

/** A share is never rounded to none or to all unless it is. */
function percent(value, digits = 1) {
  if (value == null) return "–";
  const step = 10 ** -digits;
  if (value > 0 && value < step) return `<${step.toFixed(digits)}`;
  return value < 100 && value > 100 - step ? `>${(100 - step).toFixed(digits)}` : value.toFixed(digits);
}

function showTooltip(event, ...children) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...children);
  tooltip.hidden = false;
  const fitsRight = event.clientX + tooltip.offsetWidth + 30 < innerWidth;
  tooltip.style.left = `${Math.max(0, event.clientX + (fitsRight ? 14 : -14 - tooltip.offsetWidth))}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

const withModule = (row) => (row.module ? `${row.name} (${row.module})` : row.name);
