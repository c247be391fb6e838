// The view: all that the reader has chosen. It is kept in the address, so a reload or a link shows the same.

/** @import { View } from "./types.d.ts" */

/** @type {View} */
const start = {
  keys: "",
  runs: "",
  unticked: [],
  group: [],
  x: "",
  zoom: [],
  smooth: 0,
  log: false,
  outliers: true,
  columns: [],
  stat: "",
  sort: "",
  descending: false,
  layersOf: "",
  layer: "",
};

/** @type {View} */
export const view = { ...start };

let onChange = () => {};

/** @param {() => void} listener */
export function watchView(listener) {
  onChange = listener;
  addEventListener("hashchange", () => {
    readAddress();
    onChange();
  });
}

/** Set the view of an address that says nothing. Its columns change as a live run logs new keys. @param {Partial<View>} first */
export function setStart(first) {
  Object.assign(start, first);
  readAddress();
}

/** @param {Partial<View>} changes */
export function changeView(changes = {}) {
  Object.assign(view, changes);
  const address = new URLSearchParams();
  for (const [name, usual] of Object.entries(start)) {
    const value = Reflect.get(view, name), text = JSON.stringify(value);
    if (text !== JSON.stringify(usual)) address.set(name, typeof value === "string" ? value : text);
  }
  history.replaceState(null, "", `#${address}`);
  onChange();
}

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const [name, usual] of Object.entries(start)) {
    const text = address.get(name);
    let value = usual;
    try {
      if (text !== null) value = typeof usual === "string" ? text : JSON.parse(text);
    } catch { /* A link that was cut short still shows the rest. */ }
    Reflect.set(view, name, value?.constructor === usual.constructor ? value : usual);
  }
}
