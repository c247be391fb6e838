// The table of runs or groups, and the dialog with all that is known of one.

/** @import { Cell, Group, Run, Scene } from "./types.d.ts" */
import { bindTick } from "./controls.js";
import { showDiagnosisOf } from "./diagnosis.js";
import { busy, button, definitions, element, named, offer, Pager, part, Shelf, swatch } from "./dom.js";
import { membersOf, versionOf } from "./scene.js";
import { counted, globTest, listed, numberText } from "./text.js";
import { changeView, view } from "./view.js";

/**
 * What a cell shows, and how it sorts: by `tier`, which is lowest for the best founded, and then by `rank`.
 * @typedef {{ text: string, mark?: string, title?: string, isBad?: boolean, tier?: number, rank: number | string }} Entry
 * @typedef {{ id: string, title: string, kind: string, key?: string, entries: (Entry | undefined)[] }} Column
 */

const MOST_SUGGESTIONS = 200, NEAR_THE_END = 0.9;
const scroller = part("table", HTMLElement), statMenu = part("stat", HTMLSelectElement);
const columnBox = part("column-box", HTMLInputElement), dialog = part("details", HTMLDialogElement);
const tableHead = new Shelf(part("table-head", HTMLElement));
/** @type {Shelf<{ node: HTMLTableRowElement, box: HTMLInputElement, open: HTMLElement, cells: Shelf<{ node: Element }> }>} */
const tableBody = new Shelf(part("table-body", HTMLElement));
const rowPager = new Pager(scroller.children[0], 100, changeView);
/** @type {{ asked: string, cells: (Cell | null)[][] }} */
let lastCells = { asked: "", cells: [] };

statMenu.onchange = () => {
  scroller.scrollTop = 0;
  changeView({ stat: statMenu.value });
};

/** @param {Scene} scene */
export async function showTable(scene) {
  const { catalog, source, isGrouped } = scene, known = new Set(scene.keys);
  const keys = view.columns.filter((key) => known.has(key));
  // A row with nothing ticked still shows its numbers, dimmed.
  const groups = scene.groups.map((group) => group.ticked.length ? group : { ...group, ticked: group.runs });
  offer(statMenu, catalog.stats.map((stat) => [stat, stat]), view.stat);
  part("estimator", HTMLElement).textContent = isGrouped ? `as a group's ${catalog.estimator.text}` : "";
  offerColumns(scene.keys, keys);

  const question = { groups: membersOf(groups), keys, stat: view.stat };
  const asked = JSON.stringify([question, versionOf(groups)]);
  if (asked !== lastCells.asked) lastCells = { cells: await source("cells", question), asked };
  /** @type {Column[]} */
  const columns = [
    ...factColumns(scene, groups),
    ...keys.map((key, at) => ({
      ...{ id: `key/${key}`, title: key, kind: "number", key },
      entries: lastCells.cells[at].map((cell, row) =>
        cell ? cellEntry(cell, groups[row].ticked.length, catalog.estimator.band) : undefined
      ),
    })),
  ];
  tableHead.hold(columns, ({ id, title }) => [id, title], heading).forEach(({ node }, at) => {
    if (columns[at].id === view.sort) node.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    else node.removeAttribute("aria-sort");
  });

  const rows = rowPager.first(sortedRows(groups.length, columns.find(({ id }) => id === view.sort)));
  tableBody.hold(rows, (row) => [groups[row].label, groups[row].colour], (row) => {
    const box = element("input", { type: "checkbox", ariaLabel: `Draw ${groups[row].label}` });
    box.style.accentColor = groups[row].colour;
    const open = element("button", {}, named(groups[row].label)), node = element("tr");
    const pinned = { node: element("td", {}, element("div", { className: "pinned" }, box, open)) };
    const cells = new Shelf(node);
    cells.hold(["name"], String, () => pinned);
    return { node, box, open, cells };
  }).forEach(({ node, box, open, cells }, at) => {
    const group = scene.groups[rows[at]];
    node.classList.toggle("off", !group.ticked.length);
    bindTick(box, group);
    open.onclick = () => busy(showDetails(scene, group));
    cells.hold(columns, ({ id, entries }) => id === "name" ? id : [id, entries[rows[at]]], (column) => ({
      node: tableCell(column, column.entries[rows[at]], group),
    }));
  });
}

/** @param {string[]} all @param {string[]} shown */
function offerColumns(all, shown) {
  part("columns-count", HTMLElement).textContent = `${shown.length} of ${counted(all.length, "key")} shown`;
  const others = all.filter((key) => !shown.includes(key));
  columnBox.onfocus = columnBox.oninput = () => {
    columnBox.setCustomValidity("");
    const found = others.filter((key) => key.includes(columnBox.value)).slice(0, MOST_SUGGESTIONS);
    part("column-keys", HTMLElement).replaceChildren(...found.map((key) => new Option(key, key)));
  };
  columnBox.onchange = () => {
    const found = all.includes(columnBox.value) ? [columnBox.value] : all.filter(globTest(columnBox.value));
    if (found.length) {
      columnBox.value = "";
      changeView({ columns: [...new Set([...view.columns, ...found])] });
    } else if (columnBox.value) {
      columnBox.setCustomValidity("No key of the chosen runs matches this.");
      columnBox.reportValidity();
    }
  };
}

/** The columns that are no keys. @param {Scene} scene @param {Group[]} groups @returns {Column[]} */
function factColumns({ catalog, isGrouped, groupedBy }, groups) {
  /** @type {(id: string, kind: string, entry: (runs: Run[], row: number) => Entry | undefined, title?: string) => Column} */
  const column = (id, kind, entry, title = id) => ({
    id,
    title,
    kind,
    entries: groups.map(({ ticked }, row) => entry(ticked, row)),
  });
  const texts = (/** @type {string[]} */ all) => {
    const text = [...new Set(all)].filter(Boolean).join(", ");
    return text ? { text, rank: text } : undefined;
  };
  const fields = catalog.fields.filter(({ isConfig, index }) =>
    isConfig && groups.every(({ ticked }) => ticked.every((run) => run.values[index] === ticked[0].values[index]))
  ).filter((field) =>
    groupedBy.includes(field) || new Set(groups.map(({ ticked }) => ticked[0].values[field.index])).size > 1
  );
  const optional = [
    column("runs", "number", (runs) => isGrouped ? { text: String(runs.length), rank: runs.length } : undefined),
    ...fields.map(({ name, index, texts }) =>
      column(`config/${name}`, "field", ([{ values }]) => {
        const text = texts[values[index]];
        return text === null ? undefined : { text, rank: values[index] };
      }, name)
    ),
    column("parent", "field", (runs) => texts(runs.map((run) => run.parent))),
    column("tags", "field", (runs) => texts(runs.flatMap((run) => run.tags))),
    column("status", "", statusEntry),
    column("incidents", "number", (runs) => {
      const count = runs.reduce((sum, run) => sum + run.incidents, 0);
      return count ? { text: String(count), rank: count } : undefined;
    }),
    column("step", "number", (runs) => {
      const steps = runs.flatMap((run) => run.step ?? []), ends = [Math.min(...steps), Math.max(...steps)];
      const text = [...new Set(ends)].join(" to ");
      return steps.length ? { text, rank: ends[1], ...shortRunsMark(runs, ends[1]) } : undefined;
    }),
  ];
  const names = column(
    "name",
    "",
    (_, row) => ({ text: "", rank: isGrouped ? row : groups[row].label }),
    isGrouped ? "group" : "name",
  );
  return [names, ...optional.filter(({ entries }) => entries.some(Boolean))];
}

/**
 * As `analysis.listing` warns: a file does not say that its run was killed, and a parent may have ended where its
 * forks began.
 * @param {Run[]} runs @param {number} furthest
 */
function shortRunsMark(runs, furthest) {
  const parents = new Set(runs.map((run) => run.parentFolder));
  const names = runs.filter(({ status, folder, step }) =>
    (!status || (status === "finished" && parents.has(folder))) && step !== null && step < NEAR_THE_END * furthest
  ).map((run) => run.name);
  const title = `If these did not finish, untick them: ${listed(names, 10)}`;
  return names.length ? { mark: `${names.length} short, counted as finished`, title } : {};
}

/** @param {Run[]} runs @returns {Entry | undefined} */
function statusEntry(runs) {
  const statuses = runs.map((run) => run.status ?? "file"), kinds = [...new Set(statuses)].sort();
  const count = (/** @type {string} */ kind) => statuses.filter((own) => own === kind).length;
  const text = kinds.length > 1 ? kinds.map((kind) => `${count(kind)} ${kind}`).join(", ") : kinds[0];
  // A run that was killed stays "running", and only its silence tells.
  const minutes = Math.max(...runs.map((run) => run.silentMinutes));
  const mark = minutes ? `silent for ${minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h`}` : "";
  return text === "file" ? undefined : { text, mark, rank: text, isBad: kinds.includes("failed") };
}

/** @param {Cell} cell @param {number} size The number of runs in its row. @param {string} kind Of band. @returns {Entry} */
function cellEntry({ values: [center, low, high], count, diverged, unfinished, isSound }, size, kind) {
  const isSymmetric = kind !== "range" && kind !== "bootstrap" &&
    Math.abs(high - center - (center - low)) <= 1e-6 * (high - low);
  const band = isSymmetric
    ? ` \u00b1 ${numberText(Number((high - center).toPrecision(2)))}`
    : ` (${numberText(low)} to ${numberText(high)})`;
  const marked = Object.entries({ diverged, unfinished: size > 1 ? unfinished : [] }).filter(([, names]) =>
    names.length
  );
  const marks = marked.map(([word, names]) => size > 1 ? `${names.length} ${word}` : word);
  return {
    text: numberText(center) + (Number.isNaN(low) ? "" : band),
    mark: [...(count && count < size ? [`${count} of ${size}`] : []), ...marks].join(", "),
    title: marked.map(([word, names]) => `${word}: ${listed(names, 10)}`).join("\n"),
    isBad: !Number.isFinite(center) || diverged.length > 0,
    tier: Number.isNaN(center) ? 2 : isSound ? 0 : 1,
    rank: Number.isNaN(center) ? 0 : center,
  };
}

/** In either direction, what diverged or stops short comes after the rest. @param {number} count @param {Column} [column] */
function sortedRows(count, column) {
  const rows = [...Array(count).keys()], collator = new Intl.Collator("en", { numeric: true });
  return !column ? rows : rows.sort((first, second) => {
    const [a, b] = [first, second].map((row) => column.entries[row] ?? { tier: 3, rank: 0 });
    const order = typeof a.rank === "string" ? collator.compare(a.rank, String(b.rank)) : a.rank - Number(b.rank);
    return (a.tier ?? 0) - (b.tier ?? 0) || (view.descending ? -order : order) || 0;
  });
}

/** @param {Column} column */
function heading({ id, title, kind, key }) {
  const sort = button(title, () => {
    scroller.scrollTop = 0;
    changeView({ sort: id, descending: view.sort === id && !view.descending });
  }, "Sort");
  const drop = button(
    "\u00d7",
    () => changeView({ columns: view.columns.filter((own) => own !== key) }),
    `Remove ${title}`,
  );
  drop.className = "drop";
  return { node: element("th", { className: kind }, sort, key !== undefined && drop) };
}

/** @param {Column} column @param {Entry | undefined} entry @param {Group} group */
function tableCell({ id, kind }, entry, { runs }) {
  if (!entry) return element("td");
  const content = id === "incidents"
    ? element("button", { className: "count", onclick: () => showDiagnosisOf(runs) }, entry.text)
    : kind === "field"
    ? named(entry.text)
    : element("span", { className: entry.isBad ? "bad" : "" }, entry.text);
  return element(
    "td",
    { className: kind, title: entry.title ?? "" },
    content,
    !!entry.mark && element("small", {}, entry.mark),
  );
}

/** A run's config, origin and notes, or a group's runs. @param {Scene} scene @param {Group} group */
async function showDetails(scene, { label, colour, runs }) {
  const parts = runs.length > 1
    ? runs.map((run) => {
      const own = { label: run.name, colour, runs: [run], ticked: view.unticked.includes(run.name) ? [] : [run] };
      const box = element("input", { type: "checkbox", ariaLabel: `Draw ${run.name}` });
      bindTick(box, own);
      return element("div", {}, box, button(run.name, () => busy(showDetails(scene, own))));
    })
    : Object.entries(await scene.source("details", { run: runs[0].id })).filter(([, entries]) => entries.length)
      .flatMap(([title, entries]) => [element("h3", {}, title), definitions(entries)]);
  const title = element(
    "h3",
    {},
    element("span", {}, swatch(colour), element("bdi", {}, runs.length > 1 ? label : runs[0].name)),
  );
  dialog.replaceChildren(button("Close", () => dialog.close()), title, ...parts);
  if (!dialog.open) dialog.showModal();
}
