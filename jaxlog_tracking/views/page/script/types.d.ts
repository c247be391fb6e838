// The questions that the page asks its source, their answers, and the types that several modules share.

/** Each question's fields and its answer. `answers.py` has a method of the same name. Runs are named by their ids. */
export interface Questions {
  /** `null` if nothing has changed since this version. */
  catalog: [{ version: string }, Catalog | null];
  /** The runs that meet these texts of `--where`. */
  matching: [{ conditions: string[] }, number[]];
  /** By key, and then by group. */
  cells: [{ groups: number[][]; keys: string[]; stat: string }, (Cell | null)[][]];
  /** By key. `x` is empty for the step, and `zoom` for all of it. */
  curves: [{ groups: number[][]; keys: string[]; x: string; zoom: number[]; smooth: number; pixels: number }, Curves[]];
  /** Names and texts, under headings. */
  details: [{ run: number }, Record<string, [string, string][]>];
  diagnosis: [{ run: number }, Diagnosis];
  incident: [{ run: number; index: number }, Around];
  /** The steps of a media key that can be shown, of `total`. A step's mark changes with its value. */
  steps: [{ run: number; key: string }, { steps: number[]; marks: unknown[]; total: number }];
  medium: [{ run: number; key: string; step: number }, Medium];
  histograms: [{ run: number; key: string; zoom: number[] }, Histograms];
}

export type Source = <Name extends keyof Questions>(
  name: Name,
  question: Questions[Name][0],
) => Promise<Questions[Name][1]>;

export interface Catalog {
  version: string;
  /** When a report was written. */
  written: string | null;
  notices: string[];
  runs: Run[];
  /** `labels` and `texts` are by the number of a value. A text is `null` for the runs that lack the field. */
  fields: {
    index: number;
    name: string;
    isConfig: boolean;
    isSetting: boolean;
    labels: string[];
    texts: (string | null)[];
  }[];
  keys: string[];
  /** Each set of keys that some run has, as indices into `keys`. */
  keySets: number[][];
  stacks: { title: string; layers: number[]; keys: string[] }[];
  media: { key: string; type: string; runs: number[] }[];
  axes: string[];
  stats: string[];
  estimator: { center: string; band: string; text: string };
  colours: string[];
  start: Partial<View>;
}

export interface Run {
  id: number;
  version: number;
  name: string;
  status: string | null;
  silentMinutes: number;
  step: number | null;
  incidents: number;
  tags: string[];
  parent: string;
  /** The names of its folder and of its parent's. */
  folder: string;
  parentFolder: string | null;
  /** An index into the catalog's `keySets`. */
  keySet: number;
  /** For each of the catalog's fields, the number of its value. The numbers are in the order of the values. */
  values: number[];
}

/** As `analysis.listing.Cell`. `values` are the centre and the two edges of the band. */
export interface Cell {
  values: Float64Array;
  count: number;
  diverged: string[];
  unfinished: string[];
  isSound: boolean;
}

/** One key of a run or a group. All arrays but `bad` have a value at each `x`. */
export interface Line {
  x: Float64Array;
  y: Float64Array;
  /** The usual distance between rows, and that within which only the least and the greatest value were kept. */
  spacing: number;
  stretch?: number;
  /** A single run's values before they were smoothed. */
  raw?: Float64Array;
  /** A group's band, and how many runs it takes in. */
  low?: Float64Array;
  high?: Float64Array;
  runs?: Float64Array;
  /** Where one of a group's runs stops being finite. */
  bad?: Float64Array;
  leftOut?: string[];
  unfinished?: string[];
  branches?: number[];
  incident?: number;
}

export interface Curves {
  /** By group. */
  lines: (Line | null)[];
  notes: string[];
  xTitle: string;
  hasWholeSteps: boolean;
  /** How many digits are right, if the values were rounded. */
  digits?: number | null;
}

export interface Histograms {
  x: Float64Array;
  spacing: number;
  edges: Float64Array;
  /** By step, and then by bin. */
  shares: Float64Array;
  zeros: Float64Array;
  nonfinite: Float64Array;
  isLog: boolean;
  notes: string[];
}

export type Medium =
  & { note?: string }
  & (
    | { type: "image" | "video" | "audio"; source: string }
    | { type: "text"; text: string }
    | { type: "table"; columns: string[]; rows: string[][] }
    | { type: "absent" }
  );

export interface Diagnosis {
  lines: string[];
  isTroubled: boolean;
  incidents: Incident[];
  /** The index of the incident that is nearest to the first finding. */
  rootCause: number;
}

export interface Incident {
  kind: string;
  step: number;
  text: string;
  firstKeys: string[];
}

/** The single steps around an incident, with a line for each key. The first `affected` keys went bad in it. */
export interface Around {
  keys: string[];
  lines: Line[];
  affected: number;
  xTitle: string;
  context: [string, string][];
  notes: string[];
}

/** What a report holds of one key. The records are by the id of a run, or by the ids of a group with commas. */
export interface ReportKey {
  runs: Record<number, ReportSeries>;
  /** If the rows were thinned, the steps around which every run has kept its rows. */
  sample: Float64Array | null;
  digits: number | null;
  /** By the name of a reading: the value and, if any run is a fork, the step at which that was settled. */
  values: Record<string, Record<number, Float64Array>>;
  /** What `analysis` gave for the groups that the report opens with, where the script could not give the same. */
  groups: Record<string, Line | null>;
  cells?: Record<string, Record<string, Cell | null>>;
}

export interface ReportSeries {
  /** The distances between the steps, which compress better than the steps. */
  gaps: Float64Array;
  y: Float64Array;
  rows: number;
  spacing: number;
  stretch: number;
  /** The last, the least and the greatest value, and the size of the first that is finite and not zero. */
  extremes: Float64Array;
}

export interface ReportRuns {
  runs: Record<number, {
    /** Each value as JSON. */
    config: Record<string, string>;
    gaps: Float64Array;
    stepTitle: string;
    /** The keys that tell whether the whole run diverged. */
    telling: string[];
    hasFailedAtNaN: boolean;
    branch: number | null;
    /** For other runs, the step up to which they have the same rows. */
    shared: Record<number, number>;
  }>;
  /** For 95% intervals: Student's quantile by degrees of freedom, or else by count, the rank of a median's edge. */
  quantiles: Float64Array;
}

/** A run as the report's source works with it. */
export type Member = Run & ReportRuns["runs"][number];

export interface View {
  keys: string;
  runs: string;
  unticked: string[];
  group: string[];
  x: string;
  zoom: number[];
  smooth: number;
  log: boolean;
  outliers: boolean;
  columns: string[];
  stat: string;
  sort: string;
  descending: boolean;
  /** The label of the line whose heatmaps are shown, and the key of the layer that was clicked. */
  layersOf: string;
  layer: string;
}

/** A run or a group: a row of the table, and a line in each chart if any of its runs is ticked. */
export interface Group {
  label: string;
  colour: string;
  runs: Run[];
  ticked: Run[];
}

export interface Scene {
  /** Those that a chosen run has. */
  keys: string[];
  source: Source;
  catalog: Catalog;
  isGrouped: boolean;
  groupedBy: Catalog["fields"];
  groups: Group[];
  drawn: Group[];
  /** Why the Runs box cannot be applied. */
  error: string;
}

export interface Scale {
  low: number;
  high: number;
  /** Of a mirrored logarithmic scale, the size below which it is linear. */
  linearWithin?: number;
  place(value: number): number;
  value(place: number): number;
  ticks(count: number): number[];
}

/** The two ends of a chart's x axis, or nothing for all of it. */
export interface Zoom {
  get(): number[];
  set(zoom: number[]): void;
}

/** The area between a chart's axes, in pixels, and the pixels of values. */
export interface Frame {
  context: CanvasRenderingContext2D;
  width: number;
  left: number;
  right: number;
  top: number;
  bottom: number;
  x: Scale;
  y: Scale;
  across(value: number): number;
  up(value: number): number;
}

/** What a chart shows. A track is a line or a row of cells, along which the reader moves. */
export interface Picture {
  xTitle: string;
  hasWholeSteps: boolean;
  /** The pixels that it needs on its right. */
  margin?: number;
  /** The places of each track's points. */
  tracks: ArrayLike<number>[];
  vertical(x: Scale, zoom: number[]): Scale;
  /** For a vertical axis of names, which cannot be zoomed. */
  labelOf?(value: number): string;
  /** Returns the sentences to put below the chart. */
  paint(frame: Frame): string[];
  trackAt(x: number, height: number, frame: Frame): number;
  read(track: number, x: number, frame: Frame): { x: number; y: number; rows: Node[] } | undefined;
  choose?(track: number): void;
}
