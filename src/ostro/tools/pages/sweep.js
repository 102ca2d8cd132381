// A sweep's verdict and tables, and its final losses against each swept key.
function sweepTraces({ values, numbers, points }, set) {
  const place = (value) => (numbers ? numbers[value] : value);
  const order = values.map((_, value) => value).sort((one, other) => place(one) - place(other));
  const mean = (losses) => losses.reduce((sum, loss) => sum + loss) / losses.length;
  return [...new Set(points.map((point) => point.line))].flatMap((name, index) => {
    const own = points.filter((point) => point.line === name);
    const [scored, failed] = [own.filter((point) => Object.hasOwn(point.losses, set)), own.filter((point) => point.failed)];
    const losses = order.map((value) => scored.filter((point) => point.value === value).map((point) => point.losses[set]));
    const shared = { legendgroup: `${index}`, showlegend: false };
    const dots = (some) => ({
      ...shared, mode: "markers", x: some.map((point) => place(point.value)),
      text: some.map((point) => escaped([point.label, point.flags].filter(Boolean).join(": "))),
    });
    return [
      {
        ...shared, name: escaped(name || "mean"), showlegend: Boolean(name), mode: numbers || name ? "lines+markers" : "markers",
        x: order.map(place), y: losses.map((each) => (each.length ? mean(each) : null)),
        line: { color: colour(index), dash: dash(index), width: numbers ? 1.8 : 0.8 },
        marker: { symbol: "line-ew", size: 16, line: { color: colour(index), width: 2 } },
      },
      {
        ...dots(scored), y: scored.map((point) => point.losses[set]), hovertemplate: "%{text}<br>%{y:.4f}<extra></extra>",
        marker: { color: colour(index), opacity: 0.7, size: scored.map((point) => (point.flags ? 11 : 6)), symbol: scored.map((point) => (point.flags ? "triangle-up-open" : "circle")) },
      },
      { ...dots(failed), y: failed.map(() => 0.97), yaxis: "y2", hoverinfo: "text", marker: { color: colour(index), symbol: "x", size: 9 } },
    ];
  });
}

function sweepAxis({ key, values, numbers }) {
  const sorted = [...(numbers ?? [])].sort((one, other) => one - other);
  const log = sorted[0] > 0 && sorted.at(-1) / sorted[0] >= 4;
  const short = (text) => escaped(text.length > 32 ? `${text.slice(0, 14)}…${text.slice(-16)}` : text);
  const ticks = { tickvals: numbers ?? values.map((_, index) => index), ticktext: values.map(short) };
  return { title: { text: escaped(key) }, type: log ? "log" : "linear", ...ticks, ...(numbers ? {} : { range: [-0.5, values.length - 0.5] }) };
}

function showSweep({ name, notes, errors, runs: rows, groups, sets, plots }) {
  const tableCard = ([header, ...body]) => element("div", "card scroll tall", table(header, body));
  const grid = element("div", "grid halves");
  main.append(element("h1", "", `${name}: a sweep of ${rows.length - 1} runs`), ...notes.map((note) => element("p", "", note)));
  main.append(element("p", "note", `Its first run, ${runs[0].name}:`), experiment(runs[0]));
  if (plots.length && sets.length) {
    const key = "A dot is a run and a bar the mean over seeds. A triangle is a run that skipped or rolled back, and a cross one that failed.";
    main.append(heading("Final scores", element("span", "note", key)), grid);
  }
  const places = plots.flatMap((plot) => sets.map((set) => [card(grid, `${set}, against ${plot.key}`), plot, set]));
  for (const [place, plot, set] of places) {
    const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
    draw(place, sweepTraces(plot, set), { height: 320, showlegend: true, xaxis: sweepAxis(plot), yaxis2 });
  }
  if (groups) main.append(heading("Over seeds"), tableCard(groups));
  main.append(heading("Runs"), tableCard(rows), ...errors.map(([run, error]) => element("p", "note", `${run}: ${error}`)));
}
