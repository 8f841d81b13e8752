// The table of decisions, its filters and the explanation of one.

import { byId, callApi, draw, make, messageOf, poll, printable, setError } from "./common.js";

/**
 * @typedef {object} Decision
 * @property {string} time
 * @property {string} verdict
 * @property {string} cause
 * @property {string} caller
 * @property {string} action
 * @property {string} resource
 * @property {string} rule
 * @property {string} [method]
 * @property {string} [operation]
 * @property {string} [moved_from]
 * @property {string} [moved_to]
 * @property {string} [reason]
 * @property {string[]} [args]
 * @property {string[]} [findings]
 * @property {Record<string, number>} [scores]
 */
/** @typedef {{ number: number, decision: Decision }} Row */

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const filters = /** @type {HTMLFormElement} */ (byId("filters"));
/** For each page after the first, the number that its rows come before. @type {number[]} */
let pages = [];
/** The rule that the table is filtered by, if any. */
let rule = "";
/** The number of the last row on this page. */
let oldest = 0;
/** The number of the decision whose explanation is shown, or 0. */
let explained = 0;
/** The table is not refreshed while a row has the focus or its explanation is shown. */
let isPaused = false;

/** @param {Decision} decision */
function request({ method, resource, args = [], operation, moved_from, moved_to, findings = [], scores = {} }) {
  const words = args.map((word) => (/^\S+$/.test(word) ? word : `'${word}'`));
  const rename = moved_from && `${moved_from} -> ${moved_to}`;
  const isRename = moved_to === resource;
  const purpose = rename && !isRename && `to move ${rename}`;
  const signals = [...findings, ...Object.entries(scores).map((pair) => pair.join(" "))];
  const notes = [operation, purpose, ...signals].filter(Boolean);
  return [
    [method, isRename ? rename : resource, ...words].filter(Boolean).join(" "),
    notes.length ? ` ${notes.join(", ")}` : "",
  ];
}

/** @param {Decision} decision */
export function rowOf(decision) {
  const { time, verdict, cause, caller, action, rule } = decision;
  const isSpecial = ["held", "approved", "shadowed", "masked", "held_for_review"].includes(cause);
  const tone = isSpecial ? "wait" : verdict === "permit" ? "good" : "bad";
  const [words, notes] = request(decision);
  const row = make(
    "tr",
    "",
    Object.assign(make("td", "mono dim", CLOCK.format(new Date(time))), { title: time }),
    make("td", "", make("span", `pill ${tone}`, isSpecial ? cause : verdict)),
    make("td", "", caller),
    make("td", "mono", action),
    make("td", "mono", words.slice(0, 500), make("span", "dim", notes)),
    make("td", "mono", rule),
  );
  row.title = printable(`${words.slice(0, 2000)}${notes} [${rule}]`);
  return row;
}

/** @param {Row} row */
function clickableRow({ number, decision }) {
  const element = rowOf(decision);
  element.tabIndex = -1;
  element.onclick = () => explain(element, { number, decision });
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {Row} row
 */
async function explain(element, { number, decision }) {
  for (const row of byId("rows").children) row.ariaCurrent = row === element ? "true" : null;
  explained = number;
  isPaused = true;
  byId("explanation").hidden = false;
  /** @param {string} text */
  const show = (text) => draw("explanation", text, () => [make("pre", "", text)]);
  show("Looking through the journal…");
  const logged = `${request(decision).join("")}\n${decision.verdict} (${decision.rule}) ${decision.reason ?? ""}`;
  const text = await callApi(`explanation?number=${number}`).catch((error) => `${logged}\n\n${messageOf(error)}`);
  if (explained === number) show(text);
}

async function refreshDecisions() {
  const query = new URLSearchParams({ rule, before: `${pages.at(-1) ?? ""}` });
  for (const [name, value] of new FormData(filters)) query.set(name, `${value}`);
  /** @type {{ kept: number, matching: number, newer: number, rows: Row[], log_error: string | null }} */
  const { kept, matching, newer, rows, log_error } = await callApi(`decisions?${query}`);
  setError("log", log_error);
  const state = isPaused || pages.length ? "Paused" : "Live";
  const extent = matching === kept ? "" : `${matching.toLocaleString()} of `;
  byId("count").textContent = `${state} · ${extent}${kept.toLocaleString()} decisions`;
  if (isPaused) return;
  draw(
    "rows",
    rows.map((row) => row.number),
    () => rows.map(clickableRow),
  );
  byId("rows").firstElementChild?.setAttribute("tabindex", "0");
  byId("newer").toggleAttribute("disabled", pages.length === 0);
  byId("older").toggleAttribute("disabled", newer + rows.length >= matching);
  oldest = rows.at(-1)?.number ?? 0;
}

const refresh = poll("decisions", 500, refreshDecisions);

/**
 * Closes any explanation and goes to a page. By default that is the first, which follows the log.
 * @param {number[]} wanted
 */
export function follow(wanted = []) {
  pages = wanted;
  isPaused = false;
  explained = 0;
  byId("explanation").hidden = true;
  for (const row of byId("rows").children) row.ariaCurrent = null;
  refresh();
}

/** @param {string} id */
export function filterByRule(id) {
  rule = id;
  Object.assign(byId("rule-filter"), { hidden: !id, textContent: printable(`Rule ${id} ×`) });
  follow();
}

/** @param {number} step */
export function move(step) {
  const rows = /** @type {HTMLElement[]} */ ([...byId("rows").children]);
  const index = rows.indexOf(/** @type {HTMLElement} */ (document.activeElement));
  rows[Math.max(0, index + step)]?.focus();
}

filters.oninput = () => follow();
filters.onsubmit = (event) => {
  event.preventDefault();
  move(1);
};
byId("rule-filter").onclick = () => filterByRule("");
byId("older").onclick = () => follow([...pages, oldest]);
byId("newer").onclick = () => follow(pages.slice(0, -1));
byId("rows").addEventListener("focusin", () => {
  isPaused = true;
});
byId("rows").addEventListener("focusout", () => {
  isPaused = explained > 0;
});
byId("rows").onkeydown = (event) => {
  if (event.key === "Enter") /** @type {HTMLElement} */ (event.target).click();
  else if (event.key === "ArrowDown" || event.key === "ArrowUp") move(event.key === "ArrowUp" ? -1 : 1);
  else return;
  event.preventDefault();
};
