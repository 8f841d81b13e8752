// The table of decisions, its filters and the explanation of one.

import { ask, draw, make, messageOf, part, poll, printable, setTrouble } from "./common.js";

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
 * @property {string} [reason]
 * @property {string[]} [args]
 * @property {string[]} [findings]
 * @property {Record<string, number>} [scores]
 */
/** @typedef {{ number: number, decision: Decision }} Row */

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const filters = /** @type {HTMLFormElement} */ (part("filters"));
/** For each page after the first, the number that its rows come before. @type {number[]} */
let pages = [];
let [rule, oldest, explained] = ["", 0, 0];
/** The rows stand still while one has the focus or is explained. */
let isStill = false;

/** @param {Decision} decision */
function request({ method, resource, args = [], operation, findings = [], scores = {} }) {
  const words = args.map((word) => (/^\S+$/.test(word) ? word : `'${word}'`));
  const notes = [operation, ...findings, ...Object.entries(scores).map((pair) => pair.join(" "))].filter(Boolean);
  return [[method, resource, ...words].filter(Boolean).join(" "), notes.length ? ` ${notes.join(", ")}` : ""];
}

/** @param {Decision} decision */
export function rowOf(decision) {
  const { time, verdict, cause, caller, action, rule } = decision;
  const isSpecial = ["held", "approved", "shadowed"].includes(cause);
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
function listed({ number, decision }) {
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
  for (const row of part("rows").children) row.ariaCurrent = row === element ? "true" : null;
  [explained, isStill, part("explanation").hidden] = [number, true, false];
  /** @param {string} text */
  const show = (text) => draw("explanation", text, () => [make("pre", "", text)]);
  show("Looking through the journal…");
  const logged = `${request(decision).join("")}\n${decision.verdict} (${decision.rule}) ${decision.reason ?? ""}`;
  const text = await ask(`explanation?number=${number}`).catch((error) => `${logged}\n\n${messageOf(error)}`);
  if (explained === number) show(text);
}

async function refreshDecisions() {
  const query = new URLSearchParams({ rule, before: `${pages.at(-1) ?? ""}` });
  for (const [name, value] of new FormData(filters)) query.set(name, `${value}`);
  /** @type {{ kept: number, matching: number, newer: number, rows: Row[], damage: string | null }} */
  const { kept, matching, newer, rows, damage } = await ask(`decisions?${query}`);
  setTrouble("log", damage);
  const state = isStill || pages.length ? "Paused" : "Live";
  const extent = matching === kept ? "" : `${matching.toLocaleString()} of `;
  part("count").textContent = `${state} · ${extent}${kept.toLocaleString()} decisions`;
  if (isStill) return;
  draw(
    "rows",
    rows.map((row) => row.number),
    () => rows.map(listed),
  );
  part("rows").firstElementChild?.setAttribute("tabindex", "0");
  part("newer").toggleAttribute("disabled", pages.length === 0);
  part("older").toggleAttribute("disabled", newer + rows.length >= matching);
  oldest = rows.at(-1)?.number ?? 0;
}

const refresh = poll("decisions", 500, refreshDecisions);

/** @param {number[]} wanted */
export function follow(wanted = []) {
  [pages, isStill, explained, part("explanation").hidden] = [wanted, false, 0, true];
  for (const row of part("rows").children) row.ariaCurrent = null;
  refresh();
}

/** @param {string} id */
export function filterByRule(id) {
  rule = id;
  Object.assign(part("rule-filter"), { hidden: !id, textContent: printable(`Rule ${id} ×`) });
  follow();
}

/** @param {number} step */
export function move(step) {
  const rows = /** @type {HTMLElement[]} */ ([...part("rows").children]);
  const index = rows.indexOf(/** @type {HTMLElement} */ (document.activeElement));
  rows[Math.max(0, index + step)]?.focus();
}

filters.oninput = () => follow();
filters.onsubmit = (event) => {
  event.preventDefault();
  move(1);
};
part("rule-filter").onclick = () => filterByRule("");
part("older").onclick = () => follow([...pages, oldest]);
part("newer").onclick = () => follow(pages.slice(0, -1));
part("rows").addEventListener("focusin", () => {
  isStill = true;
});
part("rows").addEventListener("focusout", () => {
  isStill = explained > 0;
});
part("rows").onkeydown = (event) => {
  if (event.key === "Enter") /** @type {HTMLElement} */ (event.target).click();
  else if (event.key === "ArrowDown" || event.key === "ArrowUp") move(event.key === "ArrowUp" ? -1 : 1);
  else return;
  event.preventDefault();
};
