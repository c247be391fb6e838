// Making and updating elements. Text only ever enters the page as text nodes, so no name can become markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown> & { innerHTML?: never }} properties
 * @param {...(Node | string | null | false)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children.filter((child) => child !== null && child !== false));
  return made;
}

/**
 * An element of `page.html`.
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function part(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new TypeError(`page.html has no ${kind.name} #${id}.`);
  return found;
}

/** A user's text, in its own direction. If the style cuts it short, it shows in full on hover. */
export const named = (/** @type {string} */ text) => element("bdi", { className: "name", title: text }, text);

export const note = (/** @type {string} */ text) => element("p", { className: "note" }, text);

/** @param {string} text @param {() => void} onclick */
export const button = (text, onclick, title = "") => element("button", { onclick, title }, text);

/** @param {string} colour */
export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

/** @param {[string, string][]} entries */
export const definitions = (entries) =>
  element("dl", {}, ...entries.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]));

/**
 * A list that is updated in place. What stays keeps its element, and so its focus, its zoom and a playing clip.
 * @template {{ node: Element, remove?: () => void }} Item
 */
export class Shelf {
  /** @type {Map<string, Item>} */
  #items = new Map();

  /** @param {Element} parent */
  constructor(parent) {
    this.parent = parent;
  }

  /**
   * @template Entry
   * @param {Entry[]} entries
   * @param {(entry: Entry) => unknown} identify An entry gets a new item when this changes.
   * @param {(entry: Entry) => Item} make
   */
  hold(entries, identify, make) {
    const before = this.#items;
    this.#items = new Map(entries.map((entry) => {
      const name = JSON.stringify(identify(entry));
      return [name, before.get(name) ?? make(entry)];
    }));
    for (const [name, item] of before) {
      if (this.#items.has(name)) continue;
      item.node.remove();
      item.remove?.();
    }
    let next = this.parent.firstElementChild;
    for (const { node } of this.#items.values()) {
      if (node === next) next = node.nextElementSibling;
      else this.parent.insertBefore(node, next);
    }
    return [...this.#items.values()];
  }

  clear() {
    this.hold([], String, (entry) => entry);
  }
}

/** The start of a long list, and a button below `list` that says how much more there is. */
export class Pager {
  /** @param {Element} list @param {number} size @param {() => void} refresh */
  constructor(list, size, refresh) {
    this.count = size;
    this.node = element("button", { className: "more", hidden: true });
    this.node.onclick = () => {
      this.count *= 2;
      refresh();
    };
    list.after(this.node);
  }

  /** @template Entry @param {Entry[]} entries */
  first(entries) {
    this.node.hidden = entries.length <= this.count;
    this.node.textContent = `Showing ${this.count} of ${entries.length}. Show more`;
    return entries.slice(0, this.count);
  }
}

/**
 * Give a menu its options, each a value and a text. One that is unchanged is left alone, since it may be open.
 * @param {HTMLSelectElement} menu @param {[string, string][]} options @param {string} value
 */
export function offer(menu, options, value) {
  const present = [...menu.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) !== JSON.stringify(options)) {
    menu.replaceChildren(...options.map(([own, text]) => new Option(text, own)));
  }
  if (menu.value !== value) menu.value = value;
}

let tasks = 0;

/** Mark the page as busy until the work is done. @template Result @param {Promise<Result>} work */
export async function busy(work) {
  document.body.setAttribute("aria-busy", String(++tasks > 0));
  try {
    return await work;
  } finally {
    document.body.setAttribute("aria-busy", String(--tasks > 0));
  }
}

export const messageOf = (/** @type {unknown} */ error) => error instanceof Error ? error.message : String(error);
