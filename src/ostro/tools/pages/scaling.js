const { law, points } = data;
const short = (value) => (value === null ? "unknown" : Math.abs(value) < 1e4 ? value.toPrecision(4) : value.toExponential(2));
const predicted = (size, tokens) => law.E + law.A / size ** law.alpha + law.B / tokens ** law.beta;
const bestSize = (flops) => ((law.alpha * law.A) / (law.beta * law.B) * (flops / 6) ** law.beta) ** (1 / (law.alpha + law.beta));
const budgets = points.map((point) => 6 * point.parameters * point.tokens);

document.title = "Scaling law · Ostro";
main.append(element("h1", "", "L = E + A / N^α + B / D^β"), element("p", "", `Fitted to ${law.points} points, with 90% bootstrap intervals.`));
for (const caveat of law.caveats) main.append(element("p", "", element("span", "mood Silent", "Caution"), " ", caveat));
const constants = Object.entries(law.intervals).map(([name, range]) => figure(name, short(law[name]), range.map(short).join(" to ")));
const best = law.best && figure(`best size for ${short(law.best.flops)} FLOPs`, short(law.best.parameters),
  `on ${short(law.best.tokens)} tokens, for a loss of ${short(law.best.loss)}`);
main.append(element("div", "figures", ...constants, ...(best ? [best] : [])));

const grid = element("div", "grid");
main.append(heading("The fit"), grid);
const [low, high] = [Math.min(...budgets), Math.max(...budgets, law.best?.flops ?? 0)];
const span = Array.from({ length: 101 }, (_, index) => low * (high / low) ** (index / 100));
const dots = {
  x: budgets, mode: "markers", name: "runs", text: points.map((point) => escaped(point.label)),
  marker: { color: points.map((point) => Math.log10(point.parameters)), colorscale: "Viridis", size: 7 },
};
const xaxis = { type: "log", title: { text: "FLOPs, as 6 N D" } };
const frontier = { x: span, y: span.map((flops) => predicted(bestSize(flops), flops / 6 / bestSize(flops))), name: "the law at the best size", line: { color: "#1c2430", width: 1.5 } };
const colorbar = { title: { text: "log10 N" }, thickness: 8, outlinewidth: 0 };
draw(card(grid, "Loss", "wide"), [{ ...dots, y: points.map((point) => point.loss), marker: { ...dots.marker, colorbar } }, frontier], { height: 420, showlegend: true, xaxis });
const errors = points.map((point) => point.loss / predicted(point.parameters, point.tokens) - 1);
draw(card(grid, "Loss over the law's, less 1", "wide"), [{ ...dots, y: errors }], { xaxis, yaxis: { tickformat: ".1%", zeroline: true } });
document.body.dataset.ready = "true";
