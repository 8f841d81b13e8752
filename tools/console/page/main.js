// The views and the keys that move between them.

import { byId } from "./common.js";
import { follow, move } from "./decisions.js";
import "./overview.js";
import "./playground.js";
import "./views.js";

const VIEWS = ["decisions", "policy", "fleet", "playground"];

function currentView() {
  return VIEWS.find((view) => location.hash === `#${view}`) ?? VIEWS[0];
}

function show() {
  for (const view of VIEWS) byId(`view-${view}`).hidden = view !== currentView();
  for (const link of document.links) link.ariaCurrent = link.hash === `#${currentView()}` ? "page" : null;
  dispatchEvent(new Event("viewchange"));
}

/** @param {KeyboardEvent} event */
function onKeyDown(event) {
  const { key } = event;
  const target = /** @type {HTMLElement} */ (event.target);
  const view = currentView();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (key === "Enter" && hasModifier && view === "playground") byId("play").click();
  else if (key === "Escape") {
    target.blur();
    follow();
  } else if (hasModifier || target.matches("input, select, textarea")) return;
  else if (VIEWS[Number(key) - 1]) location.hash = VIEWS[Number(key) - 1];
  else if (key === "a") byId("approvals").querySelector("button")?.focus();
  else if (key === "/" && view === "decisions") byId("search").focus();
  else if ((key === "j" || key === "k") && view === "decisions") move(key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
}

addEventListener("hashchange", show);
addEventListener("keydown", onKeyDown);
document.addEventListener("visibilitychange", show);
show();
