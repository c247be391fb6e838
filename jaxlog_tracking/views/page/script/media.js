// The section Media: for each key and run, a value with a slider for its step, or all its histograms as one picture.

/** @import { Medium, Run, Scene, Source } from "./types.d.ts" */
import { Card } from "./card.js";
import { Chart, sharedZoom } from "./chart.js";
import { element, named, Pager, part, Shelf, swatch } from "./dom.js";
import { histogramsPicture } from "./grids.js";
import { counted, keyTest } from "./text.js";
import { changeView, view } from "./view.js";

/** @type {Shelf<Chart | MediumCard>} */
const mediaCards = new Shelf(part("media-grid", HTMLElement));
const mediaPager = new Pager(mediaCards.parent, 24, changeView);

/** Histograms are over the step, so along another axis they show all steps. */
const stepZoom = {
  get: () => view.x ? [] : view.zoom,
  set: (/** @type {number[]} */ zoom) => zoom.length ? changeView({ x: "", zoom }) : sharedZoom.set([]),
};

/** @param {Scene} scene */
export function showMedia({ catalog, source, drawn }) {
  const isAsked = keyTest(view.keys),
    members = drawn.flatMap(({ ticked, colour }) => ticked.map((run) => ({ run, colour })));
  const entries = mediaPager.first(
    catalog.media.filter(({ key }) => isAsked(key)).flatMap(({ runs, ...medium }) => {
      const having = new Set(runs);
      return members.filter(({ run }) => having.has(run.id)).map((member) => ({ ...member, ...medium }));
    }),
  );
  part("media", HTMLElement).hidden = !entries.length;
  mediaCards.hold(
    entries,
    ({ key, type, run, colour }) => [key, type, run.name, colour],
    ({ key, type, run, colour }) => {
      const card = type === "histogram" ? new Chart(key, stepZoom) : new MediumCard(key);
      card.caption.append(element("span", { className: "of" }, swatch(colour), named(run.name)));
      card.node.classList.toggle("wide", type === "table");
      return card;
    },
  ).forEach((card, at) => {
    const { key, run } = entries[at], zoom = stepZoom.get();
    if (card instanceof MediumCard) return card.show(source, run);
    card.wantPicture(
      [run.version, zoom],
      async () => histogramsPicture(await source("histograms", { run: run.id, key, zoom })),
    );
  });
}

class MediumCard extends Card {
  #slider = element("input", { type: "range", ariaLabel: "Step", hidden: true });
  #label = element("span", { className: "note" });
  /** @type {number[]} */
  #steps = [];
  /** The step that the reader has slid back to. Without one, the card follows the latest. @type {number | undefined} */
  #held;
  #shown = "";

  /** @param {string} key */
  constructor(key) {
    super(key);
    this.node.classList.add("medium");
    this.caption.after(element("div", { className: "steps" }, this.#label, this.#slider));
  }

  /** @param {Source} source @param {Run} run */
  show(source, run) {
    this.#slider.oninput = () => {
      const at = this.#slider.valueAsNumber;
      this.#held = at < this.#steps.length - 1 ? this.#steps[at] : undefined;
      this.show(source, run);
    };
    this.want([run.version, this.#held], async () => {
      const held = this.#held, { steps, marks, total } = await source("steps", { run: run.id, key: this.title });
      const at = held !== undefined && steps.includes(held) ? steps.indexOf(held) : steps.length - 1;
      this.#steps = steps;
      Object.assign(this.#slider, { max: steps.length - 1, hidden: steps.length < 2 });
      if (held === this.#held) this.#slider.valueAsNumber = at;
      this.#label.textContent = `step ${steps[at]}`;
      // A clip that is playing is left alone while other values of the run arrive.
      const contents = JSON.stringify([steps[at], marks[at]]);
      if (contents === this.#shown) return;
      this.#stop();
      this.#shown = "";
      const medium = await source("medium", { run: run.id, key: this.title, step: steps[at] });
      this.#shown = contents;
      this.body.replaceChildren(mediumElement(medium, this.title));
      const some = steps.length < total
        ? `This report has ${steps.length} of ${counted(total, "step")}; jaxlog serve shows all.`
        : "";
      this.note.textContent = [medium.note, some].filter(Boolean).join(" ");
    });
  }

  #stop() {
    for (const clip of this.body.querySelectorAll("video, audio")) if (clip instanceof HTMLMediaElement) clip.pause();
  }
}

/** @param {Medium} medium @param {string} key */
function mediumElement(medium, key) {
  switch (medium.type) {
    case "image": {
      const image = element("img", { src: medium.source, alt: key });
      image.onload = () => image.classList.toggle("smooth", image.naturalWidth > 300);
      return image;
    }
    case "video":
      return element("video", { src: medium.source, controls: true, loop: true, muted: true });
    case "audio":
      return element("audio", { src: medium.source, controls: true });
    case "text":
      return element("pre", { className: "scroll", tabIndex: 0 }, medium.text);
    case "table": {
      const head = element(
        "thead",
        {},
        element("tr", {}, ...medium.columns.map((column) => element("th", {}, column))),
      );
      const body = new Shelf(element("tbody")), table = element("table", {}, head, body.parent);
      const scroller = element("div", { className: "scroll", tabIndex: 0 }, table);
      const cell = (/** @type {string} */ text) => element("td", { className: text.length > 40 ? "prose" : "" }, text);
      const fill = () =>
        body.hold(
          pager.first([...medium.rows.keys()]),
          Number,
          (at) => ({ node: element("tr", {}, ...medium.rows[at].map(cell)) }),
        );
      const pager = new Pager(table, 100, () => void fill());
      fill();
      return scroller;
    }
    case "absent":
      return "";
  }
}
