// The box's state: approvals, budgets, denials and services.

import { button, byId, callApi, draw, gauge, make, messageOf, poll, printable, setError } from "./common.js";
import { filterByRule } from "./decisions.js";

/**
 * @typedef {object} Question
 * @property {string} id
 * @property {string} caller
 * @property {string} request
 * @property {string} wider_scope
 * @property {boolean} waiting
 * @property {{ id: string, description: string | null }[]} rules
 */
/** @typedef {{ name: string, state: string, restarts: number, last_failure: string | null }} Service */
/** @typedef {{ start: number, width: number, bars: number[], rules: [string, number][] }} Denials */
/** @typedef {{ rule: string, description: string | null, used: number, limit: number, window: string }} Budget */

/** Clicks are ignored for this long after the list changes, since an agent could move a button under the pointer. */
const CLICK_GUARD_MS = 600;
/** @type {Map<string, HTMLElement>} */
const cards = new Map();
let clickGuardTimer = 0;

/** @param {Question} question */
function card({ id, caller, request, wider_scope, waiting, rules }) {
  /** @param {string} answer */
  const send =
    (answer, wider = false) =>
    async () => {
      if (byId("approvals").ariaBusy === "true") return;
      setError("approval", await callApi("approval", { id, answer, wider }).catch(messageOf));
      refresh();
    };
  const why = rules.map((rule) => [rule.id, rule.description].filter(Boolean).join(": ")).join(" ");
  const state = waiting ? "waits for you" : "was refused, and may try again";
  return make(
    "article",
    "card",
    make(
      "div",
      "",
      make("pre", "", request.replaceAll("\n", "\\n")),
      make("span", "dim", `The ${caller} ${state}. ${why}`),
      make("div", "dim", `Wider scope: ${wider_scope.replaceAll("\n", "\\n")}`),
    ),
    button("primary", send("once"), "Approve once"),
    button("", send("15m"), "This request for 15 minutes"),
    button("", send("15m", true), "Wider scope for 15 minutes"),
    button("bad", send("deny"), "Deny"),
  );
}

/** @param {Question[]} questions */
function showQuestions(questions) {
  const gone = [...cards.keys()].filter((id) => !questions.some((question) => question.id === id));
  const fresh = questions.filter((question) => !cards.has(question.id));
  for (const id of gone) {
    cards.get(id)?.remove();
    cards.delete(id);
  }
  for (const question of fresh) cards.set(question.id, byId("approvals").appendChild(card(question)));
  document.title = cards.size ? `(${cards.size}) Bulkhead` : "Bulkhead";
  if (gone.length || fresh.length) {
    byId("approvals").ariaBusy = "true";
    clearTimeout(clickGuardTimer);
    clickGuardTimer = setTimeout(() => byId("approvals").setAttribute("aria-busy", "false"), CLICK_GUARD_MS);
  }
}

/** @param {Denials} denials */
function showDenials({ start, width, bars, rules }) {
  /** @param {number} index */
  const time = (index) =>
    new Date((start + index * width) * 1000).toLocaleString([], {
      dateStyle: "short",
      timeStyle: "medium",
      hourCycle: "h23",
    });
  const highest = Math.max(1, ...bars);
  const total = bars.reduce((sum, count) => sum + count);
  draw("timeline", [start, bars], () => {
    const columns = bars.map((count, index) => {
      const column = Object.assign(make("div", ""), { title: `${time(index)}: ${count}` });
      column.style.height = count ? `${Math.max(5, (100 * count) / highest)}%` : "0";
      return column;
    });
    const chart = Object.assign(make("div", "bars", ...columns), {
      role: "img",
      ariaLabel: `${total} denials since ${time(0)}`,
    });
    return [chart, make("div", "row dim", make("small", "", time(0)), make("small", "", "now"))];
  });
  /** @param {[string, number]} entry */
  const line = ([id, count]) => [
    button("row", () => filterByRule(id), make("code", "", id), make("span", "", count)),
    gauge(id, count, total, "bad"),
  ];
  draw("by-rule", [rules, total], () => rules.flatMap(line), "Nothing has been refused.");
}

/** @param {Service} service */
function badge({ name, state, restarts, last_failure }) {
  const tone = state === "down" ? "bad" : restarts || state !== "serving" ? "wait" : "good";
  const notes = [state === "serving" ? "" : state, restarts ? `restarts: ${restarts}` : ""].filter(Boolean);
  const element = make("span", `pill ${tone}`, [name, ...notes].join(" · "));
  element.title = last_failure ? printable(`Last it ${last_failure}`) : state;
  return element;
}

async function refreshOverview() {
  /** @type {{ title: string, running: boolean, status_error: string | null, services: Service[], questions: Question[], denials: Denials }} */
  const { title, running, status_error, services, questions, denials } = await callApi("overview");
  byId("box-title").textContent = printable(title);
  const [textContent, tone] = running ? ["running", "good"] : ["stopped", "dim"];
  Object.assign(byId("box-state"), { hidden: false, textContent, className: `pill ${tone}` });
  setError("box", status_error);
  showQuestions(questions);
  showDenials(denials);
  draw("services", services, () => services.map(badge), "The box is not running.");
}

/** @param {Budget} budget */
function budgetGauge({ rule, description, used, limit, window }) {
  const tone = used >= limit ? "bad" : used >= 0.8 * limit ? "wait" : "good";
  const heading = make("div", "row", make("code", "", rule), make("span", "dim", used, " of ", limit, ` in ${window}`));
  return Object.assign(make("div", "", heading, gauge(rule, used, limit, tone)), { title: description ?? "" });
}

async function refreshBudgets() {
  /** @type {Budget[] | null} */
  const budgets = await callApi("budgets").catch(() => null);
  const empty = budgets ? "No rule has a budget." : "They cannot be read. See Policy.";
  draw("budgets", budgets, () => (budgets ?? []).map(budgetGauge), empty);
}

const refresh = poll(null, 1000, refreshOverview);
poll("decisions", 2000, refreshBudgets);
