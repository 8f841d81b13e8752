// The views and the keys that move between them.

import { part } from "./common.js";
import { follow, move } from "./decisions.js";
import "./overview.js";
import "./playground.js";
import "./views.js";

const VIEWS = ["decisions", "policy", "fleet", "playground"];

function current() {
  return VIEWS.find((view) => location.hash === `#${view}`) ?? VIEWS[0];
}

function show() {
  for (const view of VIEWS) part(`view-${view}`).hidden = view !== current();
  for (const link of document.links) link.ariaCurrent = link.hash === `#${current()}` ? "page" : null;
  dispatchEvent(new Event("viewchange"));
}

/** @param {KeyboardEvent} event */
function press(event) {
  const [key, target, view] = [event.key, /** @type {HTMLElement} */ (event.target), current()];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (key === "Enter" && hasModifier && view === "playground") part("play").click();
  else if (key === "Escape") {
    target.blur();
    follow();
  } else if (hasModifier || target.matches("input, select, textarea")) return;
  else if (VIEWS[Number(key) - 1]) location.hash = VIEWS[Number(key) - 1];
  else if (key === "a") part("approvals").querySelector("button")?.focus();
  else if (key === "/" && view === "decisions") part("search").focus();
  else if ((key === "j" || key === "k") && view === "decisions") move(key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
}

addEventListener("hashchange", show);
addEventListener("keydown", press);
document.addEventListener("visibilitychange", show);
show();
