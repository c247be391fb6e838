// The section Diagnosis: what went wrong in each run, and its incidents step by step.

/** @import { Around, Diagnosis, Incident, Run, Scene } from "./types.d.ts" */
import { Chart } from "./chart.js";
import { busy, button, definitions, element, messageOf, named, note, Pager, part, Shelf, swatch } from "./dom.js";
import { linesPicture } from "./lines.js";
import { counted, keyTest, listed } from "./text.js";
import { changeView, view } from "./view.js";

const OPEN_AT_FIRST = 3, MOST_CHIPS = 300;
const diagnosisSection = part("diagnosis", HTMLElement);
/** @type {Shelf<RunCard>} */
const runCards = new Shelf(part("diagnosis-list", HTMLElement));
const cardPager = new Pager(runCards.parent, 20, changeView);
/** By the id of the run. @type {Map<number, { version: number, diagnosis: Diagnosis }>} */
const diagnoses = new Map();
/** @type {Scene | undefined} */
let diagnosed;
let isDiagnosisInView = false, isDiagnosing = false;

new IntersectionObserver((entries) => {
  isDiagnosisInView = entries[entries.length - 1].isIntersecting;
  if (diagnosed) showDiagnoses(diagnosed);
}).observe(diagnosisSection);

/** @param {Scene} scene */
export function showDiagnoses(scene) {
  diagnosed = scene;
  arrangeCards(scene);
  if (isDiagnosisInView && !isDiagnosing) busy(diagnoseAll());
}

/** Scroll to the first of these runs that has incidents. @param {Run[]} runs */
export async function showDiagnosisOf(runs) {
  const run = runs.find((each) => each.incidents);
  if (!diagnosed || !run) return;
  await busy(fetchDiagnosis(diagnosed, run));
  cardPager.count = Math.max(
    cardPager.count,
    cardsOf(diagnosed).findIndex(({ members }) => members[0].run.id === run.id) + 1,
  );
  const card = arrangeCards(diagnosed).find(({ id }) => id === run.id);
  card?.openRootCause();
  (card?.node ?? diagnosisSection).scrollIntoView();
}

/** @param {Scene} scene @param {Run} run */
async function fetchDiagnosis({ source }, { id, version }) {
  const diagnosis = await source("diagnosis", { run: id })
    .catch((error) => ({ lines: [messageOf(error)], isTroubled: true, incidents: [], rootCause: 0 }));
  diagnoses.set(id, { version, diagnosis });
}

/** One run at a time and only while the section is in view, since a diagnosis reads all of a run. */
async function diagnoseAll() {
  isDiagnosing = true;
  for (let arranged = 0; diagnosed && isDiagnosisInView;) {
    const age = (/** @type {Run} */ run) => diagnoses.get(run.id)?.version ?? -1;
    const [run] = diagnosed.drawn.flatMap(({ ticked }) => ticked).filter((each) => age(each) !== each.version)
      .sort((a, b) => age(a) - age(b) || b.incidents - a.incidents);
    const start = performance.now(), isRepeat = run && diagnoses.has(run.id);
    if (run) await fetchDiagnosis(diagnosed, run);
    if (!run || performance.now() > arranged + 200) {
      arrangeCards(diagnosed);
      arranged = performance.now();
    }
    if (!run) break;
    // A live run changes all the time, and diagnosing it again must leave the server time for the charts.
    if (isRepeat) await new Promise((done) => setTimeout(done, Math.min(2 * (performance.now() - start), 1000)));
  }
  isDiagnosing = false;
}

/** A card for each run in trouble, and then one for all healthy runs with the same diagnosis. @param {Scene} scene */
function cardsOf({ drawn }) {
  /** @type {Map<number | string, { id: number | string, diagnosis: Diagnosis, members: { run: Run, colour: string }[] }>} */
  const cards = new Map();
  for (const { ticked, colour } of drawn) {
    for (const run of ticked) {
      const diagnosis = diagnoses.get(run.id)?.diagnosis;
      if (!diagnosis) continue;
      const id = diagnosis.isTroubled ? run.id : diagnosis.lines.join("\n");
      const card = cards.get(id) ?? { id, diagnosis, members: [] };
      cards.set(id, card);
      card.members.push({ run, colour });
    }
  }
  return [...cards.values()].sort((a, b) => Number(b.diagnosis.isTroubled) - Number(a.diagnosis.isTroubled));
}

/** @param {Scene} scene */
function arrangeCards(scene) {
  const runs = scene.drawn.flatMap(({ ticked }) => ticked), done = runs.filter((run) => diagnoses.has(run.id));
  part("diagnosis-note", HTMLElement).textContent = done.length < runs.length
    ? `of ${done.length} of ${counted(runs.length, "run")} so far`
    : "and incidents, step by step";
  const entries = cardPager.first(cardsOf(scene)),
    cards = runCards.hold(entries, ({ id }) => id, ({ id }) => new RunCard(id));
  cards.forEach((card, at) => card.show(scene, entries[at].members, entries[at].diagnosis, at < OPEN_AT_FIRST));
  return cards;
}

class RunCard {
  #heading = element("h3");
  #lines = new Shelf(element("div"));
  /** @type {Shelf<IncidentPanel>} */
  #incidents = new Shelf(element("div"));
  /** @type {IncidentPanel | undefined} */
  #rootCause;
  #pager;

  /** @param {number | string} id */
  constructor(id) {
    this.id = id;
    this.node = element("article", { className: "card" }, this.#heading, this.#lines.parent, this.#incidents.parent);
    this.#pager = new Pager(this.#incidents.parent, 10, changeView);
  }

  /** @param {Scene} scene @param {{ run: Run, colour: string }[]} members @param {Diagnosis} diagnosis @param {boolean} opens */
  show(scene, members, { lines, incidents, rootCause }, opens) {
    const names = members.slice(0, 30).map(({ run, colour }) => element("span", {}, swatch(colour), named(run.name)));
    this.#heading.replaceChildren(
      ...names,
      members.length > names.length ? `and ${members.length - names.length} more` : "",
    );
    this.#lines.hold(lines, String, (line) => ({ node: element("p", {}, line) }));
    const shown = this.#pager.first(
      [...incidents.keys()].sort((a, b) => Number(b === rootCause) - Number(a === rootCause)),
    );
    const panels = this.#incidents.hold(
      shown,
      (at) => [incidents[at].step, incidents[at].kind],
      (at) => new IncidentPanel(incidents[at]),
    );
    panels.forEach((panel, at) => panel.show(scene, members[0], shown[at]));
    const isNew = this.#rootCause !== panels[0];
    this.#rootCause = panels[0];
    if (opens && isNew) this.openRootCause();
  }

  openRootCause() {
    if (this.#rootCause) this.#rootCause.node.open = true;
  }

  remove() {
    this.#incidents.clear();
  }
}

/** An incident, with a button for each of its keys and a chart for those that are pressed. */
class IncidentPanel {
  #chips = new Shelf(element("div", { className: "chips" }));
  /** @type {Shelf<Chart>} */
  #charts = new Shelf(element("div", { className: "grid" }));
  #search = element("input", { type: "search", placeholder: "Find a key", ariaLabel: "Find a key" });
  #rest = element("div");
  /** @type {number[]} */
  #zoom = [];
  #pressed;
  #shown = "";
  #refresh = () => {};

  /** @param {Incident} incident */
  constructor({ text, kind, firstKeys }) {
    this.#pressed = firstKeys;
    const parts = [element("summary", {}, text), this.#charts.parent, this.#search, this.#chips.parent, this.#rest];
    this.node = element("details", { className: kind === "nonfinite" ? kind : "" }, ...parts);
  }

  /** @param {Scene} scene @param {{ run: Run, colour: string }} member @param {number} index */
  show({ source }, { run, colour }, index) {
    const load = async () => {
      const contents = JSON.stringify([run.version, index, colour, view.log, view.outliers]);
      if (!this.node.open || contents === this.#shown) return;
      this.#shown = contents;
      try {
        const around = await source("incident", { run: run.id, index });
        this.#refresh = () => this.#arrange(around, { label: run.name, colour }, contents);
        this.#refresh();
      } catch (error) {
        this.#rest.replaceChildren(note(messageOf(error)));
      }
    };
    this.node.ontoggle = () => busy(load());
    this.#search.oninput = () => this.#refresh();
    busy(load());
  }

  /** @param {Around} around @param {{ label: string, colour: string }} legend @param {string} contents */
  #arrange({ keys, lines, affected, xTitle, context, notes }, legend, contents) {
    const found = keys.filter(keyTest(this.#search.value)), shown = found.slice(0, MOST_CHIPS);
    this.#search.hidden = keys.length < 20;
    this.#chips.hold(shown, String, (key) => {
      const node = button(key, () => {
        this.#pressed = this.#pressed.includes(key)
          ? this.#pressed.filter((own) => own !== key)
          : [...this.#pressed, key];
        this.#refresh();
      });
      node.classList.toggle("bad", keys.indexOf(key) < affected);
      return { node };
    }).forEach(({ node }, at) => node.setAttribute("aria-pressed", String(this.#pressed.includes(shown[at]))));

    const zoom = {
      get: () => this.#zoom,
      set: (/** @type {number[]} */ ends) => {
        this.#zoom = ends;
        this.#refresh();
      },
    };
    for (
      const chart of this.#charts.hold(
        this.#pressed.filter((key) => keys.includes(key)),
        String,
        (key) => new Chart(key, zoom),
      )
    ) {
      const curves = { lines: [lines[keys.indexOf(chart.title)]], notes: [], xTitle, hasWholeSteps: true };
      chart.wantPicture([contents, this.#zoom], () => Promise.resolve(linesPicture(curves, [legend])));
    }
    const more = found.length > shown.length
      ? [`Not listed: ${listed(found.slice(MOST_CHIPS), 1)}. Type to find them.`]
      : [];
    this.#rest.replaceChildren(...[...more, ...notes].map(note), context.length ? definitions(context) : "");
  }

  remove() {
    this.#charts.clear();
  }
}
