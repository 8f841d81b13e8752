// Builds elements and calls the server. An agent's text is only ever added as a text node, never as markup.

const token = new URLSearchParams(location.search).get("token");
/** Control characters and those that reorder text, except tabs and line feeds. */
const UNPRINTABLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
/** The errors in the page's banner, by their source. @type {Map<string, string>} */
const errors = new Map();
/** The JSON of the data that each element was last drawn from. @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/** @typedef {Node | string | number} Child */

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} text */
export function printable(text) {
  return text.replace(UNPRINTABLE, (found) => `\\u{${found.charCodeAt(0).toString(16)}}`);
}

/**
 * Creates an element. Control characters in a text child are shown as escapes.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 */
export function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  for (const child of children) {
    if (child instanceof Node) element.append(child);
    else element.append(typeof child === "number" ? child.toLocaleString() : printable(child));
  }
  return element;
}

/**
 * @param {string} classes
 * @param {() => void} act
 * @param {Child[]} children
 */
export function button(classes, act, ...children) {
  return Object.assign(make("button", classes, ...children), { type: "button", onclick: act });
}

/**
 * @param {string} label
 * @param {number} value
 * @param {number} most
 * @param {string} tone
 */
export function gauge(label, value, most, tone) {
  const filled = make("div", "");
  filled.style.width = `${most > 0 ? Math.min(100, Math.max(0, (100 * value) / most)) : 100}%`;
  const range = { ariaValueNow: `${value}`, ariaValueMax: `${most}` };
  return Object.assign(make("div", `gauge ${tone}`, filled), { role: "meter", ariaLabel: label }, range);
}

/**
 * Rebuilds an element's children, but only if `data` has changed, so that the focus and any selection survive.
 * @param {string} id
 * @param {unknown} data
 * @param {() => Node[]} build
 * @param {string} empty
 */
export function draw(id, data, build, empty = "") {
  const element = byId(id);
  const json = JSON.stringify(data);
  if (drawn.get(element) === json) return;
  drawn.set(element, json);
  const children = build();
  element.replaceChildren(...(children.length || !empty ? children : [make("span", "dim", empty)]));
}

/**
 * @param {string} route
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function callApi(route, body) {
  const sent = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const reply = await fetch(`/api/${route}`, { headers: { authorization: `Bearer ${token}` }, ...sent }).catch(() => {
    throw new Error("The console has stopped. Start it again, and open the address that it prints.");
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : `${error}`;
}

/**
 * Shows an error in the banner, or clears that source's error if `text` is null.
 * @param {string} source
 * @param {string | null} text
 */
export function setError(source, text) {
  if (text) errors.set(source, text);
  else errors.delete(source);
  const all = [...new Set(errors.values())].join("\n");
  draw("errors", all, () => [make("span", "", all)]);
  byId("errors").hidden = !all;
}

/**
 * Calls `refresh` every `interval` milliseconds while `view` is shown, or always if `view` is null. After a slow call
 * it waits three times as long as the call took. Returns a function that refreshes at once.
 * @param {string | null} view
 * @param {number} interval
 * @param {() => Promise<void>} refresh
 */
export function poll(view, interval, refresh) {
  let timer = 0;
  let isBusy = false;
  let runAgain = false;
  const run = async () => {
    runAgain = isBusy;
    if (isBusy) return;
    clearTimeout(timer);
    isBusy = true;
    const start = performance.now();
    const source = refresh.name;
    try {
      if (view === null || !(document.hidden || byId(`view-${view}`).hidden)) await refresh();
      setError(source, null);
    } catch (error) {
      setError(source, messageOf(error));
    }
    isBusy = false;
    timer = setTimeout(run, runAgain ? 0 : Math.max(interval, 3 * (performance.now() - start)));
  };
  addEventListener("viewchange", run);
  return run;
}
