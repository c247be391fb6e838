// The controls and the legend beside the page, and the lines under its title.

/** @import { Group, Run, Scene } from "./types.d.ts" */
import { button, element, named, offer, Pager, part, Shelf } from "./dom.js";
import { differences, SETTINGS } from "./scene.js";
import { counted } from "./text.js";
import { changeView, view } from "./view.js";

const keysBox = part("keys-box", HTMLInputElement), runsBox = part("runs-box", HTMLInputElement);
const smoothing = part("smooth", HTMLInputElement);
const logBox = part("log", HTMLInputElement), outliersBox = part("outliers", HTMLInputElement);
const groupMenu = part("group", HTMLSelectElement), xMenu = part("x", HTMLSelectElement);
const groupChips = new Shelf(part("grouped", HTMLElement)), sectionLinks = new Shelf(part("sections", HTMLElement));
/** @type {Shelf<{ node: Element, box: HTMLInputElement }>} */
const legend = new Shelf(part("legend", HTMLElement));
const legendPager = new Pager(legend.parent, 200, changeView);

keysBox.oninput = () => changeView({ keys: keysBox.value });
runsBox.oninput = () => changeView({ runs: runsBox.value });
smoothing.oninput = () => changeView({ smooth: smoothing.valueAsNumber });
logBox.onchange = () => changeView({ log: logBox.checked });
outliersBox.onchange = () => changeView({ outliers: outliersBox.checked });
groupMenu.onchange = () => changeView({ group: [...view.group, groupMenu.value] });
xMenu.onchange = () => changeView({ x: xMenu.value, zoom: [] });

/** @param {Run[]} runs @param {boolean} isTicked */
function tick(runs, isTicked) {
  const names = new Set(runs.map((run) => run.name)), others = view.unticked.filter((name) => !names.has(name));
  changeView({ unticked: isTicked ? others : [...others, ...names] });
}

/** Make a checkbox show and change whether a group's runs are drawn. @param {HTMLInputElement} box @param {Group} group */
export function bindTick(box, { runs, ticked }) {
  box.checked = ticked.length === runs.length;
  box.indeterminate = !box.checked && ticked.length > 0;
  box.onchange = () => tick(runs, box.checked);
}

/** @param {Scene} scene */
export function showControls({ catalog, groups, isGrouped, error }) {
  if (keysBox.value !== view.keys) keysBox.value = view.keys;
  if (runsBox.value !== view.runs) runsBox.value = view.runs;
  part("runs-error", HTMLElement).textContent = error;
  smoothing.value = part("smooth-value", HTMLElement).textContent = String(view.smooth);
  logBox.checked = view.log;
  outliersBox.checked = view.outliers;
  const axes = [...new Set([view.x, ...catalog.axes])].filter(Boolean);
  offer(xMenu, [["", "step"], ...axes.map((key) => /** @type {[string, string]} */ ([key, key]))], view.x);

  const titleOf = (/** @type {string} */ name) => name === SETTINGS ? "all but seeds" : name;
  const unused = [SETTINGS, ...catalog.fields.map(({ name }) => name)].filter((name) => !view.group.includes(name));
  offer(groupMenu, [
    ["", view.group.length ? "and by\u2026" : "nothing"],
    ...unused.map((name) => /** @type {[string, string]} */ ([name, titleOf(name)])),
  ], "");
  groupChips.hold(view.group, String, (name) => ({
    node: button(
      `${titleOf(name)} \u00d7`,
      () => changeView({ group: view.group.filter((own) => own !== name) }),
      "Remove",
    ),
  }));

  const runs = groups.flatMap((group) => group.runs), ticked = groups.flatMap((group) => group.ticked);
  part("ticked", HTMLElement).textContent = `${ticked.length} of ${counted(catalog.runs.length, "run")} drawn`;
  part("all", HTMLElement).onclick = () => tick(runs, true);
  part("none", HTMLElement).onclick = () => tick(runs, false);
  const entries = legendPager.first(groups).map((group) => {
    const part = group.ticked.length < group.runs.length ? `${group.ticked.length} of ` : "";
    return { group, more: isGrouped ? part + counted(group.runs.length, "run") : differences(catalog, group.runs[0]) };
  });
  legend.hold(entries, ({ group }) => [group.label, group.colour], ({ group }) => {
    const box = element("input", { type: "checkbox" });
    box.style.color = group.colour;
    return { box, node: element("label", {}, box, named(group.label), element("small", { className: "name" })) };
  }).forEach(({ node, box }, at) => {
    bindTick(box, entries[at].group);
    Object.assign(node.lastElementChild ?? {}, { textContent: entries[at].more, title: entries[at].more });
  });
}

/** @param {Scene} scene */
export function showHeader({ catalog }) {
  const { runs, keys, media, written, notices } = catalog;
  part("facts", HTMLElement).textContent = [
    counted(runs.length, "run"),
    counted(keys.length + media.length, "key"),
    counted(runs.reduce((sum, run) => sum + run.incidents, 0), "incident"),
    written ? `written ${written} by jaxlog-tracking` : "live",
  ].join(" \u00b7 ");
  const list = part("notices", HTMLElement), summary = element("summary", {}, counted(notices.length, "warning"));
  list.hidden = !notices.length;
  list.replaceChildren(summary, ...notices.map((text) => element("p", {}, text)));
  const sections = [...document.querySelectorAll("section")].filter((section) => !section.hidden);
  sectionLinks.hold(sections, (section) => section.id, (section) => ({
    node: button(section.getAttribute("aria-label") ?? "", () => section.scrollIntoView()),
  }));
}
