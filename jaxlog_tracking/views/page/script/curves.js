// The sections Curves and Layers.

/** @import { Group, Scene } from "./types.d.ts" */
import { Chart, sharedZoom } from "./chart.js";
import { offer, Pager, part, Shelf } from "./dom.js";
import { layersPicture } from "./grids.js";
import { linesPicture } from "./lines.js";
import { keysOf, membersOf, versionOf } from "./scene.js";
import { counted, keyTest } from "./text.js";
import { changeView, view } from "./view.js";

/** @type {Shelf<Chart>} */
const curveCharts = new Shelf(part("curves-grid", HTMLElement));
/** @type {Shelf<Chart>} */
const layerCharts = new Shelf(part("layers-grid", HTMLElement));
/** @type {Shelf<Chart>} */
const clickedCharts = new Shelf(part("clicked-layer", HTMLElement));
const curvePager = new Pager(curveCharts.parent, 18, changeView),
  layerPager = new Pager(layerCharts.parent, 12, changeView);
const layersMenu = part("layers-of", HTMLSelectElement), unzoom = part("unzoom", HTMLElement);

layersMenu.onchange = () => changeView({ layersOf: layersMenu.value });
unzoom.onclick = () => sharedZoom.set([]);

/** What the curves of these groups are asked for with, and all that their pictures depend on. @param {Group[]} groups */
function askingFor(groups) {
  const question = { groups: membersOf(groups), x: view.x, zoom: view.zoom, smooth: view.smooth };
  const legend = groups.map(({ label, colour }) => ({ label, colour }));
  return { question, legend, contents: [question, legend, versionOf(groups), view.log, view.outliers] };
}

/** @param {Chart} chart @param {Scene["source"]} source @param {ReturnType<typeof askingFor>} asking */
function wantCurves(chart, source, { question, legend, contents }) {
  chart.wantPicture(contents, async (pixels) => {
    const [curves] = await source("curves", { ...question, keys: [chart.title], pixels });
    return linesPicture(curves, legend);
  });
}

/** @param {Scene} scene */
export function showCurves({ catalog, keys: logged, source, drawn, isGrouped }) {
  const stacked = new Set(catalog.stacks.flatMap(({ keys }) => keys)), isAsked = keyTest(view.keys);
  const own = logged.filter((key) => key !== view.x && isAsked(key));
  const keys = [
    ...own.filter((key) => !stacked.has(key)),
    ...own.filter((key) => view.keys.trim() && stacked.has(key)),
  ];
  const asking = askingFor(drawn);
  for (const chart of curveCharts.hold(curvePager.first(keys), String, (key) => new Chart(key, sharedZoom))) {
    wantCurves(chart, source, asking);
  }
  unzoom.hidden = !view.zoom.length;
  part("curves-note", HTMLElement).textContent = [
    !own.length && (catalog.keys.length ? "No key of the chosen runs matches." : "No numbers have been logged yet."),
    isGrouped && keys.length && `Each line is a group's ${catalog.estimator.text}.`,
    own.length > keys.length &&
    `${
      counted(own.length - keys.length, "key")
    } of single layers are under Layers; name them under Keys for their curves.`,
  ].filter(Boolean).join(" ");
}

/** @param {Scene} scene */
export function showLayers({ catalog, source, drawn }) {
  const isAsked = keyTest(view.keys);
  const asked = catalog.stacks.filter(({ title, keys }) => isAsked(title) || keys.some(isAsked));
  const wanted = new Set(asked.flatMap(({ keys }) => keys));
  const hasLayers = catalog.keySets.map((set) => set.some((at) => wanted.has(catalog.keys[at])));
  const layered = drawn.filter(({ ticked }) => ticked.some((run) => hasLayers[run.keySet]));
  const group = layered.find(({ label }) => label === view.layersOf) ?? layered[0];
  const logged = new Set(keysOf(catalog, group?.ticked ?? []));
  const stacks = asked.filter(({ keys }) => keys.some((key) => logged.has(key)));
  part("layers", HTMLElement).hidden = !stacks.length;
  offer(layersMenu, layered.map(({ label }) => [label, label]), group?.label ?? "");
  const { question, contents } = askingFor(group ? [group] : []), shown = layerPager.first(stacks);
  layerCharts.hold(shown, ({ title }) => title, ({ title }) => new Chart(title, sharedZoom)).forEach((chart, at) => {
    const { keys, layers } = shown[at];
    chart.wantPicture([contents, keys], async (pixels) => {
      const all = await source("curves", { ...question, smooth: 0, keys, pixels });
      const rows = all.map((curves, row) => ({ curves, key: keys[row], layer: layers[row] }));
      return layersPicture(rows, (layer) => changeView({ layer }));
    });
  });

  // The clicked layer's curves come below the heatmaps, so that nothing moves under the pointer.
  const clicked = stacks.some(({ keys }) => keys.includes(view.layer)) ? [view.layer] : [];
  for (const chart of clickedCharts.hold(clicked, String, (key) => new Chart(key, sharedZoom))) {
    wantCurves(chart, source, askingFor(drawn));
  }
}
