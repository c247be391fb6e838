// What all charts share: the axes, zooming, and reading values with the pointer or the keyboard.
// A `Picture` supplies what lies between the axes.

/** @import { Frame, Picture, Zoom } from "./types.d.ts" */
import { Card } from "./card.js";
import { element } from "./dom.js";
import { firstFrom, linearScale, nearestIndex, tickText } from "./scales.js";
import { digitsBetween, numberText } from "./text.js";
import { changeView, view } from "./view.js";

export const RED = "#d1242f";
const KEYS_HELP = "Arrow keys read values, + and - zoom, Shift with an arrow pans, and 0 shows all.";
const LEAST_DRAG = 6;

/** The zoom that the charts of whole runs have in common. @type {Zoom} */
export const sharedZoom = { get: () => view.zoom, set: (zoom) => changeView({ zoom }) };

export class Chart extends Card {
  /** @type {Picture | undefined} */
  #picture;
  /** @type {Frame | undefined} */
  #frame;
  /** The values to which the reader has zoomed the vertical axis, if any. @type {number[]} */
  #valueZoom = [];
  /** The track and the place that are being read. @type {{ track: number, x: number } | undefined} */
  #cursor;
  /** @type {{ x: number, y: number } | undefined} */
  #dragStart;
  #canvas = element("canvas", { tabIndex: 0 });
  #box = element("div", { className: "drag", hidden: true });
  #dot = element("div", { className: "dot", hidden: true });
  #readout = element("output", { className: "readout", hidden: true });
  #resizing = new ResizeObserver(() => this.#frame && this.#frame.width !== this.body.clientWidth && this.#resized());
  #resized = () => this.draw();

  /** @param {string} title @param {Zoom} zoom */
  constructor(title, zoom) {
    super(title);
    this.zoom = zoom;
    this.node.classList.add("chart");
    this.body.append(this.#canvas, this.#box, this.#dot, this.#readout);
    this.#resizing.observe(this.body);
    this.#canvas.setAttribute("role", "application");
    this.#canvas.onpointerdown = (event) => {
      if (event.button) return;
      this.#dragStart = { x: event.offsetX, y: event.offsetY };
      this.#canvas.setPointerCapture(event.pointerId);
    };
    this.#canvas.onpointermove = (event) => this.#dragStart ? this.#drag(event) : this.#point(event);
    this.#canvas.onpointerup = (event) => this.#release(event);
    this.#canvas.onpointercancel = () => {
      this.#dragStart = undefined;
      this.#box.hidden = true;
    };
    this.#canvas.onpointerleave = (event) => event.pointerType === "mouse" && this.#read(undefined);
    this.#canvas.onblur = () => this.#read(undefined);
    this.#canvas.ondblclick = () => this.#showAll();
    this.#canvas.onkeydown = (event) => this.#press(event);
  }

  /**
   * As `want`, for a picture that is made for the chart's width in pixels.
   * @param {unknown} contents @param {(pixels: number) => Promise<Picture>} load
   */
  wantPicture(contents, load) {
    this.want([contents, this.#frame?.width], async () => {
      this.#picture = await load(this.body.clientWidth);
      this.draw();
    });
    this.#resized = () => {
      this.draw();
      this.wantPicture(contents, load);
    };
  }

  /** @override @param {string} reason */
  fail(reason) {
    this.#picture = this.#frame = undefined;
    this.#canvas.width = 0;
    this.#read(undefined);
    this.note.textContent = reason;
  }

  /** @override */
  remove() {
    super.remove();
    this.#resizing.disconnect();
  }

  draw() {
    const picture = this.#picture, { clientWidth: width, clientHeight: height } = this.body;
    const context = this.#canvas.getContext("2d");
    if (!picture || !context || !width) return;
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(this.node).fontFamily}`;

    const [from, to] = this.zoom.get().length ? this.zoom.get() : this.#extent(picture);
    const x = linearScale(from, to, picture.hasWholeSteps), y = picture.vertical(x, this.#valueZoom);
    const top = 12, bottom = height - 34, labels = y.ticks(Math.max(3, Math.floor(height / 34)));
    const textOf = picture.labelOf ?? tickText;
    const left = 14 + Math.max(20, ...labels.map((value) => context.measureText(textOf(value)).width));
    const right = width - (picture.margin ?? 16);
    /** @type {Frame} */
    const frame = this.#frame = {
      ...{ context, width, left, right, top, bottom, x, y },
      across: (value) => left + x.place(value) * (right - left),
      // A canvas drops a path whose points lie very far outside it.
      up: (value) => bottom - Math.min(Math.max(y.place(value), -100), 100) * (bottom - top),
    };

    const label = (/** @type {string} */ text, /** @type {number} */ across, /** @type {number} */ up) => {
      context.fillStyle = "#667085";
      context.fillText(text, across, up);
      context.fillStyle = "#eceff3";
    };
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    for (const value of labels) {
      label(textOf(value), left - 6, frame.up(value));
      context.fillRect(left, Math.round(frame.up(value)), right - left, 1);
    }
    context.textAlign = "center";
    for (const value of x.ticks(Math.max(3, Math.floor((right - left) / 48)))) {
      label(tickText(value), frame.across(value), bottom + 11);
      context.fillRect(Math.round(frame.across(value)), top, 1, bottom - top);
    }
    label(picture.xTitle, (left + right) / 2, bottom + 25);

    this.note.textContent = picture.paint(frame).filter(Boolean).join(" ");
    const span = (/** @type {{ low: number, high: number }} */ { low, high }) =>
      [low, high].map((value) => numberText(value, digitsBetween(low, high))).join(" to ");
    this.#canvas.setAttribute(
      "aria-label",
      `${this.title}: ${span(y)}, over ${picture.xTitle} ${span(x)}. ${KEYS_HELP}`,
    );
    this.#read(this.#cursor);
  }

  /** The first and the last place of all tracks. @param {Picture} picture */
  #extent({ tracks }) {
    const own = tracks.filter((track) => track.length);
    if (!own.length) return [0, 1];
    return [Math.min(...own.map((track) => track[0])), Math.max(...own.map((track) => track[track.length - 1]))];
  }

  /** @param {{ track: number, x: number } | undefined} cursor */
  #read(cursor) {
    const frame = this.#frame, places = cursor && this.#picture?.tracks[cursor.track];
    const reading = cursor && frame && places?.length ? this.#picture?.read(cursor.track, cursor.x, frame) : undefined;
    this.#cursor = reading && cursor;
    this.#readout.hidden = this.#dot.hidden = !reading;
    if (!reading || !frame) return;
    const across = Math.min(Math.max(frame.across(reading.x), frame.left), frame.right);
    const up = Number.isFinite(reading.y)
      ? Math.min(Math.max(frame.up(reading.y), frame.top), frame.bottom)
      : frame.top;
    Object.assign(this.#dot.style, { left: `${across}px`, top: `${up}px` });
    this.#readout.classList.toggle("left", across > frame.width / 2);
    this.#readout.replaceChildren(...reading.rows);
  }

  /** @param {PointerEvent} event */
  #point({ offsetX, offsetY }) {
    const frame = this.#frame;
    if (!frame || !this.#picture) return;
    const x = frame.x.value(Math.min(Math.max((offsetX - frame.left) / (frame.right - frame.left), 0), 1));
    this.#read({ track: this.#picture.trackAt(x, offsetY, frame), x });
  }

  /** What a drag to here would zoom: across if it is mostly so, and else the values. @param {PointerEvent} event */
  #dragged({ offsetX, offsetY }) {
    const frame = this.#frame, start = this.#dragStart;
    if (!frame || !start) return undefined;
    const isAcross = Math.abs(offsetX - start.x) >= Math.abs(offsetY - start.y) || !!this.#picture?.labelOf;
    const [least, most] = isAcross ? [frame.left, frame.right] : [frame.top, frame.bottom];
    const [from, to] = (isAcross ? [start.x, offsetX] : [start.y, offsetY])
      .map((pixel) => Math.min(Math.max(pixel, least), most)).sort((a, b) => a - b);
    return to - from < LEAST_DRAG ? undefined : { frame, isAcross, from, to };
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    const dragged = this.#dragged(event);
    this.#box.hidden = !dragged;
    if (!dragged) return;
    const { frame, isAcross, from, to } = dragged;
    const [left, right, top, bottom] = isAcross
      ? [from, to, frame.top, frame.bottom]
      : [frame.left, frame.right, from, to];
    this.#box.style.inset = `${top}px ${frame.width - right}px ${this.body.clientHeight - bottom}px ${left}px`;
  }

  /** @param {PointerEvent} event */
  #release(event) {
    const dragged = this.#dragged(event);
    this.#dragStart = undefined;
    this.#box.hidden = true;
    if (!dragged) {
      this.#point(event);
      if (this.#cursor && !event.button) this.#picture?.choose?.(this.#cursor.track);
      return;
    }
    const { frame: { x, y, left, right, top, bottom }, isAcross, from, to } = dragged;
    if (isAcross) return this.#zoomTo([from, to].map((pixel) => x.value((pixel - left) / (right - left))));
    this.#valueZoom = [to, from].map((pixel) => y.value((bottom - pixel) / (bottom - top)));
    this.draw();
  }

  /** @param {number[]} ends */
  #zoomTo([from, to]) {
    const digits = digitsBetween(from, to), zoom = [from, to].map((end) => Number(end.toPrecision(digits)));
    if (zoom[0] < zoom[1]) this.zoom.set(zoom);
    this.draw();
  }

  #showAll() {
    this.#valueZoom = [];
    this.zoom.set([]);
    this.draw();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const picture = this.#picture, frame = this.#frame;
    if (!picture || !frame || event.ctrlKey || event.metaKey || event.altKey) return;
    const { low, high } = frame.x, { tracks } = picture, cursor = this.#cursor;
    const track = cursor?.track ?? tracks.findIndex((places) => places.length), places = tracks[track];
    const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key], up = { ArrowDown: -1, ArrowUp: 1 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.key === "0" || event.key === "Escape") this.#showAll();
    else if (!places) return;
    else if (factor) {
      const middle = Math.min(Math.max(cursor?.x ?? low / 2 + high / 2, low), high);
      this.#zoomTo([low, high].map((end) => middle + (end - middle) * factor));
    } else if (across && event.shiftKey) this.#zoomTo([low, high].map((end) => end + across * (high - low) / 4));
    else if (across || event.key === "Home" || event.key === "End") {
      const first = Math.min(firstFrom(places, low), places.length - 1), after = firstFrom(places, high);
      const last = Math.max(first, places[after] === high ? after : after - 1);
      const at = event.key === "End" ? last : across && cursor ? nearestIndex(places, cursor.x) + across : first;
      this.#read({ track, x: places[Math.min(Math.max(at, first), last)] });
    } else if (up) {
      const drawn = [...tracks.keys()].filter((each) => tracks[each].length);
      const next = drawn[(drawn.indexOf(track) + (cursor ? up : 0) + drawn.length) % drawn.length];
      this.#read({ track: next, x: cursor?.x ?? Math.max(low, places[0]) });
    } else if (event.key === "Enter" && cursor) picture.choose?.(track);
    else return;
    event.preventDefault();
  }
}
