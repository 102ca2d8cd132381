const { runs } = data;
const several = runs.length > 1;
const AXES = { step: "steps", tokens: "tokens", flops: "FLOPs", time: "seconds in steps" };
const MARKS = { restart: ["#667085", "triangle-right"], skip: ["#e0a11a", "line-ns-open"], rollback: ["#d92d20", "x"] };
const view = { axis: "step", log: false };
const colour = (index) => COLOURS[index % COLOURS.length];
// When the colours run out, they come round again with another dash.
const dashOf = (name) => ["solid", "dash", "dot"][Math.floor(runs.findIndex((run) => run.name === name) / COLOURS.length) % 3];
const mood = (run) => element("span", `mood ${run.state.mood}`, run.state.mood);

function showState() {
  document.title = `${several ? `${runs.length} runs` : runs[0].name} · Ostro`;
  if (!several) {
    const [run] = runs;
    main.append(element("div", "bar top", element("h1", "", run.name), mood(run)), element("p", "", run.state.words));
    main.append(element("div", "figures", ...run.figures.map((each) => figure(...each))));
    return;
  }
  const labels = [...new Set(runs.flatMap((run) => run.figures.map(([label]) => label)))];
  const rows = runs.map((run, index) => {
    const [name, state] = [element("b", "", run.name), mood(run)];
    [name.style.color, state.title] = [colour(index), run.state.words];
    return [name, state, ...labels.map((label) => run.figures.find(([each]) => each === label)?.[1] ?? "")];
  });
  main.append(element("h1", "", `${runs.length} runs`), element("div", "figures", element("div", "card", table(["run", "", ...labels], rows))));
  for (const run of runs.filter((each) => each.state.mood !== "Finished")) main.append(element("p", "", `${run.name}: ${run.state.words}`));
  const byKey = [["", ...runs.map((run) => run.name)], ...data.differences];
  // The longer side of the table runs down the page.
  const [header, ...body] = byKey.length > runs.length ? byKey : byKey[0].map((_, column) => byKey.map((row) => row[column]));
  main.append(heading("Where the recipes differ"), element("div", "card scroll", data.differences.length ? table(header, body) : "Nowhere."));
}

function line(series, name, color, more = {}) {
  return { x: series[view.axis], y: series.y, name: escaped(name), mode: "lines", line: { color, width: 1.3, dash: dashOf(name) }, ...more };
}

// Restarts, skips and rollbacks stand along the top of a chart, on an axis of their own.
function marks(run, index) {
  return Object.entries(run.marks).map(([label, places]) => ({
    x: places[view.axis], y: places[view.axis].map(() => 0.97), yaxis: "y2", mode: "markers", hoverinfo: "x+name",
    name: escaped(several ? `${run.name}: ${label}` : label), showlegend: !several, legendgroup: several ? index : label,
    marker: { color: several ? colour(index) : MARKS[label][0], symbol: MARKS[label][1], size: 9 },
  }));
}

function lossTraces(run, index) {
  const grouped = several ? { legendgroup: index } : {};
  const abandoned = run.abandoned.map((series, attempt) =>
    line(series, "abandoned", several ? colour(index) : "#d92d20", { opacity: 0.45, showlegend: !several && !attempt, ...grouped }));
  const validation = Object.entries(run.evaluations).filter(([label]) => label.startsWith("validation")).map(([label, series], set) =>
    line(series, several ? run.name : label, colour(several ? index : set + 1), { mode: "lines+markers", marker: { size: 6 }, ...grouped }));
  const alone = !several || !validation.length;
  const training = line(run.curves.loss, several ? run.name : "training", colour(index), { opacity: several ? 0.3 : 0.8, showlegend: alone, ...grouped });
  return [...abandoned, training, ...validation];
}

function showCurves() {
  const grid = element("div", "grid");
  const evaluations = [...new Set(runs.flatMap((run) => Object.keys(run.evaluations)))];
  const curve = (key) => (run, index) => [line(run.curves[key], run.name, colour(index))];
  const evaluation = (label) => (run, index) =>
    label in run.evaluations ? [line(run.evaluations[label], run.name, colour(index), { mode: "lines+markers" })] : [];
  const charts = [
    { title: "Loss", traces: lossTraces, wide: true },
    { title: "Learning rate", traces: curve("lr"), yaxis: { rangemode: "tozero", tickformat: ".2~g" } },
    { title: "Gradient norm, before clipping", traces: curve("grad_norm"), yaxis: { type: "log", dtick: "D2", tickformat: "~g" } },
    { title: "Tokens a second", traces: curve("tokens_per_second"), yaxis: { rangemode: "tozero", exponentformat: "SI" } },
    ...evaluations.filter((label) => several || !label.startsWith("validation")).map((label) => ({ title: label, traces: evaluation(label) })),
  ];
  const redraw = () => charts.forEach(({ area, traces, wide, yaxis }) =>
    draw(area, runs.flatMap((run, index) => [...traces(run, index), ...marks(run, index)]), {
      height: wide ? 380 : 200,
      showlegend: Boolean(wide),
      xaxis: { title: { text: AXES[view.axis] }, type: view.log ? "log" : "linear", exponentformat: view.axis === "flops" ? "power" : "SI" },
      yaxis: yaxis ?? { type: view.log ? "log" : "linear" },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    }));
  const axis = choice(["steps", "tokens", "FLOPs", "time"], (index) => ((view.axis = Object.keys(AXES)[index]), redraw()));
  main.append(heading("Training", axis, choice(["linear", "log"], (index) => ((view.log = index === 1), redraw()))), grid);
  for (const chart of charts) chart.area = card(grid, chart.title, chart.wide ? "wide" : "");
  redraw();
}

function showHeatMap(grid, { title, rows, steps, values, across = "step" }) {
  const known = values.flat().filter((value) => value !== null);
  const positive = known.filter((value) => value > 0);
  const [low, high] = [Math.min(...positive), Math.max(...positive)];
  const log = positive.length > 0.9 * known.length && high / low > 30;
  const decades = Array.from({ length: 80 }, (_, index) => index - 45);
  const ticks = decades.flatMap((power) => (high / low > 1000 ? [`1e${power}`] : [`1e${power}`, `3e${power}`]));
  const trace = {
    type: "heatmap", x: steps, y: rows.map(escaped), customdata: values, colorscale: "Viridis",
    z: log ? values.map((row) => row.map((value) => (value > 0 ? Math.log10(value) : null))) : values,
    hovertemplate: `%{y}, ${across} %{x}: %{customdata}<extra></extra>`,
    colorbar: { thickness: 8, outlinewidth: 0, ...(log ? { tickvals: ticks.map(Math.log10), ticktext: ticks } : { exponentformat: "e" }) },
    ...(known.some(Boolean) ? {} : { zmin: 0, zmax: 1 }),
  };
  draw(card(grid, title), [trace], { height: 170 + 3 * rows.length, xaxis: { showgrid: false, exponentformat: "SI", tickvals: steps.length > 4 ? undefined : steps }, yaxis: { showgrid: false } });
}

// A bin is a float's sign, exponent and two mantissa bits. Sizes under FLOOR share the middle of the axis.
const FLOOR = 4 * (127 - 14);
const binPlace = (bin) => (bin < 1024 ? 1 : -1) * Math.max(0, Math.min(bin % 1024, 4 * (127 + 17)) - FLOOR);

function shares({ bins, counts }) {
  const total = counts.reduce((sum, count) => sum + count, 0);
  const byPlace = new Map();
  bins.forEach((bin, index) => byPlace.set(binPlace(bin), (byPlace.get(binPlace(bin)) ?? 0) + counts[index] / total));
  return { x: [...byPlace.keys()], y: [...byPlace.values()] };
}

function showHistograms(grid, frames) {
  const names = Object.keys(frames.at(-1).histograms).sort((one, other) => other.includes("*") - one.includes("*"));
  const [slider, label] = [element("input"), element("span", "note")];
  const area = card(grid, "Histogram of activations (share of values, four bins to a doubling)", "wide");
  const ticks = [-1000, -100, -10, -1, -0.1, -0.01, -0.001, 0, 0.001, 0.01, 0.1, 1, 10, 100, 1000];
  const place = (value) => value && Math.sign(value) * (4 * (Math.log2(Math.abs(value)) + 127) - FLOOR);
  const redraw = () => {
    const all = frames.map((frame) => shares(frame.histograms[names[picker.selectedIndex]] ?? { bins: [], counts: [] }));
    const [reach, top] = [Math.max(...all.flatMap((each) => each.x.map(Math.abs))), Math.max(...all.flatMap((each) => each.y))];
    label.textContent = `step ${frames[slider.value].step.toLocaleString("en")}`;
    const bars = (index, color) => ({ ...all[index], type: "bar", name: `step ${frames[index].step}`, marker: { color } });
    draw(area, [bars(0, "#d5d9e0"), { ...bars(slider.value, COLOURS[0]), opacity: 0.75 }], {
      height: 240, barmode: "overlay", bargap: 0.1, showlegend: true,
      xaxis: { range: [-reach - 1, reach + 1], tickvals: ticks.map(place), ticktext: ticks.map(String) },
      yaxis: { range: [0, 1.05 * top], tickformat: ".1~%" },
    });
  };
  const picker = menu(names, redraw);
  Object.assign(slider, { type: "range", min: 0, max: frames.length - 1, value: frames.length - 1, oninput: redraw });
  area.after(element("div", "bar top", picker, slider, label));
  redraw();
}

function showDetails(parent, run) {
  parent.replaceChildren();
  const section = (title) => {
    parent.append(heading(title), element("div", "grid"));
    return parent.lastChild;
  };
  const inside = section("Inside the model");
  if (run.inside.frames.length) showHistograms(inside, run.inside.frames);
  run.inside.maps.forEach((map) => showHeatMap(inside, map));
  if (!run.inside.maps.length && !run.inside.frames.length) inside.append(element("p", "note wide", "No probes yet: see probes.every."));
  if (run.experts.length) {
    const experts = section("Experts");
    run.experts.forEach((map) => showHeatMap(experts, map));
  }
  if (run.samples.length) {
    const samples = section("Samples");
    for (const [step, text] of run.samples) card(samples, `Step ${step.toLocaleString("en")}`, "wide").append(element("pre", "", text));
  }
  section("Events").append(element("div", "card wide scroll", table(["step", "time", "event", ""], run.events)));
  const setup = section("Recipe and environment");
  for (const [title, text] of [["Resolved recipe", run.recipe], ["Environment", run.environment]]) {
    setup.append(element("details", "card wide", element("summary", "", title), element("pre", "", text)));
  }
}

showState();
showCurves();
const details = element("div");
if (several) main.append(heading("One run in detail", menu(runs.map((run) => run.name), (index) => showDetails(details, runs[index]))));
main.append(details);
showDetails(details, runs[0]);
document.body.dataset.ready = "true";
