// Building elements and asking the server. Every text passes through `make`, which never parses it.

const token = new URLSearchParams(location.search).get("token");
/** Control characters and those that reorder text, but for tabs and line feeds. */
const UNPRINTABLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
/** @type {Map<string, string>} */
const troubles = new Map();
/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/** @typedef {Node | string | number} Child */

/** @param {string} id */
export function part(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} text */
export function printable(text) {
  return text.replace(UNPRINTABLE, (found) => `\\u{${found.charCodeAt(0).toString(16)}}`);
}

/**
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
 * Leaves the focus and any selected text alone unless the data has changed.
 * @param {string} id
 * @param {unknown} data
 * @param {() => Node[]} build
 * @param {string} empty
 */
export function draw(id, data, build, empty = "") {
  const [element, now] = [part(id), JSON.stringify(data)];
  if (drawn.get(element) === now) return;
  drawn.set(element, now);
  const children = build();
  element.replaceChildren(...(children.length || !empty ? children : [make("span", "dim", empty)]));
}

/**
 * @param {string} route
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function ask(route, body) {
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
 * @param {string} source
 * @param {string | null} text
 */
export function setTrouble(source, text) {
  if (text) troubles.set(source, text);
  else troubles.delete(source);
  const all = [...new Set(troubles.values())].join("\n");
  draw("trouble", all, () => [make("span", "", all)]);
  part("trouble").hidden = !all;
}

/**
 * Repeats `refresh` while its view is shown, and never spends most of the time on it. The result calls it at once.
 * @param {string | null} view
 * @param {number} interval
 * @param {() => Promise<void>} refresh
 */
export function poll(view, interval, refresh) {
  let [timer, isBusy, isWanted] = [0, false, false];
  const run = async () => {
    isWanted = isBusy;
    if (isBusy) return;
    clearTimeout(timer);
    isBusy = true;
    const [start, source] = [performance.now(), refresh.name];
    try {
      if (view === null || !(document.hidden || part(`view-${view}`).hidden)) await refresh();
      setTrouble(source, null);
    } catch (error) {
      setTrouble(source, messageOf(error));
    }
    isBusy = false;
    timer = setTimeout(run, isWanted ? 0 : Math.max(interval, 3 * (performance.now() - start)));
  };
  addEventListener("viewchange", run);
  return run;
}
