// One run in detail: its probes, experts, samples, events and recipe.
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
  const tickvals = steps.length > (across === "step" ? 4 : 16) ? undefined : steps;
  const xaxis = { title: { text: across, standoff: 4 }, showgrid: false, exponentformat: "SI", tickvals };
  draw(card(grid, title), [trace], { height: 185 + 3 * rows.length, xaxis, yaxis: { showgrid: false } });
}

// A bin is a float's sign, exponent and two mantissa bits. The axis counts octaves up from 2^SMALLEST, on either side.
const [SMALLEST, GAP] = [-14, 0.5];
const sizePlace = (size) => GAP + Math.log2(size) - SMALLEST;
const binEdge = (size) => sizePlace(2 ** (Math.floor(size / 4) - 127) * (1 + (size % 4) / 4));

function bars({ bins, densities }) {
  const edges = bins.map((bin) => [binEdge(bin % 1024), binEdge((bin % 1024) + 1)]);
  return {
    type: "bar", y: densities, width: edges.map(([low, high]) => high - low),
    x: edges.map(([low, high], index) => ((bins[index] < 1024 ? 1 : -1) * (low + high)) / 2),
    customdata: edges.map(([low], index) => (bins[index] < 1024 ? 1 : -1) * 2 ** (low - GAP + SMALLEST)),
    hovertemplate: "from %{customdata:.3~g}: %{y:.2%} an octave<extra></extra>",
  };
}

function showHistograms(grid, frames) {
  const names = Object.keys(frames.at(-1).histograms).sort((one, other) => other.includes("*") - one.includes("*"));
  const [slider, label] = [element("input"), element("span", "note")];
  const area = card(grid, "Histogram of activations: the share of values to an octave", "wide");
  const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
  const redraw = () => {
    const histograms = frames.map((frame) => frame.histograms[names[picker.selectedIndex]] ?? { bins: [], densities: [] });
    const all = histograms.map(bars);
    const reach = Math.max(sizePlace(1), ...all.map((each) => Math.max(...each.x.map(Math.abs))));
    const top = Math.max(0.01, ...all.map((each) => Math.max(...each.y)));
    const powers = Array.from({ length: 42 }, (_, index) => index - 3).filter((power) => power % Math.ceil(reach / 30) === 0);
    const ticks = [0, ...powers.flatMap((power) => [Number(`1e${power}`), -Number(`1e${power}`)])];
    label.textContent = `step ${frames[slider.value].step.toLocaleString("en")}`;
    const trace = (index, color) => {
      const { near_zero: small, non_finite: broken } = histograms[index];
      const apart = [small && `${percent(small)} within 6e-5 of zero`, broken && `${percent(broken)} not finite`].filter(Boolean);
      return { ...all[index], name: [`step ${frames[index].step}`, ...apart].join(", "), marker: { color, line: { width: 0 } } };
    };
    const first = Number(slider.value) ? [trace(0, "#d5d9e0")] : [];
    draw(area, [...first, { ...trace(slider.value, COLOURS[0]), opacity: 0.7 }], {
      height: 240, barmode: "overlay", showlegend: true,
      xaxis: {
        range: [-reach - 0.5, reach + 0.5],
        tickvals: ticks.map((tick) => tick && Math.sign(tick) * sizePlace(Math.abs(tick))),
        ticktext: ticks.map((tick) => (Math.abs(tick) > 1000 ? tick.toExponential(0).replace("+", "") : String(tick))),
      },
      yaxis: { range: [0, 1.05 * top], tickformat: ".1~%" },
    });
  };
  const picker = menu(names, redraw);
  Object.assign(slider, { type: "range", min: 0, max: frames.length - 1, value: frames.length - 1, oninput: redraw });
  area.after(element("div", "bar top", picker, slider, label));
  redraw();
}

function experiment(run) {
  const row = ([label, text]) => element("p", label === "Choices" ? "choices" : "", element("b", "", `${label}  `), text);
  return element("div", "card", ...Object.entries(run.experiment).map(row));
}

function showDetails(parent, run) {
  parent.replaceChildren(...(several ? [element("p", "", run.state.words), experiment(run)] : []));
  const section = (title) => {
    parent.append(heading(title), element("div", "grid"));
    return parent.lastChild;
  };
  const inside = section("Inside the model");
  if (run.probes.frames.length) showHistograms(inside, run.probes.frames);
  run.probes.maps.forEach((map) => showHeatMap(inside, map));
  const steady = run.probes.steady.map(([title, value]) => `${title}: ${value}`);
  if (steady.length) inside.append(element("p", "note wide", `Within a tenth over all layers and steps. ${steady.join(". ")}.`));
  if (!run.probes.maps.length && !run.probes.frames.length && !steady.length) inside.append(element("p", "note wide", "No probes yet: see probes.every."));
  if (run.experts.length) {
    const experts = section("Experts");
    run.experts.forEach((map) => showHeatMap(experts, map));
  }
  if (run.samples.length) {
    const samples = section("Samples");
    for (const [step, text] of run.samples) card(samples, `Step ${step.toLocaleString("en")}`, "wide").append(element("pre", "", text));
  }
  for (const { step, rows } of run.rollouts) {
    const cells = rows.map(([prompt, text, reward]) => [element("pre", "", prompt), element("pre", "", text), `${reward}`]);
    section(`The best and the worst samples of step ${step}`).append(element("div", "card wide scroll", table(["prompt", "sample", "reward"], cells)));
  }
  section("Events").append(element("div", "card wide scroll", table(["step", "time", "event", ""], run.events)));
  const setup = section("Recipe and environment");
  for (const [title, text] of [["Resolved recipe", run.recipe], ["Environment", run.environment]]) {
    setup.append(element("details", "card wide", element("summary", "", title), element("pre", "", text)));
  }
}
