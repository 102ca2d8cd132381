// The curves of one run or of several. Runs that differ only in their seeds share a colour, and make a band.
const { runs, bands } = data;
const several = runs.length > 1;
const AXES = { step: "steps", tokens: "tokens", flops: "FLOPs", time: "seconds in steps" };
const MARKS = {
  restart: ["#667085", "triangle-right"], skip: ["#e0a11a", "line-ns-open"], rollback: ["#d92d20", "x"], fork: ["#7a54c7", "diamond"],
};
const view = { axis: "step", log: false, bands: true };
const bandOf = (run) => bands.findIndex((band) => band.runs.includes(runs.indexOf(run)));

const line = (series, name, look, more = {}) =>
  ({ x: series[view.axis], y: series.y, name: escaped(name), mode: "lines", line: { width: 1.3, ...look }, showlegend: false, ...more });

// The area between the lowest and the highest seed, as one outline for each stretch that has no gap.
function area(series, color, more) {
  const stretches = [[]];
  series.y.forEach((value, index) => (value === null ? stretches.push([]) : stretches.at(-1).push(index)));
  const outline = (there, back) =>
    stretches.flatMap((each) => [...each.map((index) => there[index]), ...[...each].reverse().map((index) => back[index]), null]);
  const [x, y] = [outline(series[view.axis], series[view.axis]), outline(series.low, series.high)];
  return { x, y, mode: "none", fill: "toself", fillcolor: `${color}2e`, hoverinfo: "skip", showlegend: false, ...more };
}

// What a fork's ancestors did before it, up to its own first point. Of one that is on the page, only the link is drawn.
function ancestry(run, kind, key, look, more) {
  const pieces = run.ancestors.map((each) => ({ ...each, series: each[kind][key] })).filter((each) => each.series?.y.length);
  return pieces.flatMap(({ name, shown, series }, index) => {
    const next = pieces[index + 1]?.series ?? run[kind][key];
    const joined = (part) => [...series[part].slice(shown ? -1 : 0), ...(next?.[part].slice(0, 1) ?? [])];
    const style = { ...more, opacity: shown ? 0.8 : 0.35, ...(shown ? { mode: "lines", hoverinfo: "skip" } : {}) };
    return line({ [view.axis]: joined(view.axis), y: joined("y") }, `${name}, before the fork`, look, style);
  });
}

// Restarts, skips, rollbacks and forks stand along the top of a chart, on an axis of their own.
function marks(run) {
  const forks = run.ancestors.length ? { fork: { [view.axis]: run.ancestors.map((each) => each.fork[view.axis][0]) } } : {};
  return Object.entries({ ...run.marks, ...forks }).map(([label, places]) => ({
    x: places[view.axis], y: places[view.axis].map(() => 0.97), yaxis: "y2", mode: "markers", hoverinfo: "x+name",
    name: escaped(several ? `${run.name}: ${label}` : label), showlegend: !several, legendgroup: several ? `${bandOf(run)}` : label,
    marker: { color: several ? colour(bandOf(run)) : MARKS[label][0], symbol: MARKS[label][1], size: 9 },
  }));
}

const styleOf = (kind) => (kind === "evaluations" ? { mode: "lines+markers", marker: { size: 5 } } : {});

// One measure of a lone run, under its own name.
function alone(kind, key, name, color) {
  const [[run], more] = [runs, { ...styleOf(kind), legendgroup: name }];
  const own = run[kind][key] ? [line(run[kind][key], name, { color }, { ...more, opacity: 0.85 })] : [];
  const traces = [...ancestry(run, kind, key, { color }, more), ...own];
  return traces.map((trace, index) => (index === traces.length - 1 ? { ...trace, name: escaped(name), showlegend: true } : trace));
}

// One measure of every run, with one legend entry for each band.
function overlaid(kind, key) {
  return bands.flatMap((band, index) => {
    const [look, more] = [{ color: colour(index), dash: dash(index) }, { ...styleOf(kind), legendgroup: `${index}` }];
    const members = band.runs.map((each) => runs[each]).filter((run) => run[kind][key]);
    const drawn = view.bands && band[kind]?.[key]
      ? [area(band[kind][key], look.color, { legendgroup: more.legendgroup }), line(band[kind][key], band.name, look, more)]
      : members.map((run) => line(run[kind][key], run.name, look, { ...more, opacity: 0.85 }));
    const entry = line({ [view.axis]: [null], y: [null] }, band.name, { ...look, width: 2.5 }, { legendgroup: `${index}`, showlegend: true });
    const past = members.slice(0, view.bands ? 1 : undefined).flatMap((run) => ancestry(run, kind, key, look, more));
    return members.length ? [...past, ...drawn, entry] : [];
  });
}

const abandoned = () => runs.flatMap((run) => run.abandoned.map((series, attempt) =>
  line(series, several ? `${run.name}: abandoned` : "abandoned", { color: several ? colour(bandOf(run)) : "#d92d20" },
    { opacity: several ? 0.25 : 0.45, showlegend: !several && !attempt, legendgroup: several ? `${bandOf(run)}` : "abandoned" })));

function charts() {
  const names = (kind) => [...new Set(runs.flatMap((run) => [run, ...run.ancestors]).flatMap((run) => Object.keys(run[kind])))];
  const one = (kind, key) => () => (several ? overlaid(kind, key) : alone(kind, key, key, colour(0)));
  const validation = names("evaluations").filter((label) => label.startsWith("validation ("));
  const sources = names("sources");
  const losses = several
    ? [
        { title: "Training loss", traces: () => [...abandoned(), ...overlaid("curves", "loss")], height: 380 },
        ...validation.map((label) => ({ title: `Loss, ${label}`, traces: one("evaluations", label), height: 300 })),
        ...sources.map((name) => ({ title: `Training loss on ${name}`, traces: one("sources", name) })),
      ]
    : [
        {
          title: "Loss", height: 380,
          traces: () => [...abandoned(), ...alone("curves", "loss", "training", colour(0)),
            ...validation.flatMap((label, index) => alone("evaluations", label, label, colour(index + 1)))],
        },
        ...(sources.length ? [{
          title: "Training loss on each source", height: 280,
          traces: () => sources.flatMap((name, index) => alone("sources", name, name, colour(index))),
        }] : []),
      ];
  return [
    ...losses,
    ...names("logged").map((key) => ({ title: key, traces: one("logged", key), yaxis: {} })),
    { title: "Learning rate", traces: one("curves", "lr"), yaxis: { rangemode: "tozero", tickformat: ".2~g" } },
    { title: "Gradient norm, before clipping", traces: one("curves", "grad_norm"), yaxis: { type: "log", tickformat: "~g" } },
    { title: "Tokens a second", traces: one("curves", "tokens_per_second"), yaxis: { rangemode: "tozero", exponentformat: "SI" } },
    ...names("evaluations").filter((label) => !validation.includes(label)).map((label) => ({ title: label, traces: one("evaluations", label) })),
  ];
}

function showCurves() {
  const [grid, all] = [element("div", "grid"), charts()];
  const redraw = () => all.forEach(({ place, title, traces, height, yaxis }) => {
    const drawn = [...traces(), ...runs.flatMap(marks)];
    const range = several && !yaxis && !view.log ? rangeOfTheCalm(drawn) : undefined;
    place.previousSibling.textContent = range ? `${title}, with the top cut off` : title;
    draw(place, drawn, {
      height: height ?? 200,
      showlegend: Boolean(height),
      xaxis: { title: { text: AXES[view.axis] }, type: view.log ? "log" : "linear", exponentformat: view.axis === "flops" ? "power" : "SI" },
      yaxis: withTicks(yaxis ?? { type: view.log ? "log" : "linear", range }, drawn),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    });
  });
  const control = (labels, set) => choice(labels, (index) => (set(index), redraw()));
  const seeds = bands.length < runs.length ? [control(["bands of seeds", "each run"], (index) => (view.bands = !index))] : [];
  const axis = control(["steps", "tokens", "FLOPs", "time"], (index) => (view.axis = Object.keys(AXES)[index]));
  main.append(heading("Training", ...seeds, axis, control(["linear", "log"], (index) => (view.log = index === 1))), grid);
  for (const chart of all) chart.place = card(grid, chart.title, chart.height ? "wide" : "");
  redraw();
}

// One band that has diverged would flatten all the others.
function rangeOfTheCalm(traces) {
  const values = (some) => some.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y).filter((value) => value !== null);
  const ofBands = bands.map((_, index) => values(traces.filter((trace) => trace.legendgroup === `${index}`))).filter((each) => each.length);
  const tops = ofBands.map((each) => each.reduce((a, b) => Math.max(a, b))).sort((one, other) => one - other);
  const calm = tops.filter((top) => top <= 3 * tops[Math.floor((tops.length - 1) / 2)]);
  if (!calm.length || calm.length === tops.length) return undefined;
  const [low, high] = [ofBands.flat().reduce((a, b) => Math.min(a, b)), calm.at(-1)];
  return [low - 0.05 * (high - low), high + 0.15 * (high - low)];
}

// A log axis gets ticks at 1, 2 and 5 only where there is room for them, and they would not be too few.
function withTicks(axis, traces) {
  if (axis.type !== "log") return axis;
  const values = traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y).filter((value) => value > 0);
  const ratio = values.reduce((a, b) => Math.max(a, b), 0) / values.reduce((a, b) => Math.min(a, b), Infinity);
  return { ...axis, tickformat: "~g", ...(ratio > 8 && ratio < 1000 ? { dtick: "D2" } : {}) };
}
