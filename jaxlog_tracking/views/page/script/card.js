// A card with a title and a note, which fetches and draws its contents only while it is in view.

import { busy, button, element, messageOf, named, note } from "./dom.js";

/** @type {WeakMap<Element, Card>} */
const cards = new WeakMap();
const inView = new IntersectionObserver((entries) => {
  for (const entry of entries) cards.get(entry.target)?.setInView(entry.isIntersecting);
}, { rootMargin: "60px" });

export class Card {
  #isInView = false;
  #isLoading = false;
  #shown = "";
  #wanted = "";
  #load = async () => {};

  /** @param {string} title */
  constructor(title) {
    const enlarge = button("\u2922", () => {
      enlarge.setAttribute("aria-pressed", String(this.node.classList.toggle("large")));
      this.node.scrollIntoView({ block: "nearest" });
    }, "Larger or smaller");
    enlarge.className = "enlarge";
    enlarge.setAttribute("aria-label", enlarge.title);
    this.title = title;
    this.caption = element("figcaption", {}, named(title), enlarge);
    this.body = element("div", { className: "body" });
    this.note = note("");
    this.node = element("figure", { className: "card" }, this.caption, this.body, this.note);
    cards.set(this.node, this);
    inView.observe(this.node);
  }

  /**
   * Call `load` once the card is in view, unless it already shows this.
   * @param {unknown} contents All that the card's contents depend on. @param {() => Promise<void>} load
   */
  want(contents, load) {
    this.#wanted = JSON.stringify(contents);
    this.#load = load;
    this.#catchUp();
  }

  /** @param {boolean} isInView */
  setInView(isInView) {
    this.#isInView = isInView;
    this.#catchUp();
  }

  /** Show why there are no contents. @param {string} reason */
  fail(reason) {
    this.body.replaceChildren();
    this.note.textContent = reason;
  }

  remove() {
    inView.unobserve(this.node);
    this.#isInView = false;
  }

  #catchUp() {
    if (this.#isLoading || !this.#isInView || this.#shown === this.#wanted) return;
    this.#isLoading = true;
    this.#shown = this.#wanted;
    const retry = () => {
      this.#shown = "";
      this.#catchUp();
    };
    busy(
      this.#load().catch((error) => {
        this.fail(messageOf(error));
        addEventListener("online", retry, { once: true });
      }).finally(() => {
        this.#isLoading = false;
        this.#catchUp();
      }),
    );
  }
}
